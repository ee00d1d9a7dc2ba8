"""Turns the graph of a TF.js model back into one that TensorFlow runs."""

from typing import Any

from google.protobuf import json_format

from deployments.contract.signature import Tensors
from deployments.machine.libraries import tensorflow

tf = tensorflow()

# TF.js's converter folds a bias and an activation into these.
_FUSED = {
    "_FusedConv2D": "Conv2D",
    "_FusedMatMul": "MatMul",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
}
_KEPT_ATTRIBUTES = (
    "T",
    "strides",
    "padding",
    "explicit_paddings",
    "dilations",
    "data_format",
    "transpose_a",
    "transpose_b",
)


def graph_of(topology: dict[str, Any], weights: Tensors) -> Any:
    graph = json_format.ParseDict(topology, tf.compat.v1.GraphDef(), ignore_unknown_fields=True)
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            if node.op == "Const" and node.name in weights:
                dtype = tf.as_dtype(node.attr["dtype"].type)  # TF.js stores 64-bit integers in 32
                node.attr["value"].tensor.CopyFrom(
                    tf.make_tensor_proto(weights[node.name].astype(dtype.as_numpy_dtype))
                )
    for node in list(graph.node):
        if node.op in _FUSED:
            _unfuse(graph, node)
    for node in list(graph.node):
        if node.op == "Prelu":
            _spell_out_prelu(graph, node)
    return graph


def _unfuse(graph: Any, node: Any) -> None:
    """Splits a fused op into plain ones. The last keeps the node's name, so its readers need no change."""
    fused = tf.compat.v1.NodeDef()
    fused.CopyFrom(node)
    arguments = iter(fused.input[2:])
    node.op = _FUSED[fused.op]
    del node.input[2:]
    for key in [key for key in node.attr if key not in _KEPT_ATTRIBUTES]:
        del node.attr[key]
    for op in map(bytes.decode, fused.attr["fused_ops"].list.s):
        node.name = f"{fused.name}/before_{op}"
        inputs = [node.name, next(arguments)] if op in ("BiasAdd", "Prelu") else [node.name]
        node = _add(graph, fused.name, op, *inputs)
        if op == "LeakyRelu":
            node.attr["alpha"].f = fused.attr["leakyrelu_alpha"].f


def _spell_out_prelu(graph: Any, node: Any) -> None:
    """Rewrites a PReLU as relu(x) + alpha * (x - relu(x))."""
    values, alpha = node.input[:2]
    above = _add(graph, f"{node.name}/above", "Relu", values).name
    below = _add(graph, f"{node.name}/below", "Sub", values, above).name
    node.input[:] = [above, _add(graph, f"{node.name}/leak", "Mul", below, alpha).name]
    node.op = "AddV2"
    node.attr["T"].type = tf.float32.as_datatype_enum


def _add(graph: Any, name: str, op: str, *inputs: str) -> Any:
    node = graph.node.add(name=name, op=op, input=inputs)
    node.attr["T"].type = tf.float32.as_datatype_enum
    return node
