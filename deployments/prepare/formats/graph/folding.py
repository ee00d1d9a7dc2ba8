"""A copy of a graph with its batch norms folded into the weights before them.

As Keras writes it, a batch norm is a dozen small ops and two passes over each feature map.
Folded, TensorFlow runs a convolution, its bias and its activation as one op.
"""

import hashlib
import logging
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.manifest import Manifest
from deployments.contract.signature import Signature
from deployments.engines.compare import difference
from deployments.engines.tensorflow.session import Session, tf, write_meta_graph
from deployments.prepare.formats.graph.edits import optimized
from deployments.prepare.formats.graph.view import PLACEHOLDERS, VARIABLES, GraphView, data_inputs, node_name
from deployments.snapshots.snapshot import Probe

logger = logging.getLogger(__name__)

_LINEAR = ("Conv2D", "DepthwiseConv2dNative", "MatMul")
_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
# Grappler would specialise loops and branches for this machine, and the copy has no assets to read.
_UNFOLDABLE = ("While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase", "Enter", "ReadFile")
_MOST_WEIGHT_BYTES = 2**30  # since folding holds four copies of them

Affine = tuple[Any, Any]
"""A gain and an offset: one number, or one for each channel."""

Weights = dict[str, np.ndarray]
"""Kernels, by the placeholder that stands for each. As constants, a session would keep ten copies."""


def fold(graph: Any, session: Session, manifest: Manifest, probes: list[Probe], out: Path) -> None:
    """Writes the folded copy to `out`, unless there is nothing to fold or it answers differently."""
    if manifest.why_unverifiable or manifest.weight_bytes > _MOST_WEIGHT_BYTES:
        return
    signatures = {name: each.signature for name, each in manifest.endpoints.items()}
    try:
        if _write_folded(graph, session, signatures.values(), out):
            folded = Session(out)
            if not any(difference(folded.run(signatures[p.signature], p.inputs), p.outputs) for p in probes):
                return
    except Exception:  # the graph as it was stored serves instead
        logger.exception("The batch norms could not be folded.")
    shutil.rmtree(out, ignore_errors=True)


def _write_folded(graph: Any, session: Session, signatures: Collection[Signature], out: Path) -> bool:
    view = GraphView(graph)
    fed = {node_name(spec.graph_name) for each in signatures for spec in each.inputs.values()}
    kept = fed | {node_name(spec.graph_name) for each in signatures for spec in each.outputs.values()}
    ops = {node.op for node in view.with_functions(view.upstream(kept))}
    if ops.isdisjoint(VARIABLES) or ops.isdisjoint(("Rsqrt", *_BATCH_NORMS)) or ops.intersection(_UNFOLDABLE):
        return False
    # Any other input has a value of its own, which would be taken for a constant.
    if any(view.nodes[name].op not in PLACEHOLDERS for name in fed):
        return False
    graph = optimized(graph, kept, "function")
    weights = _read_variables(GraphView(graph), session)
    view = GraphView(graph := optimized(graph, kept, "constfold", "dependency"))
    folded = [_fold_into(view, node, weights, kept) for node in list(graph.node) if node.op in _LINEAR]
    nodes = GraphView(graph).upstream(kept)
    if not any(folded) or any(node.op in VARIABLES or "Table" in node.op for node in nodes):
        return False
    graph = tf.compat.v1.GraphDef(node=nodes, versions=graph.versions, library=graph.library)
    _write(graph, {node.name: weights[node.name] for node in nodes if node.name in weights}, out)
    return True


def _read_variables(view: GraphView, session: Session) -> Weights:
    """Replaces vector variables with constants and kernels with placeholders, and returns the kernels."""
    stored = {}
    with session.graph.as_default():
        for node in view.nodes.values():
            if node.op in ("Variable", "VariableV2"):
                stored[node.name] = f"{node.name}:0"
            elif node.op == "ReadVariableOp" and (variable := view.producer(node.input[0])).op in VARIABLES:
                handle = session.graph.get_tensor_by_name(f"{variable.name}:0")
                stored[node.name] = tf.raw_ops.ReadVariableOp(
                    resource=handle, dtype=node.attr["dtype"].type
                ).name
    awaited = {f"^{name}" for name, node in view.nodes.items() if node.op in VARIABLES}
    for node in view.nodes.values():
        node.input[:] = [name for name in node.input if name not in awaited]
    weights: Weights = {}
    for name, value in zip(stored, session.fetch(list(stored.values()), {}), strict=True):
        _set_value(view.nodes[name], value, weights)
    return weights


def _set_value(node: Any, value: np.ndarray, weights: Weights) -> None:
    node.ClearField("input")
    node.ClearField("attr")
    tensor = tf.make_tensor_proto(value if value.ndim < 2 else value[:0])
    node.attr["dtype"].type = tensor.dtype
    if value.ndim < 2:
        node.op = "Const"
        node.attr["value"].tensor.CopyFrom(tensor)
    else:
        node.op, weights[node.name] = "Placeholder", value
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())


def _fold_into(view: GraphView, linear: Any, weights: Weights, kept: Collection[str]) -> bool:
    """Moves the gains that follow a linear op into its kernel, and leaves one bias of their offsets."""
    kernel = weights.get(view.producer(linear.input[1]).name)
    if kernel is None or kernel.dtype != np.float32:
        return False
    if not _is_channels_last(linear) or _attribute(linear, "transpose_b").b:
        return False
    per_channel = kernel.shape[2:] if linear.op == "DepthwiseConv2dNative" else kernel.shape[-1:]
    channels = int(np.prod(per_channel))
    last, gain, offset = linear, np.ones(channels), np.zeros(channels)
    while last.name not in kept and len(followers := view.consumers[last.name]) == 1:
        if not (step := _as_affine(view, followers[0], last.name, kernel.ndim, channels)):
            break
        last, gain, offset = followers[0], gain * step[0], offset * step[0] + step[1]
    if last is linear:
        return False

    def added(name: str, value: np.ndarray) -> str:
        node = view.graph_def.node.add(name=f"{linear.name}/tagserve_{name}")
        _set_value(node, value.astype(np.float32), weights)
        view.nodes[node.name] = node
        return str(node.name)

    linear.input[1] = added("kernel", kernel * gain.reshape(per_channel))
    last.op, last.input[:] = "BiasAdd", [linear.name, added("bias", offset)]
    last.ClearField("attr")
    last.attr["T"].type = tf.float32.as_datatype_enum
    return True


def _constant(view: GraphView, tensor: str) -> np.ndarray | None:
    node = view.producer(tensor)
    if node.op != "Const" or node.attr["dtype"].type != tf.float32:
        return None
    return np.asarray(tf.make_ndarray(node.attr["value"].tensor), np.float64)


def _as_affine(view: GraphView, node: Any, source: str, rank: int, channels: int) -> Affine | None:
    """Returns what the node does to `source`, if that is only a gain and an offset for each channel."""
    if data_inputs(node) != list(node.input) or not _is_channels_last(node):
        return None
    first = node_name(node.input[0]) == source
    values = []
    for value in (_constant(view, name) for name in node.input if node_name(name) != source):
        if value is None or value.ndim > rank or value.size not in (1, channels):
            return None
        if value.size > 1 and value.shape[-1] != channels:
            return None
        values.append(value.reshape(-1))
    if node.op in ("BiasAdd", "Add", "AddV2"):
        return 1, values[0]
    if node.op == "Sub" and first:
        return 1, -values[0]
    if node.op == "Mul":
        return values[0], 0
    if node.op in _BATCH_NORMS and first and not node.attr["is_training"].b:
        scale, shift, mean, variance = values
        gain = scale / np.sqrt(variance + node.attr["epsilon"].f)
        return gain, shift - mean * gain
    return None


def _attribute(node: Any, name: str) -> Any:
    """Returns a node's attribute or an empty one. Indexing would add a missing one to the node."""
    return node.attr.get(name) or tf.compat.v1.AttrValue()


def _is_channels_last(node: Any) -> bool:
    return _attribute(node, "data_format").s in (b"", b"NHWC")


def _write(graph: Any, weights: Weights, out: Path) -> None:
    v1 = tf.compat.v1
    variables, initial, reads = {}, {}, {}
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"GPU": 0})) as session:
        for name, value in weights.items():
            # Signatures that share a layer go on sharing its memory.
            key = hashlib.sha256(value.tobytes()).digest(), value.shape, value.dtype
            if key not in variables:
                given = v1.placeholder(value.dtype, value.shape, "tagserve_initial")
                variables[key] = v1.Variable(given, name="tagserve_weight", use_resource=True)
                initial[given] = value
            reads[name] = variables[key].value()
        tf.import_graph_def(graph, reads, name="")
        saver = v1.train.Saver(list(variables.values()))
        session.run([variable.initializer for variable in variables.values()], initial)
        (out / "variables").mkdir(parents=True)
        saver.save(session, str(out / "variables/variables"), write_meta_graph=False, write_state=False)
        meta = saver.export_meta_graph(clear_devices=True)
    meta.ClearField("collection_def")
    write_meta_graph(meta, out)
