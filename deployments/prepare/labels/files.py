"""Label files of every form: JSON, YAML, label maps, and lines or tables."""

import re
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.text_file import decode_text, parse_structure
from deployments.prepare.labels.classes import Classes, Labels
from deployments.prepare.labels.tables import read_table
from deployments.prepare.metadata import parse_metadata

LABEL_KEYS = ("id2label", "labels", "label_names", "class_names", "names")
"""The keys under which metadata lists the classes."""


def read_labels(data: bytes, name: str, classes: Classes) -> Labels:
    """Reads class names by the file's own numbers. `classes` settles what the file leaves open."""
    text = decode_text(data, name)
    start = text.lstrip()
    if name.endswith((".yaml", ".yml")) and re.search(rf"(?m)^({'|'.join(LABEL_KEYS)})\s*:", text):
        labels = _from_structure(parse_metadata(data, name), name)
    elif start.startswith("{") or re.match(r"""\[\s*["'\d\[]""", start):
        labels = _from_structure(parse_structure(text, name), name)
    elif re.search(r"(?m)^\s*item\s*:?\s*\{", text):
        labels = _from_label_map(text)
    else:
        labels = read_table(text, name, classes)
    if not labels:
        raise LoadError(f"{name}, line 1: there are no labels. Write one per line.")
    return labels


def read_alphabet(data: bytes, name: str) -> Labels:
    """Reads one character from each line. A space counts, as does a token such as `[UNK]`."""
    lines = [line for line in decode_text(data, name).split("\n") if line]
    return dict(enumerate(lines)) if all(re.fullmatch(r".|\[\w+\]|<\w+>", line) for line in lines) else {}


def _from_structure(data: Any, name: str) -> Labels:
    for key in (*LABEL_KEYS, "classes"):
        if isinstance(data, dict) and isinstance(data.get(key), dict | list):
            data = data[key]
    if isinstance(data, list):
        data = dict(enumerate(data))
    if isinstance(data, dict):
        # Keras's `class_indices` maps names to numbers, and its names may be digits too.
        if all(isinstance(key, str) and type(value) is int for key, value in data.items()):
            if len(set(data.values())) == len(data):
                return {value: key for key, value in data.items()}
        elif all(str(key).isdecimal() for key in data):
            # ImageNet's index holds [synset, name].
            return {int(k): str(v[-1] if v and isinstance(v, list) else v) for k, v in data.items()}
    raise LoadError(f"{name}, line 1: expected a list of names, or a map between names and distinct numbers.")


def _from_label_map(text: str) -> Labels:
    """Reads a label map of TensorFlow's Object Detection API."""
    labels = {}
    for item in re.split(r"\bitem\s*:?\s*\{", re.sub(r"(?m)^\s*#.*", "", text))[1:]:
        number = re.search(r"\bid\s*:\s*(\d+)", item)
        names = [re.search(rf"""\b{key}\s*:\s*(["'])(.*?)\1""", item) for key in ("display_name", "name")]
        if number and (name := names[0] or names[1]):
            labels[int(number[1])] = name[2]
    return labels
