"""TensorFlow's tensor and example messages, as arrays and back, without TensorFlow."""

from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.limits import Limits
from deployments.contract.protos import Message
from deployments.contract.signature import Signature, Tensors, numpy_dtype

# By NumPy's name: TensorFlow's name, the field of its values, and what that field holds.
_TYPES = {
    "float32": ("DT_FLOAT", "float_val", "float32"),
    "float64": ("DT_DOUBLE", "double_val", "float64"),
    "float16": ("DT_HALF", "half_val", "uint16"),
    "int8": ("DT_INT8", "int_val", "int8"),
    "int16": ("DT_INT16", "int_val", "int16"),
    "int32": ("DT_INT32", "int_val", "int32"),
    "int64": ("DT_INT64", "int64_val", "int64"),
    "uint8": ("DT_UINT8", "int_val", "uint8"),
    "uint16": ("DT_UINT16", "int_val", "uint16"),
    "uint32": ("DT_UINT32", "uint32_val", "uint32"),
    "uint64": ("DT_UINT64", "uint64_val", "uint64"),
    "bool": ("DT_BOOL", "bool_val", "bool"),
    "complex64": ("DT_COMPLEX64", "scomplex_val", "float32"),
    "complex128": ("DT_COMPLEX128", "dcomplex_val", "float64"),
    "string": ("DT_STRING", "string_val", "object"),
}
_NUMPY_NAMES = {names[0]: name for name, names in _TYPES.items()}


def type_name(dtype: str) -> str:
    return _TYPES[dtype][0] if dtype in _TYPES else "DT_INVALID"


def shape_of(tensor: Message) -> list[int]:
    return [dim.size for dim in tensor.tensor_shape.dim]


def read_tensors(tensors: Message, limits: Limits) -> Tensors:
    """Reads a map of tensor messages. All are checked against the limits before any is allocated."""
    types = {name: _dtype(name, tensor) for name, tensor in tensors.items()}
    limits.check_tensors([(name, shape_of(tensors[name]), numpy_dtype(types[name])) for name in types])
    return {name: _read(name, tensors[name], types[name]) for name in types}


def write_tensor(array: np.ndarray, into: Message) -> None:
    """Writes an array to the message's typed field, which is where TensorFlow Serving's clients look."""
    dtype = "string" if array.dtype == object else array.dtype.name
    if dtype not in _TYPES:
        raise TagserveError(
            "unsupported", f"An output is {dtype}, which can't be sent. Cast it in the model."
        )
    into.dtype, field, held = _TYPES[dtype]
    write_shape(array.shape, into.tensor_shape)
    flat = np.ascontiguousarray(array).reshape(-1)
    if held.startswith("float"):
        # A packed field of floats is just their bytes, which spares a Python object for each.
        number = into.DESCRIPTOR.fields_by_name[field].number
        into.MergeFromString(_varint(number << 3 | 2) + _varint(flat.nbytes) + flat.tobytes())
    else:
        getattr(into, field).extend((flat.view(held) if dtype == "float16" else flat).tolist())


def write_shape(shape: tuple[int | None, ...] | None, into: Message) -> None:
    into.unknown_rank = shape is None
    for side in shape or ():
        into.dim.add(size=-1 if side is None else side)


def read_examples(given: Message) -> list[bytes]:
    """Returns each serialized example, merged with the context. An example's own features win."""
    listed = getattr(given, given.WhichOneof("kind") or "example_list")
    if not listed.examples:
        raise TagserveError("bad_request", "Input is empty. Send at least one example.")
    return [listed.context + example for example in listed.examples]


def feed_examples(examples: list[bytes], signature: Signature) -> Tensors:
    if [spec.dtype for spec in signature.required.values()] != ["string"]:
        message = "This signature does not take serialized examples. Name one that does, or call Predict."
        raise TagserveError("bad_request", message)
    return {"": np.array(examples, object)}


def _dtype(name: str, tensor: Message) -> str:
    known = tensor.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number.get(tensor.dtype)
    if known is None or known.name not in _NUMPY_NAMES:
        raise _unreadable(
            name, f"its dtype, {tensor.dtype}, is not a type of number or string that is served"
        )
    return _NUMPY_NAMES[known.name]


def _read(name: str, tensor: Message, dtype: str) -> np.ndarray:
    shape, wanted = shape_of(tensor), numpy_dtype(dtype)
    count = int(np.prod(shape, dtype=np.int64))
    if content := tensor.tensor_content:
        if dtype == "string":
            raise _unreadable(name, "strings go in string_val, not in tensor_content")
        if len(content) != count * wanted.itemsize:
            raise _unreadable(name, f"{len(content)} bytes don't make a {dtype} tensor of shape {shape}")
        flat = np.frombuffer(content, np.uint8) != 0 if dtype == "bool" else np.frombuffer(content, wanted)
        return flat.reshape(shape)
    values = _typed_values(name, tensor, dtype)[:count]
    if len(values) == count:
        return values.reshape(shape)
    # TensorFlow's rule: too few values repeat the last, and none means zeros.
    blank: Any = b"" if dtype == "string" else 0
    flat = np.empty(count, wanted)
    flat.fill(values[-1] if len(values) else blank)
    flat[: len(values)] = values
    return flat.reshape(shape)


def _typed_values(name: str, tensor: Message, dtype: str) -> np.ndarray:
    _, field, held = _TYPES[dtype]
    given = getattr(tensor, field)
    try:
        values = np.fromiter(given, held, len(given))
        return values if held in (dtype, "object") else values.view(dtype)
    except (OverflowError, ValueError):
        raise _unreadable(name, f"its {field} does not hold {dtype} values") from None


def _unreadable(name: str, cause: str) -> TagserveError:
    return TagserveError("bad_tensor", f"tensor parsing error: {name[:200]!r}: {cause}.")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
