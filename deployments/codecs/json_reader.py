"""Reads JSON that holds tensors.

Long lists of numbers go straight into arrays, a piece at a time. The rest is read by the standard
library's parser in its pure Python form. So no step holds the interpreter's lock for long, and
`NaN` and `Infinity` are numbers, as they are to TensorFlow Serving.
"""

import base64
import json
import math
import re
from collections.abc import Iterator
from itertools import chain
from json import decoder, scanner
from typing import Any

import numpy as np
import simdjson

from deployments.contract.errors import TagserveError
from deployments.contract.limits import OBJECT_ELEMENTS, Limits
from deployments.contract.tensors import narrowed

_LONG_LIST_CHARACTERS = 512
_PIECE_CHARACTERS = 256 * 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_SPACE = re.compile(r"[\ufeff \t\r\n]*")
_DATA_URL = re.compile(r"data:[^,]{0,100},")
_URL_SAFE = str.maketrans("-_", "+/", " \r\n")
_TAKES: dict[str, set[type]] = {"f": {int, float}, "i": {int}, "u": {int}, "b": {bool}}
_SIMDJSON_TYPES = {"f": ("d", np.float64), "i": ("i", np.int64), "u": ("u", np.uint64)}
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class LongList:
    """A list with no string or object in it, still as text."""

    def __init__(self, text: str, start: int, stop: int, limits: Limits) -> None:
        self._text = text
        self._limits = limits
        self._pieces: list[tuple[int, int, int, int]] = []
        """The start and stop of each piece of the text, and how many lists are open at both."""
        self._structure = bytearray()
        self.depth_at_end = 0
        while start < stop:
            cut = text.find(",", min(stop, start + _PIECE_CHARACTERS), stop)
            cut = stop if cut < 0 else cut
            marks = _as_bytes(text[start:cut]).translate(None, _NOT_STRUCTURE)
            depth, self.depth_at_end = (
                self.depth_at_end,
                self.depth_at_end + marks.count(b"[") - marks.count(b"]"),
            )
            self._pieces.append((start, cut, depth, self.depth_at_end))
            self._structure += marks + (b"," if cut < stop else b"")
            start = cut + 1
        self.rank = len(self._structure) - len(self._structure.lstrip(b"["))

    def to_array(self, dtype: np.dtype[Any]) -> np.ndarray:
        shape = self._shape()
        self._limits.check_tensors([("a list", shape, dtype)])
        flat, filled = np.empty(math.prod(shape), dtype), 0
        for values in self._values(dtype):
            flat[filled : filled + len(values)] = values
            filled += len(values)
        if not filled and shape[-1] == 1:  # by its brackets and commas, [] looks like [1]
            return np.empty((*shape[:-1], 0), dtype)
        if filled != len(flat):
            raise _ragged()
        return flat.reshape(shape)

    def to_list(self) -> list[Any]:
        if self.rank != 1 or self._structure.count(b"[") != 1:
            raise TagserveError("bad_request", "A list is nested where a flat one is expected.")
        self._limits.check_elements(len(self._structure) * OBJECT_ELEMENTS)
        return [value for piece in self._whole_pieces() for value in _loads(piece)]

    def _shape(self) -> list[int]:
        """Reads the shape from the first list at each depth, and checks all brackets and commas by it."""
        shape: list[int] = []
        expected = b""
        for level in range(1, self.rank + 1):
            length = self._structure.find(b"]" * level) + 2 * level - self.rank
            count = (length - 1) // (len(expected) + 1)
            if count < 1:
                raise _ragged()
            shape.insert(0, count)
            expected = b"[" + (expected + b",") * (count - 1) + expected + b"]"
        if expected != self._structure:
            raise _ragged()
        return shape

    def _whole_pieces(self) -> Iterator[bytes]:
        for start, stop, opened, closed in self._pieces:
            piece = _as_bytes(self._text[start:stop])
            if len(self._pieces) > 1 and _is_cut_at_a_gap(piece):
                raise _unreadable("a comma has no value beside it")
            yield b"".join((b"[" * opened, piece, b"]" * closed))

    def _values(self, dtype: np.dtype[Any]) -> Iterator[np.ndarray]:
        parser = simdjson.Parser()
        for piece in self._whole_pieces():
            try:
                code, read_as = _SIMDJSON_TYPES[dtype.kind]
                parsed: Any = parser.parse(piece)
                values = np.frombuffer(parsed.as_buffer(of_type=code), read_as)
            except (KeyError, ValueError, TypeError, RuntimeError):  # a NaN, a bool or a mistake
                nested = _loads(piece)
                for _ in range(self.rank - 1):
                    nested = list(chain.from_iterable(nested))
                yield _typed(nested, dtype)
            else:
                yield _narrowed(values, dtype)
            parsed = None  # or the parser refuses to be used again


class _Reader(json.JSONDecoder):
    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._limits = limits
        self._depth = self._count = 0
        self._in_list = False
        self.parse_array, self.parse_object = self._list, self._object
        self.scan_once = scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _list(self, at: tuple[str, int], scan: Any) -> tuple[Any, int]:
        text, start = at[0], at[1] - 1
        # Only a key's own value is tried, so that no stretch of text is searched twice.
        if not self._in_list and (stop := _end_of_long_list(text, start)):
            found = LongList(text, start, stop, self._limits)
            if not found.depth_at_end:
                self._check_depth(self._depth + found.rank)
                return found, stop
        return self._inside(True, lambda counted: decoder.JSONArray(at, counted), scan)  # type: ignore[attr-defined]

    def _object(self, at: tuple[str, int], strict: bool, scan: Any, *rest: Any) -> tuple[Any, int]:
        return self._inside(False, lambda counted: decoder.JSONObject(at, strict, counted, *rest), scan)  # type: ignore[attr-defined]

    def _inside(self, is_list: bool, parse: Any, scan: Any) -> tuple[Any, int]:
        def counted(text: str, index: int) -> Any:
            self._count += OBJECT_ELEMENTS
            self._limits.check_elements(self._count)
            self._in_list = is_list
            return scan(text, index)

        self._depth += 1
        self._check_depth(self._depth)
        result: tuple[Any, int] = parse(counted)
        self._depth -= 1
        return result

    def _check_depth(self, depth: int) -> None:
        if depth > self._limits.json_depth:
            message = f"The JSON is nested deeper than the limit of {self._limits.json_depth}."
            raise TagserveError("bad_request", f"{message} Flatten it, or raise --max-json-depth.")


def read_object(data: bytes | memoryview, limits: Limits) -> dict[str, Any]:
    """Parses a JSON object, and ignores whatever follows its closing brace."""
    text = str(data, "utf-8", "surrogateescape")
    space = _SPACE.match(text)
    try:
        value = _Reader(limits).raw_decode(text, space.end() if space else 0)[0]
    except (ValueError, RecursionError) as error:
        raise _unreadable(error) from None
    if not isinstance(value, dict):
        raise _unreadable("it is not an object in braces")
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list | LongList):
        raise TagserveError("bad_request", f"{name} must be a list.")
    return value.to_list() if isinstance(value, LongList) else value


def to_array(value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Makes an array of nested lists or a lone value. A string is text, or bytes as `{"b64": ...}`."""
    if isinstance(value, LongList):
        return value.to_array(dtype)
    try:
        if isinstance(value, list) and LongList in map(type, value):
            return np.stack([to_array(row, dtype) for row in value])
        shape, level = [], [value]
        while list in (kinds := set(map(type, level))):
            if len(kinds) > 1 or len(set(map(len, level))) > 1:
                raise _ragged()
            shape.append(len(level[0]))
            level = list(chain.from_iterable(level))
        return _typed(level, dtype).reshape(shape)
    except ValueError:
        raise _ragged() from None


def is_b64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def holds_strings(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, str) or is_b64(value)


def from_base64(text: str) -> bytes:
    """Decodes base64, also as other tools write it: a data URL, wrapped, URL-safe or unpadded."""
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        prefix = _DATA_URL.match(text)
        plain = text[prefix.end() if prefix else 0 :].translate(_URL_SAFE).rstrip("=")
        return base64.b64decode(plain + "=" * (-len(plain) % 4), validate=True)


def _end_of_long_list(text: str, start: int) -> int | None:
    stop = text.find('"', start)
    stop = len(text) if stop < 0 else stop
    for brace in "{}":
        if (found := text.find(brace, start, stop)) >= 0:
            stop = found
    stop = text.rfind("]", start, stop) + 1
    return stop if stop - start >= _LONG_LIST_CHARACTERS else None


def _is_cut_at_a_gap(piece: bytes) -> bool:
    """Whether a piece was cut at `[,` or `,]`, which the brackets that make it whole would hide."""
    bare = piece.strip()
    return not bare or bare.startswith(b"]") or bare.endswith(b"[")


def _typed(values: list[Any], dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind == "O":
        return np.fromiter(map(_string, values), object, len(values))
    takes = _TAKES.get(dtype.kind, set())
    if not set(map(type, values)) <= takes:
        raise _wrong_type(next(value for value in values if type(value) not in takes), dtype)
    try:
        wide = np.array(values, _SIMDJSON_TYPES[dtype.kind][1] if dtype.kind in _SIMDJSON_TYPES else dtype)
    except OverflowError:
        raise _out_of_range(dtype) from None
    return _narrowed(wide, dtype)


def _narrowed(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    if (narrow := narrowed(values, dtype)) is None:
        raise _out_of_range(dtype)
    return narrow


def _string(value: Any) -> bytes:
    try:
        if is_b64(value):
            return from_base64(value["b64"])
        if isinstance(value, str):
            return _as_bytes(value)
    except ValueError:
        cause = "base64" if is_b64(value) else "valid Unicode"
        raise TagserveError("bad_tensor", f"A string is not {cause}. Encode its bytes as base64.") from None
    raise _wrong_type(value, np.dtype(object))


def _as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _loads(piece: bytes) -> Any:
    try:
        return json.loads(piece.decode())
    except ValueError as error:
        raise _unreadable(
            f"a list of numbers is malformed ({getattr(error, 'msg', 'not a number')})"
        ) from None


def _unreadable(cause: object) -> TagserveError:
    return TagserveError("bad_request", f"JSON Parse error: {cause}. Send one well-formed JSON object.")


def _ragged() -> TagserveError:
    return TagserveError("bad_tensor", "A tensor's lists differ in length or depth. Make it rectangular.")


def _wrong_type(value: Any, dtype: np.dtype[Any]) -> TagserveError:
    shown = (
        "{...}"
        if isinstance(value, dict)
        else json.dumps(value[:40] if isinstance(value, str) else value)[:60]
    )
    expected = _TYPE_NAMES.get(dtype.name, dtype.name)
    return TagserveError("bad_tensor", f"The JSON value {shown} is not of expected type: {expected}.")


def _out_of_range(dtype: np.dtype[Any]) -> TagserveError:
    return TagserveError("bad_tensor", f"A number does not fit in {dtype.name}, the type of its tensor.")
