"""Edits that make a stored graph fit to serve, and the plain SavedModel that holds the result."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from deployments.contract.errors import LoadError
from deployments.model.libraries import tensorflow
from deployments.model.loaders.graph_view import PLACEHOLDERS, GraphView, node_name

tf = tensorflow()
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel  # noqa: E402

DENSE_SUFFIX = "/tagserve_dense"
TRAINING_SWITCH = re.compile(r"train|phase", re.IGNORECASE)
KEEP_PROBABILITY = re.compile(r"keep_?prob|dropout_?keep", re.IGNORECASE)


@dataclass
class Converted:
    format: str
    saved_by: str | None
    fixed: dict[str, Any] = field(default_factory=dict)
    """Placeholders that now hold a value for good."""


def parse(path: Path, message: Any, text: bool = False) -> Any:
    try:
        if text:
            return text_format.Parse(path.read_text("utf-8-sig"), message)
        message.ParseFromString(path.read_bytes())
    except (DecodeError, text_format.ParseError, UnicodeDecodeError):
        raise LoadError(f"{path.name} is damaged or cut short. Copy it again.") from None
    return message


def read_meta_graphs(path: Path, text: bool = False) -> Any:
    return parse(path, SavedModel(), text).meta_graphs


def read_meta_graph(folder: Path) -> Any:
    return read_meta_graphs(folder / "saved_model.pb")[0]


def write_meta_graph(meta_graph: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    meta_graph.meta_info_def.tags[:] = ["serve"]
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def saved_by(meta_graph: Any) -> str | None:
    version = meta_graph.meta_info_def.tensorflow_version
    return f"TensorFlow {version}" if version else None


def clear_devices(graph_def: Any) -> None:
    """A graph pinned to its training machine's cards would run on no other."""
    inner = (node for function in graph_def.library.function for node in function.node_def)
    for node in (*graph_def.node, *inner):
        node.device = ""
        node.attr.pop("_class", None)


def value_for_inference(name: str, dtype: str) -> bool | float | None:
    """What an input that only matters in training must be when serving; None for other inputs."""
    if TRAINING_SWITCH.search(name) and (dtype == "bool" or "learning_phase" in name):
        return False
    return 1.0 if KEEP_PROBABILITY.search(name) and dtype.startswith("float") else None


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
        filler = view.graph_def.node.add(name=f"{name}/filler", op="Const")
        filler.attr["dtype"].type = dtype.as_datatype_enum
        blank = b"" if dtype == tf.string else -1
        filler.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(blank, dtype))
        dense = view.graph_def.node.add(
            name=name, op="SparseToDense", input=[indices, shape, values, filler.name]
        )
        dense.attr["T"].type = dtype.as_datatype_enum
        dense.attr["Tindices"].type = tf.int64.as_datatype_enum
        view.nodes |= {name: dense, filler.name: filler}
    return f"{name}:0"
