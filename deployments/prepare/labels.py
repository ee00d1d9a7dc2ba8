"""Label files as people and their tools save them."""

import ast
import csv
import json
import re
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.text_file import decode_text

Labels = dict[int, str]

_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;=\t]\s*|\s+)(\S.*)")
_INDEX_TITLES = {"index", "id", "idx", "class_id", "classid", "class id", "label_id", "number", ""}
_NAME_TITLES = {"label", "name", "class", "class_name", "classname", "display_name", "signname"}


def read_labels(data: bytes, name: str, sparse: bool = False) -> Labels:
    """Reads class names by number, in the file's own order. `sparse` allows gaps, as detectors have."""
    text = decode_text(data, name)
    start = text.lstrip()
    if start.startswith("{") or re.match(r"""\[\s*["'\d\[]""", start):
        labels = _from_structure(_parse_structure(text, name), name)
    elif re.match(r"item\s*:?\s*\{", start):
        labels = _from_label_map(text)
    else:
        labels = _from_lines(text, name, sparse)
    if not labels:
        raise LoadError(f"{name}, line 1: there are no labels. Write one per line.")
    return labels


def read_alphabet(data: bytes, name: str) -> Labels:
    """Reads one character from each line. A space counts, as does a token such as `[UNK]`."""
    lines = [line for line in decode_text(data, name).split("\n") if line]
    return dict(enumerate(lines)) if all(re.fullmatch(r".|\[\w+\]|<\w+>", line) for line in lines) else {}


def _parse_structure(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())  # a printed Python dict or list
        except (ValueError, SyntaxError, TypeError):
            raise LoadError(f"{name}, line {error.lineno}: {error.msg}. Check the JSON.") from None


def _from_structure(data: Any, name: str) -> Labels:
    for key in ("id2label", "labels", "classes", "class_names", "names"):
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
    for item in re.split(r"\bitem\s*:?\s*\{", text)[1:]:
        number = re.search(r"\bid\s*:\s*(\d+)", item)
        names = [re.search(rf"""\b{key}\s*:\s*(["'])(.*?)\1""", item) for key in ("display_name", "name")]
        if number and (name := names[0] or names[1]):
            labels[int(number[1])] = name[2]
    return labels


def _from_lines(text: str, name: str, sparse: bool) -> Labels:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    # Blank lines can be dropped because the count is then checked against the model.
    is_alphabet = all(len(line) <= 1 for _, line in lines)
    lines = [(number, line) for number, line in lines if (line if is_alphabet else line.strip(",;\t "))]
    lines = _without_header(lines)
    numbered = [_NUMBERED.fullmatch(_unquoted_number(line)) for _, line in lines]
    if len(lines) > 1 and all(numbered):
        pairs = [(int(match[1]), _unquoted(match[2])) for match in numbered if match]
        indices = sorted(index for index, _ in pairs)
        if sparse or indices[0] == 0:
            _check_numbering(pairs, [number for number, _ in lines], name, sparse)
            return dict(pairs)
        if indices == list(range(1, len(pairs) + 1)):
            raise LoadError(
                f"{name}, line {lines[0][0]}: the numbers start at 1, but a model's classes start "
                "at 0. Renumber them; or, if they are part of the names, list the labels in the settings."
            )
    elif (
        len(lines) > 2
        and sum(bool(m) and int(m[1]) in (i, i - 1) for i, m in enumerate(numbered) if m) == len(lines) - 1
    ):
        number, line = next(each for each, match in zip(lines, numbered, strict=True) if not match)
        raise LoadError(
            f"{name}, line {number}: {line!r} has no class number, but the other lines do. "
            "Number it or remove it."
        )
    return {index: _unquoted(line) for index, (_, line) in enumerate(lines)}


def _without_header(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Turns a table with titles into numbered lines, and leaves other lines as they are."""
    for delimiter in ",;\t" if lines else "":
        rows = list(csv.reader((line for _, line in lines), delimiter=delimiter))
        titles = [title.strip().lower() for title in rows[0]]
        index = next((at for at, title in enumerate(titles) if title in _INDEX_TITLES), None)
        names = [at for at, title in enumerate(titles) if title in _NAME_TITLES]
        if index is not None and names and all(len(row) > max(index, names[-1]) for row in rows):
            return [
                (number, f"{row[index].strip()}\t{row[names[-1]].strip()}")
                for (number, _), row in zip(lines[1:], rows[1:], strict=True)
            ]
    return lines


def _check_numbering(pairs: list[tuple[int, str]], lines: list[int], name: str, sparse: bool) -> None:
    seen: dict[int, int] = {}
    for (index, _), line in zip(pairs, lines, strict=True):
        if index in seen:
            raise LoadError(f"{name}, line {line}: class {index} is already on line {seen[index]}.")
        seen[index] = line
    if not sparse and (missing := [index for index in range(len(seen)) if index not in seen]):
        after = seen[min(index for index in seen if index > missing[0])]
        raise LoadError(f"{name}, line {after}: class {missing[0]} is missing. Add it.")


def _unquoted_number(line: str) -> str:
    return re.sub(r'^"(\d+)"', r"\1", _unquoted(line))


def _unquoted(text: str) -> str:
    """Strips the quotes that spreadsheets put around a cell, and the empty cells that pad its row."""
    text = text.rstrip(",;\t ") or text
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"') if quoted else text
