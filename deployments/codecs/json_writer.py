"""Writes JSON, with arrays straight from their memory."""

import base64
import json
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import orjson

from deployments.contract.errors import TagserveError

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
# orjson holds the interpreter's lock while it writes, so it gets a large array in pieces.
_PIECE_ELEMENTS = 64 * 1024
# JSON never holds this byte, so it can mark where pieces belong.
_PLACE = orjson.Fragment(b"\0")


class Written:
    """JSON already written in pieces, for `to_json`. Joining them, unlike orjson, releases the GIL."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces


def to_json(value: Any) -> bytes:
    return b"".join(_pieces(value))


def list_json(values: Iterable[Any]) -> Written:
    """Writes a list that may be long, letting other threads run between its entries."""
    return Written(_listed(map(_pieces, values)))


def array_json(array: np.ndarray, bare_nan: bool = False, as_b64: bool = False) -> Written:
    """Writes an array for `to_json`. NaN and the infinities become null, unless `bare_nan`."""
    if array.dtype.kind not in "biufO":
        raise TagserveError("unsupported", f"An output is {array.dtype}, which JSON can't hold. Use gRPC.")
    if as_b64 and array.dtype == object:
        array = np.frompyfunc(_b64, 1, 1)(array.reshape(-1)).reshape(array.shape)
    return Written(_array_pieces(array, bare_nan))


def _pieces(value: Any) -> list[bytes]:
    inner: list[list[bytes]] = []

    def unusual(value: Any) -> Any:
        if not isinstance(value, Written):
            return _unusual(value)
        inner.append(value.pieces)
        return _PLACE

    text = orjson.dumps(value, unusual, _OPTIONS)
    if not inner:
        return [text]
    around = zip(text.split(b"\0"), [*inner, []], strict=True)
    return [piece for before, pieces in around for piece in (before, *pieces)]


def _listed(entries: Iterable[list[bytes]]) -> list[bytes]:
    return [b"[", *[piece for pieces in entries for piece in (b",", *pieces)][1:], b"]"]


def _array_pieces(array: np.ndarray, bare_nan: bool) -> list[bytes]:
    if array.size > _PIECE_ELEMENTS:
        step = _PIECE_ELEMENTS * len(array) // array.size
        if not step:
            return _listed(_array_pieces(row, bare_nan) for row in array)
        parts = (array[start : start + step] for start in range(0, len(array), step))
        return _listed([_array_pieces(part, bare_nan)[0][1:-1]] for part in parts)
    text = to_json(array)
    if not (bare_nan and array.dtype.kind == "f" and b"null" in text):
        return [text]
    names = [json.dumps(value).encode() for value in array[~np.isfinite(array)].tolist()]
    return [b"".join(chain.from_iterable(zip(text.split(b"null"), [*names, b""], strict=True)))]


def _b64(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def _unusual(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        whole = value.flags.c_contiguous or value.dtype.kind not in "biuf"
        if value.ndim == 0 and value.dtype.kind == "f":
            return value[()]
        return value.tolist() if whole else np.ascontiguousarray(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return _b64(value)
    raise TypeError(type(value).__name__)
