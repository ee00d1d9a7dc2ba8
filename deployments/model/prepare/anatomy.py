"""What a model's graph tells about it: how it starts, how it ends, and what it changes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.settings import Scale
from deployments.contract.signature import Constant, Signature, Tensors, TensorSpec
from deployments.model.engines.session import Session, tf
from deployments.model.loaders.graph_view import (
    CTC_DECODERS,
    SHAPE_OPS,
    VARIABLES,
    GraphView,
    data_inputs,
    node_name,
    tensor_name,
)
from deployments.model.loaders.meta_graph import DENSE_SUFFIX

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
_IMAGE_OPS = re.compile(r".*Conv2D.*|DepthwiseConv.*|Resize.*|MaxPool|AvgPool")


def declared_signatures(meta_graph: Any) -> dict[str, Signature]:
    view = GraphView(meta_graph.graph_def)

    def specs(infos: Any) -> dict[str, TensorSpec]:
        return {name: _spec(infos[name], view) for name in sorted(infos)}

    return {
        name: Signature(
            inputs=specs(each.inputs),
            outputs=specs(each.outputs),
            method=each.method_name,
            constants=_defaults(each),
        )
        for name, each in sorted(meta_graph.signature_def.items())
        if not name.startswith("__")
        and all(info.name for info in (*each.inputs.values(), *each.outputs.values()))
    }


def _defaults(signature_def: Any) -> dict[str, Constant]:
    constants = {}
    for name, tensor in signature_def.defaults.items():
        with suppress(UnicodeDecodeError):  # a manifest is text, so callers must send such a value
            array = tf.make_ndarray(tensor)
            values = np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array
            constants[name] = Constant(value=values.tolist())
    return constants


def _spec(info: Any, view: GraphView) -> TensorSpec:
    shape = tf.TensorShape(info.tensor_shape)
    node = view.nodes.get(node_name(info.name))
    return TensorSpec(
        dtype=tf.as_dtype(info.dtype).base_dtype.name,
        shape=None if shape.rank is None else tuple(shape.as_list()),
        graph_name=tensor_name(info.name),
        is_placeholder=node is not None and node.op == "Placeholder",
        padded=DENSE_SUFFIX in info.name,
    )


class Anatomy:
    """One signature's part of the graph, with its function calls laid open."""

    def __init__(self, session: Session, meta_graph: Any, signature: Signature) -> None:
        self._session = session
        self._signature = signature
        ends = [spec.graph_name for spec in signature.outputs.values()]
        starts = [node_name(spec.graph_name) for spec in signature.inputs.values()]
        self._view = GraphView(meta_graph.graph_def)
        self._inlined = any(node.op in _CALLS for node in self._view.upstream(ends, starts))
        if self._inlined:
            self._view = GraphView(_inline(meta_graph, ends + starts))
        self.nodes = self._view.upstream(ends, starts)
        self._names = {node.name for node in self.nodes}
        self._ops = {node.op for node in self._view.with_functions(self.nodes)}

    @property
    def writes_variables(self) -> bool:
        return self._has(_WRITES)

    @property
    def decodes_images(self) -> bool:
        return self._has(_IMAGE_DECODERS)

    @property
    def decodes_base64(self) -> bool:
        return "DecodeBase64" in self._ops

    @property
    def parses_examples(self) -> bool:
        return any(op.startswith(("ParseExample", "ParseSingleExample")) for op in self._ops)

    @property
    def works_on_images(self) -> bool:
        return self._has(_IMAGE_OPS)

    @property
    def result_size_varies(self) -> bool:
        """Whether what is in an image can decide an output's shape, which probes may never show."""
        free = any(
            not spec.padded and (spec.shape is None or None in spec.shape[1:] or spec.shape == (None,))
            for spec in self._signature.outputs.values()
        )
        return free and self._has(_RESULT_SIZE_VARIES)

    @property
    def ctc_decoder(self) -> Any:
        return next((node for node in self.nodes if node.op in CTC_DECODERS), None)

    def is_sequence_length(self, name: str) -> bool:
        spec = self._signature.inputs[name]
        if spec.numpy_dtype.kind != "i" or (spec.shape is not None and len(spec.shape) != 1):
            return False
        decoder = self.ctc_decoder
        fed = decoder and self._view.producer(decoder.input[1], _RESHAPES).name
        return fed == node_name(spec.graph_name) or bool(re.search("len", name, re.IGNORECASE))

    def last_op(self, output: str) -> str:
        name = self._signature.outputs[output].graph_name
        node = self._view.nodes[node_name(name)]
        while node.op in (*_RESHAPES, "IdentityN"):
            name = node.input[int(tensor_name(name).split(":")[1]) if node.op == "IdentityN" else 0]
            node = self._view.nodes[node_name(name)]
        return str(node.op)

    def expected_scale(self, name: str) -> Scale | None:
        """The range of pixels implied by arithmetic that the model starts with, if it does."""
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

    def first_batch_norm(self, name: str) -> tuple[str, np.ndarray, np.ndarray] | None:
        """The tensor that it normalises, and the mean and variance that this had in training."""
        start = node_name(self._signature.inputs[name].graph_name)
        flow = self._view.downstream([start], skip=SHAPE_OPS)
        for node in (node for node in flow.values() if node.name in self._names):
            if node.op.startswith("FusedBatchNorm") and not node.attr["is_training"].b:
                tensor, mean, variance = node.input[0], node.input[3], node.input[4]
            elif node.op == "Mul" and (unfused := self._unfused_batch_norm(node, flow)):
                tensor, mean, variance = unfused
            else:
                continue
            means, variances = self._constant(mean), self._constant(variance)
            if means is not None and variances is not None:
                return tensor, means.reshape(-1), variances.reshape(-1)
        return None

    def fetch(self, tensors: Sequence[str], inputs: Tensors) -> list[np.ndarray]:
        """Inner tensors, for these inputs of the signature."""
        scope, specs = self._scope, self._signature.inputs
        feeds = {scope + specs[name].graph_name: value for name, value in inputs.items()}
        return self._session.fetch([scope + tensor_name(name) for name in tensors], feeds)

    def _unfused_batch_norm(self, node: Any, flow: dict[str, Any]) -> tuple[str, str, str] | None:
        """x * inv + (beta - mean * inv), where inv is rsqrt(variance + epsilon) [* gamma]."""
        tensor, inv = sorted(data_inputs(node), key=lambda name: node_name(name) not in flow)
        root = self._view.producer(inv, ("Identity", "Mul"))
        twins = [n for n in self._view.consumers[node_name(inv)] if n.op == "Mul" and n.name not in flow]
        if root.op != "Rsqrt" or root.name in flow or not twins:
            return None
        mean = next(name for name in data_inputs(twins[0]) if node_name(name) != node_name(inv))
        return tensor, mean, root.input[0]

    def _has(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.fullmatch(op) for op in self._ops)

    def _readers(self, node: Any) -> list[Any]:
        readers = {each.name: each for each in self._view.consumers[node.name]}
        return [n for name, n in readers.items() if name in self._names and n.op not in SHAPE_OPS]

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
            return self.fetch([tensor], blanks)[0]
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
            for node in self.nodes
            if node.op in VARIABLES
        }
        scope = f"tagserve_anatomy_{graph.version}"
        with graph.as_default():
            tf.graph_util.import_graph_def(self._view.graph_def, shared, name=scope)
        return f"{scope}/"


def _inline(meta_graph: Any, keep: list[str]) -> Any:
    from tensorflow.python.grappler import tf_optimizer

    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.optimizers.append("function")
    config.graph_options.rewrite_options.min_graph_nodes = -1
    bare = tf.compat.v1.MetaGraphDef(graph_def=meta_graph.graph_def)
    bare.collection_def["train_op"].node_list.value.extend(keep)
    return tf_optimizer.OptimizeGraph(config, bare)
