"""The metadata that exporters write beside a model, or inside its file."""

from typing import Any

import yaml

from deployments.contract.errors import LoadError
from deployments.contract.signature import Signature
from deployments.contract.text_file import decode_text, parse_structure
from deployments.prepare.metadata import hugging_face, yolo
from deployments.prepare.metadata.stated import Stated
from deployments.prepare.presets import preset


def parse_metadata(data: bytes, name: str) -> dict[str, Any]:
    text = decode_text(data, name)
    try:
        if name.endswith((".yaml", ".yml")):
            return dict(yaml.load(text, yaml.BaseLoader))  # all as text, so that a class may be named `no`
        return dict(parse_structure(text, name))
    except (yaml.YAMLError, TypeError, ValueError):
        raise LoadError(f"{name} is damaged, or holds no map of names and values.") from None


def stated_by(about: dict[str, Any], signature: Signature) -> Stated:
    """Reads metadata by the keys that it has, since several tools give their files the same names."""
    if "tmVersion" in about:
        return Stated(preset("teachable_machine"))
    return yolo.stated_by(about, signature) if "names" in about else hugging_face.stated_by(about)
