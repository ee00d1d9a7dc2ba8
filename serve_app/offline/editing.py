"""Changes some settings in a file's own text, because ruamel.yaml re-indents and can drop a comment."""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from deployments.contract.errors import LoadError
from deployments.contract.settings_file import merge_settings, read_settings
from deployments.contract.text_file import decode_text

_COMMENT = re.compile(r"(?:^|\s)(#.*)", re.MULTILINE)


def as_yaml(values: dict[str, Any], indent: str = "  ") -> str:
    def written(value: Any) -> str:
        return (
            value
            if isinstance(value, str)
            else yaml.safe_dump([value], default_flow_style=True, width=1e9)[1:-2]
        )

    return "".join(f"{indent}{key}: {written(value)}\n" for key, value in values.items())


def edited(before: bytes, name: str, section: str, values: dict[str, Any], removed: Collection[str]) -> bytes:
    """Returns the file with `values` set under `section`, and without that section's `removed` keys."""
    replaced = {*removed, *values}

    def the_rest(data: bytes) -> dict[str, Any]:
        return merge_settings(read_settings(data, name)).model_dump(exclude={section: replaced})

    unchanged, text = the_rest(before), _with_values(decode_text(before, name), section, values, replaced)
    after = (text.replace("\n", "\r\n") if b"\r" in before else text).encode()
    try:
        if the_rest(after) == unchanged:
            return after
    except LoadError:
        pass
    raise LoadError(
        f"{name} is laid out in a way that can't be edited safely. "
        f"Set this in it:\n{section}:\n{as_yaml(values)}"
    )


def replace_file(path: Path, data: bytes) -> None:
    """Replaces a file in one step, so that no reader sees a part of it."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise LoadError(f"{path} can't be written: {error.strerror}. Edit it by hand.") from None


def _with_values(text: str, name: str, values: dict[str, Any], replaced: set[str]) -> str:
    text = "" if text.strip() == "{}" else text
    text += "\n" if text and not text.endswith("\n") else ""
    root = yaml.compose(text, Loader=yaml.BaseLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    key, section = next((pair for pair in pairs if pair[0].value == name), (None, None))
    if key is None or section is None:
        return f"{text}{name}:\n{as_yaml(values)}"
    own = section.value if isinstance(section, yaml.MappingNode) else []
    if not own or section.flow_style:
        kept = {
            k.value: text[v.start_mark.index : v.end_mark.index] for k, v in own if k.value not in replaced
        }
        if name == "versions" and not own and section.value:  # its short form
            kept = {"serve": yaml.safe_load(yaml.serialize(section))}
        start, end = key.end_mark.index, _end(section).index
        block = ":\n" + _comments(text[start:end], "  ") + as_yaml(kept | values)
        return text[:start] + block.rstrip("\n") + text[end:]
    lines, indent = text.splitlines(keepends=True), " " * own[0][0].start_mark.column
    place = key.start_mark.line + 1
    for inner, value in reversed(own):
        if inner.value in replaced:
            span = slice(inner.start_mark.line, _end(value).line + 1)
            lines[span] = comments = _comments("".join(lines[span]), indent).splitlines(keepends=True)
            place = span.start + len(comments)
    lines.insert(place, as_yaml(values, indent))
    return "".join(lines)


def _end(node: yaml.Node) -> yaml.Mark:
    """Returns where a node's last value ends. A block's own end lies beyond the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        return _end(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])
    return node.end_mark


def _comments(text: str, indent: str) -> str:
    return "".join(f"{indent}{each}\n" for each in _COMMENT.findall(text))
