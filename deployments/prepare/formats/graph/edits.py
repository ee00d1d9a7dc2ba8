"""Edits that make a stored graph fit to serve."""

from collections.abc import Collection
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError
from deployments.machine.libraries import tensorflow
from deployments.prepare.formats.base import value_for_inference
from deployments.prepare.formats.graph.view import PLACEHOLDERS, GraphView, node_name

tf = tensorflow()

DENSE_SUFFIX = "/tagserve_dense"
RAGGED_SUFFIX = "/tagserve_ragged"


def saved_by(meta_graph: Any) -> str | None:
    version = meta_graph.meta_info_def.tensorflow_version
    return f"TensorFlow {version}" if version else None


def clear_devices(graph_def: Any) -> None:
    """Unpins every node from its device, or the graph would run only on its training machine's cards."""
    inner = (node for function in graph_def.library.function for node in function.node_def)
    for node in (*graph_def.node, *inner):
        node.device = ""
        node.attr.pop("_class", None)


def optimized(graph: Any, kept: Collection[str], *passes: str) -> Any:
    from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

    meta = tf.compat.v1.MetaGraphDef(graph_def=graph)
    meta.collection_def["train_op"].node_list.value.extend(kept)  # where Grappler looks for the outputs
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.optimizers.extend(passes)
    config.graph_options.rewrite_options.min_graph_nodes = -1
    result = OptimizeGraph(config, meta)
    clear_devices(result)
    for node in result.node:
        node.attr.pop("_output_shapes", None)  # declared shapes can be wrong
    return result


def fix_placeholders(graph_def: Any, constants: dict[str, Any], leave: Collection[str]) -> dict[str, Any]:
    """Turns training switches and the placeholders in `constants` into constants of the graph."""
    given = {node_name(name): value for name, value in constants.items()}
    fixed = {}
    for node in graph_def.node:
        if node.op not in (*PLACEHOLDERS, "PlaceholderWithDefault") or node.name in leave:
            continue
        dtype = tf.as_dtype(node.attr["dtype"].type)
        value = given.get(node.name, value_for_inference(node.name, dtype.name))
        if value is None:
            continue
        try:
            tensor = tf.make_tensor_proto(value if dtype == tf.string else dtype.as_numpy_dtype(value))
        except (TypeError, ValueError):
            message = f"graph.constants: {node.name!r} takes {dtype.name}, not {value!r}."
            raise LoadError(message) from None
        node.op = "Const"
        del node.input[:]
        node.attr.pop("shape", None)
        node.attr["value"].tensor.CopyFrom(tensor)
        fixed[node.name] = value
    return fixed


def add_dense(view: GraphView, indices: str, values: str, shape: str, dtype: Any) -> str:
    """Adds a dense form of a sparse tensor, padded with -1, and returns its name."""
    name = node_name(values) + DENSE_SUFFIX
    if name not in view.nodes:
        inputs = [indices, shape, values, _add_filler(view, f"{name}/filler", dtype)]
        _add_node(view, name, "SparseToDense", inputs, T=dtype, Tindices=tf.int64)
    return f"{name}:0"


def pad_ragged(view: GraphView, info: Any) -> None:
    """Points a signature's ragged output at a dense form of it, padded with -1."""
    values, *splits = info.composite_tensor.components
    name, dtype = values.name.replace(":", "_") + RAGGED_SUFFIX, tf.as_dtype(values.dtype)
    if name not in view.nodes:
        any_shape = _add_filler(view, f"{name}/shape", tf.int64)
        inputs = [any_shape, values.name, _add_filler(view, f"{name}/filler", dtype)]
        types = {"T": dtype, "Tindex": tf.as_dtype(splits[0].dtype), "Tshape": tf.int64}
        node = _add_node(view, name, "RaggedTensorToTensor", inputs + [each.name for each in splits], **types)
        node.attr["num_row_partition_tensors"].i = len(splits)
        node.attr["row_partition_types"].list.s.extend([b"ROW_SPLITS"] * len(splits))
    shape = tf.TensorShape([None] * len(splits)).concatenate(tf.TensorShape(values.tensor_shape))
    info.name, info.dtype = f"{name}:0", dtype.as_datatype_enum
    info.tensor_shape.CopyFrom(shape.as_proto())


def _add_filler(view: GraphView, name: str, dtype: Any) -> str:
    blanks = {tf.string: b"", tf.bool: False}
    filler = blanks[dtype] if dtype in blanks else np.array(-1).astype(dtype.as_numpy_dtype)
    node = _add_node(view, name, "Const", [], dtype=dtype)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(filler, dtype))
    return name


def _add_node(view: GraphView, name: str, op: str, inputs: list[str], **types: Any) -> Any:
    view.nodes[name] = node = view.graph_def.node.add(name=name, op=op, input=inputs)
    for key, dtype in types.items():
        node.attr[key].type = dtype.as_datatype_enum
    return node
