"""Writes JSON, with arrays straight from their memory."""

import base64
import json
from itertools import chain
from typing import Any

import numpy as np
import orjson

from deployments.contract.errors import TagserveError

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
# orjson holds the interpreter's lock while it writes, so it gets a large array in pieces.
_PIECE_ELEMENTS = 64 * 1024


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, _unusual, _OPTIONS)


def array_json(array: np.ndarray, bare_nan: bool = False, as_b64: bool = False) -> orjson.Fragment:
    """For `to_json`. NaN and the infinities are null, which is all that JSON allows, unless `bare_nan`."""
    if array.dtype.kind not in "biufO":
        raise TagserveError("unsupported", f"An output is {array.dtype}, which JSON can't hold. Use gRPC.")
    if as_b64 and array.dtype == object:
        array = np.frompyfunc(_b64, 1, 1)(array.reshape(-1)).reshape(array.shape)
    return orjson.Fragment(_written(array, bare_nan))


def _written(array: np.ndarray, bare_nan: bool) -> bytes:
    if array.size > _PIECE_ELEMENTS:
        step = _PIECE_ELEMENTS * len(array) // array.size
        if not step:
            return b"[" + b",".join(_written(row, bare_nan) for row in array) + b"]"
        parts = (_written(array[start : start + step], bare_nan) for start in range(0, len(array), step))
        return b"[" + b",".join(part[1:-1] for part in parts) + b"]"
    text = to_json(array)
    if not (bare_nan and array.dtype.kind == "f" and b"null" in text):
        return text
    names = [json.dumps(value).encode() for value in array[~np.isfinite(array)].tolist()]
    return b"".join(chain.from_iterable(zip(text.split(b"null"), [*names, b""], strict=True)))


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
