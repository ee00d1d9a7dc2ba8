"""The protocol's names for types, and its layout of tensors as bytes."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError, listing
from deployments.contract.signature import numpy_dtype

_DATATYPES = {
    "bool": "BOOL",
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "string": "BYTES",
}
_DTYPES = {datatype: numpy_dtype(name) for name, datatype in _DATATYPES.items()}
_LENGTH = struct.Struct("<I")


def datatype_of(dtype: str) -> str:
    if (name := "string" if dtype == "object" else dtype) not in _DATATYPES:
        raise TagserveError("unsupported", f"The protocol has no type for {dtype}. Cast it inside the model.")
    return _DATATYPES[name]


def dtype_of(name: str, datatype: str) -> np.dtype[Any]:
    if datatype not in _DTYPES:
        message = f"{name[:200]!r} has the datatype {datatype[:40]!r}. Use one of {listing(_DTYPES)}."
        raise TagserveError("bad_tensor", message)
    return _DTYPES[datatype]


def from_bytes(name: str, data: bytes | memoryview, dtype: np.dtype[Any], count: int) -> np.ndarray:
    """Reads a flat array. Nothing is allocated for a size that was only declared."""
    if dtype.kind != "O":
        if len(data) != count * dtype.itemsize:
            raise wrong_size(name, f"{len(data)} bytes", count * dtype.itemsize)
        return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    strings: list[bytes] = []
    at = 0
    while at + _LENGTH.size <= len(data) and len(strings) < count:
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        strings.append(bytes(data[start:at]))
    if at != len(data) or len(strings) != count:
        message = f"{name!r} must hold {count} strings, each after its length in 4 little-endian bytes."
        raise TagserveError("bad_tensor", message)
    return np.fromiter(strings, object, count)


def to_bytes(array: np.ndarray) -> bytes:
    if array.dtype == object:
        return b"".join(_LENGTH.pack(len(value)) + value for value in array.flat)
    return array.tobytes()


def shaped(name: str, values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if values.size != math.prod(shape):
        raise wrong_size(name, f"{values.size} values", math.prod(shape))
    if values.ndim > 1 and list(values.shape) != list(shape):
        message = f"{name!r} is nested as {list(values.shape)}, but its shape is {list(shape)}. Send it flat."
        raise TagserveError("bad_tensor", message)
    return values.reshape(shape)


def wrong_size(name: str, got: str, needed: int) -> TagserveError:
    return TagserveError("bad_tensor", f"{name!r} has {got}, but its shape and datatype need {needed}.")
