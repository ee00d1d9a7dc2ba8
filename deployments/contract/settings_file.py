"""Reads a settings file, and says where it is wrong: file, line and cause."""

from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from deployments.contract.errors import LoadError, listing, suggestion
from deployments.contract.settings import Settings
from deployments.contract.text_file import decode_text

KeyPath = tuple[str, ...]

# Under these keys every word is the user's own text, "null" included.
_VERBATIM = ("labels", "examples", "alphabet")
_MAX_DEPTH = 12


def read_settings(data: bytes, name: str) -> dict[str, Any]:
    """Checks one settings file and returns its values, still as text so that files can be merged."""
    lines: dict[KeyPath, int] = {}
    text = decode_text(data, name)
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise LoadError(_syntax_problem(error, text, name)) from None
    values = {} if root is None else _plain(root, (), lines, name) or {}
    if not isinstance(values, dict):
        raise LoadError(f"{name}, line 1: expected `key: value` lines, such as `engine: auto`.")
    _validate(values, name, lines)
    return values


def merge_settings(*files: dict[str, Any], name: str = "the settings") -> Settings:
    """Merges and checks the values of several files. Later files win, setting by setting."""
    merged: dict[str, Any] = {}
    for values in files:
        for key, value in values.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if both and key != "examples" else value
    return _validate(merged, name, {})


def _syntax_problem(error: yaml.YAMLError, text: str, name: str) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line, problem = error.problem_mark.line + 1, str(error.problem)
    else:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = str(error).splitlines()[0]
    advice = "Indent with spaces, not tabs." if "\\t" in problem else "Check the YAML there."
    return f"{name}, line {line}: {problem}. {advice}"


def _plain(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int], name: str) -> Any:
    """Turns YAML into dicts, lists and text. YAML's own typing would change `01234567` and `no`."""
    if len(path) > _MAX_DEPTH:
        raise LoadError(f"{name}, line {node.start_mark.line + 1}: nested too deeply.")
    if isinstance(node, yaml.SequenceNode):
        lines |= {(*path, str(index)): part.start_mark.line + 1 for index, part in enumerate(node.value)}
        return [_plain(part, (*path, str(index)), lines, name) for index, part in enumerate(node.value)]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    values = {}
    for key_node, value_node in node.value:
        key, line = str(key_node.value), key_node.start_mark.line + 1
        if (*path, key) in lines:
            first = lines[*path, key]
            raise LoadError(f"{name}, line {line}: {key!r} is already set on line {first}.")
        lines[*path, key] = line
        bare = isinstance(value_node, yaml.ScalarNode) and value_node.style is None
        verbatim = bool(path) and path[-1] in _VERBATIM
        if not (bare and value_node.value in ("", "~", "null") and not verbatim):
            values[key] = _plain(value_node, (*path, key), lines, name)
    return values


def _validate(values: dict[str, Any], name: str, lines: dict[KeyPath, int]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    path = tuple(str(part) for part in problem["loc"])
    while lines and len(path) > 1 and path not in lines:
        path = path[:-1]
    where = f"{name}, line {lines[path]}" if path in lines else name
    if problem["type"] == "extra_forbidden":
        raise LoadError(f"{where}: {_unknown_key(path)}")
    cause = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        cause = f"expected `key: value` lines with any of {listing(_keys(path))}"
    got = f", not {problem['input']!r}" if isinstance(problem["input"], str) else ""
    raise LoadError(f"{where}: {_named(path)}: {cause[0].lower()}{cause[1:]}{got}.")


def _named(path: KeyPath) -> str:
    if path[0] == "steps" and len(path) > 1:
        return f"step {int(path[1]) + 1}, {'.'.join(path[2:])}".rstrip(", ")
    return ".".join(path[:-1] if path[-1].isdecimal() and path[0] != "versions" else path)


def _keys(section: KeyPath) -> list[str]:
    fields = Settings.model_fields
    for key in (key for key in section if not key.isdecimal()):
        kinds = (fields[key].annotation, *get_args(fields[key].annotation)) if key in fields else ()
        inner = (
            kind.model_fields for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)
        )
        fields = next(inner, {})
    return list(fields)


def _unknown_key(path: KeyPath) -> str:
    *section, key = path
    known = _keys(tuple(section))
    within = tuple(section[:2]) if path[0] == "steps" else ()
    homes = [home for home in _keys(within) if key in _keys((*within, home))]
    if not section and key.partition(".")[0] in known:
        advice = " Write it as `{}: {{{}: ...}}`.".format(*key.split(".", 1))
    elif homes:
        advice = f" It belongs under `{homes[0]}:`. Indent it further than that."
    else:
        advice = suggestion(key, known) or f" Known here: {listing(known)}."
    return f"unknown setting {_named(path)!r}.{advice}"
