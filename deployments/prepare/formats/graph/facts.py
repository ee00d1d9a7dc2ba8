"""What a model's graph tells about it: how it starts, how it ends, and what it changes."""

import re
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.signature import Signature, Tensors
from deployments.engines.tensorflow.session import Session, tf
from deployments.prepare.formats.base import BatchNorm
from deployments.prepare.formats.flow import FlowFacts, Op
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
_WRITES = re.compile(
    r"Assign.*|(Resource)?Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Resource)?(Sparse)?Apply.*"
    r"|(Resource)?CountUpTo|LookupTable(Insert|Remove).*|QueueEnqueue.*|ResourceStridedSliceAssign"
)
_RESULT_SIZE_VARIES = re.compile(r"Where|NonMaxSuppression.*|Unique.*|CTC.*Decoder|RaggedTensorToTensor")
_RANKS = re.compile(r"TopK.*|.*NonMaxSuppression.*")
_IMAGE_OPS = re.compile(r".*Conv2D.*|Resize.*")
_IMAGE_DECODERS = re.compile(r"Decode(Jpeg|Png|Image|Bmp|Gif|WebP|AndCropJpeg)")


class GraphFacts(FlowFacts):
    """The facts of one signature's part of a graph, with its function calls inlined."""

    def __init__(self, session: Session, meta_graph: Any, signature: Signature) -> None:
        self._session = session
        ends = [spec.graph_name for spec in signature.outputs.values()]
        starts = [node_name(spec.graph_name) for spec in signature.inputs.values()]
        self._view = GraphView(meta_graph.graph_def)
        self._inlined = any(node.op in _CALLS for node in self._view.upstream(ends, starts))
        if self._inlined:
            self._view = GraphView(optimized(meta_graph.graph_def, ends + starts, "function"))
        self._nodes = self._view.upstream(ends, starts)
        super().__init__(_ops(self._nodes, self._view), signature)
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
        self.works_on_images |= has(_IMAGE_OPS)
        self.ranks_results = has(_RANKS)
        self.result_size_varies = has(_RESULT_SIZE_VARIES) and any(
            not spec.padded and (spec.shape is None or None in spec.shape[1:] or spec.shape == (None,))
            for spec in signature.outputs.values()
        )

    def ctc_scores(self, inputs: Tensors) -> np.ndarray | None:
        return self.fetch(self._decoder.input[0], inputs) if self._decoder else None

    def is_sequence_length(self, name: str) -> bool:
        spec = self._signature.inputs[name]
        if spec.numpy_dtype.kind != "i" or (spec.shape is not None and len(spec.shape) != 1):
            return False
        fed = self._decoder and self._view.producer(self._decoder.input[1], _RESHAPES).name
        return fed == node_name(spec.graph_name) or bool(re.search("len", name, re.IGNORECASE))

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
                return BatchNorm(means.reshape(-1), variances.reshape(-1), partial(self.fetch, tensor))
        return None

    def fetch(self, tensor: str, inputs: Tensors) -> np.ndarray:
        scope, specs = self._scope, self._signature.inputs
        feeds = {scope + specs[name].graph_name: value for name, value in inputs.items()}
        return self._session.fetch([scope + tensor_name(tensor)], feeds)[0]

    def _unfused_batch_norm(self, node: Any, flow: dict[str, Any]) -> tuple[str, str, str] | None:
        """Matches x * inv + (beta - mean * inv), where inv is rsqrt(variance + epsilon) [* gamma]."""
        tensor, inv = sorted(data_inputs(node), key=lambda name: node_name(name) not in flow)
        root = self._view.producer(inv, ("Identity", "Mul"))
        twins = [n for n in self._view.consumers[node_name(inv)] if n.op == "Mul" and n.name not in flow]
        if root.op != "Rsqrt" or root.name in flow or not twins:
            return None
        mean = next(name for name in data_inputs(twins[0]) if node_name(name) != node_name(inv))
        padded = self._view.producer(root.input[0])
        return tensor, mean, padded.input[0] if padded.op in ("Add", "AddV2") else root.input[0]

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
            return self.fetch(tensor, blanks)
        except TagserveError:
            return None

    def _depends_on_inputs(self, tensor: str) -> bool:
        starts = [node_name(spec.graph_name) for spec in self._signature.inputs.values()]
        return node_name(tensor) in self._view.downstream(starts)

    @cached_property
    def _scope(self) -> str:
        """The scope of the inlined copy, which is added to the session's graph and shares its variables."""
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


def _ops(nodes: list[Any], view: GraphView) -> Iterator[Op]:
    for node in nodes:
        inputs = list(map(tensor_name, data_inputs(node)))
        if node.op == "IdentityN":
            yield from (Op("Identity", [each], [f"{node.name}:{at}"]) for at, each in enumerate(inputs))
            continue
        read = (each for reader in view.consumers[node.name] for each in data_inputs(reader))
        outputs = {f"{node.name}:0", *(tensor_name(each) for each in read if node_name(each) == node.name)}
        yield Op(node.op, inputs, sorted(outputs))
