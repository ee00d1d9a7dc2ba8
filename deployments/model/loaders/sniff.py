"""Tells what a file is from its first bytes. Names and extensions lie."""

import re
from typing import Literal

Content = Literal[
    "keras_archive", "hdf5", "architecture", "saved_model", "graph", "meta_graph", "lfs_pointer"
]

HEAD_BYTES = 4096

# A file with such a name is meant as a model, so it is reported when it turns out to be none.
MODEL_SUFFIXES = (
    ".keras", ".h5", ".hdf5", ".pb", ".meta", ".tflite", ".onnx", ".pt", ".pth", ".safetensors",
)  # fmt: skip
CHECKPOINT_PART = re.compile(r"\.(index|data-\d+-of-\d+)$")
SAVED_MODEL_FOLDERS = ("variables", "assets", "assets.extra")
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"

_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_NODE = rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH + rb"[\w./>-]+\x12[\x01-\x7f][A-Z_]"
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
_PATTERNS: list[tuple[Content, bytes]] = [
    ("hdf5", rb"\x89HDF\r\n\x1a\n"),
    ("keras_archive", rb"PK\x03\x04.{26}(?:metadata\.json|config\.json|model\.weights|assets/)"),
    ("lfs_pointer", rb"version https://git-lfs"),
    ("architecture", _TEXT + rb'\{.*"class_name"\s*:'),
    ("saved_model", rb"\x08\x01\x12|saved_model_schema_version"),
    ("graph", _NODE + rb"|" + _TEXT + rb"node\s*\{"),
    # A meta graph opens with its list of ops, or else with its graph.
    ("meta_graph", rb"\x0a" + _LENGTH + rb"\x12" + _LENGTH + rb"\x0a|\x12" + _LENGTH + _NODE),
]


def sniff(head: bytes) -> Content | None:
    return next((kind for kind, pattern in _PATTERNS if re.match(pattern, head, re.DOTALL)), None)
