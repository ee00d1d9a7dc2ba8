"""Writes a recipe into a settings file, leaving the rest of the file as its owner wrote it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import yaml

from deployments.contract.errors import LoadError
from deployments.contract.settings_file import read_settings
from deployments.contract.text_file import decode_text

# Whatever the file said of these is what calibration replaces.
REPLACED = ("scale", "mean", "std", "color", "invert")


def as_yaml(values: dict[str, Any], indent: str = "  ") -> str:
    return "".join(
        f"{indent}{key}: {value if isinstance(value, str) else json.dumps(value)}\n"
        for key, value in values.items()
    )


def write_recipe(path: Path, values: dict[str, Any]) -> None:
    before = path.read_bytes() if path.exists() else b""
    text = _with_recipe(decode_text(before, path.name), values)
    data = (text.replace("\n", "\r\n") if b"\r" in before else text).encode()
    try:
        intact = _other_settings(data, values) == _other_settings(before, values)
    except LoadError:
        intact = False
    if not intact:
        raise LoadError(
            f"{path.name} is laid out in a way that can't be edited safely. Paste the settings in."
        )
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        if before:
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise LoadError(f"{path} can't be written: {error.strerror}. Paste the settings in.") from None


def _other_settings(data: bytes, recipe: dict[str, Any]) -> dict[str, Any]:
    values, replaced = read_settings(data, "the settings"), {*REPLACED, *recipe}
    return values | {
        "image": {key: each for key, each in values.get("image", {}).items() if key not in replaced}
    }


def _with_recipe(text: str, values: dict[str, Any]) -> str:
    text += "\n" if text and not text.endswith("\n") else ""
    replaced = {*REPLACED, *values}
    root = yaml.compose(text, Loader=yaml.BaseLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    key, section = next((pair for pair in pairs if pair[0].value == "image"), (None, None))
    if key is None or section is None:
        return f"{text}image:\n{as_yaml(values)}"
    own = section.value if isinstance(section, yaml.MappingNode) else []
    if not own or section.flow_style:
        kept = {
            k.value: text[v.start_mark.index : v.end_mark.index] for k, v in own if k.value not in replaced
        }
        block = ":\n" + as_yaml(kept | values).rstrip("\n")
        return text[: key.end_mark.index] + block + text[section.end_mark.index :]
    lines = text.splitlines(keepends=True)
    for name, value in reversed(own):
        if name.value in replaced:
            last = value.value[-1] if isinstance(value, yaml.SequenceNode) and not value.flow_style else value
            del lines[name.start_mark.line : last.end_mark.line + 1]
    lines.insert(key.start_mark.line + 1, as_yaml(values, " " * own[0][0].start_mark.column))
    return "".join(lines)
