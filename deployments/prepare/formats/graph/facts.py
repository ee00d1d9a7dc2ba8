"""What a model's graph tells about it: how it starts, how it ends, and what it changes."""

import re
from functools import cached_property, partial
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.settings import Scale
from deployments.contract.signature import Signature, Tensors
from deployments.engines.tensorflow.session import Session, tf
from deployments.prepare.formats.base import BatchNorm, Facts, LastStep
from deployments.prepare.formats.graph.edits import optimized
from deployments.prepare.formats.graph.view import (
    CTC_DECODERS,
    SHAPE_OPS,
    VARIABLES,
    GraphView,
    data_inputs,
    node_name,
    tensor_name,
)

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_RESHAPES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose", "StopGradient")
_KEEPS_SCALE = re.compile(r"Resize.*|Pad.*|StridedSlice|Slice|ReverseV2|EnsureShape|Tile|Switch|Merge")
_ARITHMETIC = ("Mul", "RealDiv", "Div", "Sub", "Add", "AddV2")
_WRITES = re.compile(
    r"Assign.*|(Resource)?Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Resource)?(Sparse)?Apply.*"
    r"|(Resource)?CountUpTo|LookupTable(Insert|Remove).*|QueueEnqueue.*|ResourceStridedSliceAssign"
)
_RESULT_SIZE_VARIES = re.compile(r"Where|NonMaxSuppression.*|Unique.*|CTC.*Decoder")
_IMAGE_DECODERS = re.compile(r"Decode(Jpeg|Png|Image|Bmp|Gif|WebP|AndCropJpeg)")
_LAST_STEPS: dict[str, LastStep] = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "RealDiv": "division",
}
_IMAGE_OPS = re.compile(r".*Conv2D.*|DepthwiseConv.*|Resize.*|MaxPool|AvgPool")


class GraphFacts(Facts):
    """One signature's part of the graph, with its function calls laid open."""

    def __init__(self, session: Session, meta_graph: Any, signature: Signature) -> None:
        self._session = session
        self._signature = signature
        ends = [spec.graph_name for spec in signature.outputs.values()]
        starts = [node_name(spec.graph_name) for spec in signature.inputs.values()]
        self._view = GraphView(meta_graph.graph_def)
        self._inlined = any(node.op in _CALLS for node in self._view.upstream(ends, starts))
        if self._inlined:
            self._view = GraphView(optimized(meta_graph.graph_def, ends + starts, "function"))
        self._nodes = self._view.upstream(ends, starts)
        self._decoder = next((node for node in self._nodes if node.op in CTC_DECODERS), None)
        ops = {node.op for node in self._view.with_functions(self._nodes)}

        def has(pattern: re.Pattern[str]) -> bool:
            return any(map(pattern.fullmatch, ops))

        self.layer_names = {node.name for node in self._nodes}
        self.has_state = has(_WRITES)
        self.decodes_images = has(_IMAGE_DECODERS)
        self.decodes_base64 = "DecodeBase64" in ops
        self.decodes_ctc = self._decoder is not None
        self.parses_examples = any(op.startswith(("ParseExample", "ParseSingleExample")) for op in ops)
        self.works_on_images = has(_IMAGE_OPS)
        self.result_size_varies = has(_RESULT_SIZE_VARIES) and any(
            not spec.padded and (spec.shape is None or None in spec.shape[1:] or spec.shape == (None,))
            for spec in signature.outputs.values()
        )

    def ctc_scores(self, inputs: Tensors) -> np.ndarray | None:
        return self._fetch(self._decoder.input[0], inputs) if self._decoder else None

    def is_sequence_length(self, name: str) -> bool:
        spec = self._signature.inputs[name]
        if spec.numpy_dtype.kind != "i" or (spec.shape is not None and len(spec.shape) != 1):
            return False
        fed = self._decoder and self._view.producer(self._decoder.input[1], _RESHAPES).name
        return fed == node_name(spec.graph_name) or bool(re.search("len", name, re.IGNORECASE))

    def last_step(self, output: str) -> LastStep | None:
        name = self._signature.outputs[output].graph_name
        node = self._view.nodes[node_name(name)]
        while node.op in (*_RESHAPES, "IdentityN"):
            name = node.input[int(tensor_name(name).split(":")[1]) if node.op == "IdentityN" else 0]
            node = self._view.nodes[node_name(name)]
        return _LAST_STEPS.get(node.op)

    def expected_scale(self, name: str) -> Scale | None:
        node = self._view.nodes[node_name(self._signature.inputs[name].graph_name)]
        while len(readers := self._readers(node)) == 1:
            before, node = node.name, readers[0]
            if node.op in _RESHAPES or _KEEPS_SCALE.fullmatch(node.op):
                continue
            if node.op not in _ARITHMETIC or node_name(node.input[0]) == node_name(node.input[1]):
                return None
            value = self._constant(next(n for n in data_inputs(node) if node_name(n) != before))
            if value is None or not 0 < value.size <= 4 or not value.all():
                return None
            size = float(np.abs(value).mean())
            shrink = 1 / size if node.op == "Mul" else size if "Div" in node.op else 1
            if 50 <= shrink <= 300 or (node.op in ("Sub", "Add", "AddV2") and 16 <= size <= 255):
                return "0..255"
            if shrink == 1 / 255 or (node.op == "Sub" and 0.05 < value.mean() < 0.95):
                return "0..1"
            if node.op == "Mul" and size == 2:
                return "0..1"
            if shrink != 1 or node.op not in ("Mul", "RealDiv", "Div"):
                return None
        return None

    def first_batch_norm(self, name: str) -> BatchNorm | None:
        start = node_name(self._signature.inputs[name].graph_name)
        flow = self._view.downstream([start], skip=SHAPE_OPS)
        for node in (node for node in flow.values() if node.name in self.layer_names):
            if node.op.startswith("FusedBatchNorm") and not node.attr["is_training"].b:
                tensor, mean, variance = node.input[0], node.input[3], node.input[4]
            elif node.op == "Mul" and (unfused := self._unfused_batch_norm(node, flow)):
                tensor, mean, variance = unfused
            else:
                continue
            means, variances = self._constant(mean), self._constant(variance)
            if means is not None and variances is not None:
                return BatchNorm(means.reshape(-1), variances.reshape(-1), partial(self._fetch, tensor))
        return None

    def _fetch(self, tensor: str, inputs: Tensors) -> np.ndarray:
        """An inner tensor, for these inputs of the signature."""
        scope, specs = self._scope, self._signature.inputs
        feeds = {scope + specs[name].graph_name: value for name, value in inputs.items()}
        return self._session.fetch([scope + tensor_name(tensor)], feeds)[0]

    def _unfused_batch_norm(self, node: Any, flow: dict[str, Any]) -> tuple[str, str, str] | None:
        """x * inv + (beta - mean * inv), where inv is rsqrt(variance + epsilon) [* gamma]."""
        tensor, inv = sorted(data_inputs(node), key=lambda name: node_name(name) not in flow)
        root = self._view.producer(inv, ("Identity", "Mul"))
        twins = [n for n in self._view.consumers[node_name(inv)] if n.op == "Mul" and n.name not in flow]
        if root.op != "Rsqrt" or root.name in flow or not twins:
            return None
        mean = next(name for name in data_inputs(twins[0]) if node_name(name) != node_name(inv))
        return tensor, mean, root.input[0]

    def _readers(self, node: Any) -> list[Any]:
        readers = {each.name: each for each in self._view.consumers[node.name]}
        return [n for name, n in readers.items() if name in self.layer_names and n.op not in SHAPE_OPS]

    def _constant(self, tensor: str) -> np.ndarray | None:
        node = self._view.producer(tensor, ("Identity", "Cast", "Switch"))
        if node.op == "Const":
            return np.asarray(tf.make_ndarray(node.attr["value"].tensor))
        # Inlining orders a function's nodes after its inputs, so those need some value.
        blanks = {
            name: np.zeros([side or 1 for side in spec.shape or ()], spec.numpy_dtype)
            for name, spec in self._signature.inputs.items()
            if spec.dtype != "string"
        }
        if self._depends_on_inputs(tensor):
            return None
        try:
            return self._fetch(tensor, blanks)
        except TagserveError:
            return None

    def _depends_on_inputs(self, tensor: str) -> bool:
        starts = [node_name(spec.graph_name) for spec in self._signature.inputs.values()]
        return node_name(tensor) in self._view.downstream(starts)

    @cached_property
    def _scope(self) -> str:
        """Where the laid-open copy lives in the session's graph. It shares the variables."""
        if not self._inlined:
            return ""
        graph = self._session.graph
        shared = {
            f"{node.name}:0": graph.get_tensor_by_name(f"{node.name}:0")
            for node in self._nodes
            if node.op in VARIABLES
        }
        scope = f"tagserve_inlined_{graph.version}"
        with graph.as_default():
            tf.graph_util.import_graph_def(self._view.graph_def, shared, name=scope)
        return f"{scope}/"
