"""Reads and writes the graph of a SavedModel."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from deployments.contract.errors import LoadError
from deployments.machine.libraries import tensorflow

tensorflow()
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel  # noqa: E402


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
