"""Reads the file that `--config` names."""

import io
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from deployments.contract.errors import TagserveError, cause_of, suggestion
from deployments.contract.text_file import decode_text

_LISTS = ("cors_origin",)
_PATHS = (
    "models",
    "model_config_file",
    "api_key_file",
    "admin_key_file",
    "tls_cert",
    "tls_key",
    "access_log",
)


def read_config(file: str, flags: Collection[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns each flag's text, and the line that gave it. A path is taken from the file's folder."""
    given, places = dict[str, Any](), dict[str, str]()
    for key, node in _entries(file):
        name = str(key.value).replace("-", "_")
        place = f"{file}, line {key.start_mark.line + 1}: {key.value}"
        if name not in flags:
            advice = suggestion(name, flags) or " `tagserve run --help` lists the flags."
            raise TagserveError("bad_request", f"{place}: there is no such flag.{advice}")
        if name in places:
            raise TagserveError("bad_request", f"{place}: it is set twice. Remove one of them.")
        parts = node.value if name in _LISTS and isinstance(node, yaml.SequenceNode) else [node]
        values, places[name] = [_text(part, place) for part in parts], place
        if name in _PATHS and "://" not in values[0]:
            values = [str(Path(file).expanduser().absolute().parent / os.path.expanduser(values[0]))]
        given[name] = " ".join(values).replace(",", " ").split() if name in _LISTS else values[0]
    return given, places


def _entries(file: str) -> Any:
    """Returns the file's pairs as YAML nodes, which know their lines and keep a tag like `007` as text."""
    try:
        text = io.StringIO(decode_text(Path(file).expanduser().read_bytes(), file))
        text.name = file
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except OSError as error:
        raise TagserveError("bad_request", f"The config {file} can't be read: {cause_of(error)}.") from None
    except yaml.YAMLError as error:
        raise TagserveError("bad_request", f"{file} is not valid YAML:\n{error}") from None
    if root and root.value and not isinstance(root, yaml.MappingNode):
        raise TagserveError("bad_request", f"{file}: expected `flag: value` lines, such as `threads: 2`.")
    return root.value if root else []


def _text(node: yaml.Node, place: str) -> str:
    """Returns a node's text. Refuses a blank, since a blank `api-key-file` would leave the server open."""
    if not isinstance(node, yaml.ScalarNode) or node.value in ("", "~", "null"):
        raise TagserveError("bad_request", f"{place}: it takes one value. Give it one, or remove the line.")
    return str(node.value)
