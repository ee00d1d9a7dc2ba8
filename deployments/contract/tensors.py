"""Checks a caller's tensors against a signature, and cuts and joins them by rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError, listing
from deployments.contract.npz import as_bytes
from deployments.contract.signature import Signature, Tensors, TensorSpec, shape_text

# For each kind of NumPy type, the kinds that may be cast to it.
_CASTS_FROM = {"b": "b", "f": "iuf", "i": "iu", "u": "iu"}


def as_tensors(value: Any) -> Tensors:
    """Makes tensors of what a Python caller holds: arrays by name, or the only input's array."""
    tensors = {}
    for name, each in (value if isinstance(value, Mapping) else {"": value}).items():
        try:
            array = np.asarray(each)
        except ValueError:
            message = f"The rows of {name or 'the tensor'} differ in length. Make it rectangular."
            raise TagserveError("bad_tensor", message) from None
        # NumPy's own string type would drop trailing zero bytes.
        tensors[str(name)] = np.asarray(each, object) if array.dtype.kind in "SU" else array
    return tensors


def check_tensors(tensors: Tensors, signature: Signature) -> Tensors:
    """Returns the tensors under the signature's names and in its types. No value is rescaled."""
    required = signature.required
    if list(tensors) == [""] and signature.only_input:
        tensors = {signature.only_input: tensors[""]}
    if not required.keys() <= tensors.keys() <= signature.inputs.keys():
        takes = listing(f"{name!r} ({spec})" for name, spec in (required or signature.inputs).items())
        got = listing(repr(name) if name else "one unnamed tensor" for name in tensors)
        raise TagserveError("bad_tensor", f"The model takes {takes}; this request has {got}.")
    checked = {name: cast(name, tensors[name], signature.inputs[name]) for name in sorted(tensors)}
    if signature.strict_shapes:
        for name in required:
            _check_shape(name, checked[name].shape, signature)
    return checked


def common_rows(tensors: Tensors) -> int:
    """Returns the number of rows that every tensor has; 0 if they have none in common."""
    counts = {len(array) if array.ndim else 0 for array in tensors.values()}
    return counts.pop() if len(counts) == 1 else 0


def count_rows(tensors: Tensors, signature: Signature) -> int | None:
    """Counts the rows of a caller's tensors, or returns None when they can only be run whole."""
    if not signature.rowwise or tensors.keys() != signature.required.keys():
        return None
    ranks_fit = all(
        spec.shape is None or len(spec.shape) == tensors[name].ndim
        for name, spec in signature.required.items()
    )
    return (common_rows(tensors) or None) if ranks_fit else None


def divisible_rows(tensors: Tensors, signature: Signature) -> int:
    """Counts the rows of an engine's inputs, or returns 0 if they may not be split."""
    return common_rows(tensors) if signature.batchable and not signature.constants else 0


def check_rows(outputs: Tensors, rows: int) -> Tensors:
    """Returns the outputs if they have `rows` rows. Otherwise later rows would go to the wrong caller."""
    if common_rows(outputs) != rows:
        message = "The model did not answer with one row per input row. Check the input's shape."
        raise TagserveError("bad_tensor", message)
    return outputs


def in_parts(tensors: Tensors, rows: int) -> list[Tensors]:
    return [take_rows(tensors, start, start + rows) for start in range(0, common_rows(tensors), rows)]


def take_rows(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: array[start:stop] for name, array in tensors.items()}


def pad_rows(tensors: Tensors, rows: int) -> Tensors:
    """Pads tensors to `rows` by repeating the last row, which unlike zeros is sure to be valid."""
    return {
        name: array if len(array) == rows else array[np.minimum(np.arange(rows), len(array) - 1)]
        for name, array in tensors.items()
    }


def join_rows(parts: list[Tensors], specs: dict[str, TensorSpec] | None = None) -> Tensors:
    """Joins the parts' rows. `specs` tells which tensors are padded, and so may differ in width."""
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for name in parts[0]:
        arrays = [part[name] for part in parts]
        if specs and specs[name].padded:
            width = max(array.shape[1] for array in arrays)
            arrays = [
                np.pad(array, ((0, 0), (0, width - array.shape[1])), constant_values=-1) for array in arrays
            ]
        joined[name] = np.concatenate(arrays)
    return joined


def join_outputs(inputs: list[Tensors], outputs: list[Tensors], signature: Signature) -> Tensors:
    """Joins the outputs of the parts that a batch ran in, checking each part's number of rows."""
    if len(inputs) > 1:
        outputs = [check_rows(got, common_rows(fed)) for fed, got in zip(inputs, outputs, strict=True)]
    return join_rows(outputs, signature.outputs)


def count_bytes(tensors: Tensors) -> int:
    return sum(
        sum(map(len, array.flat)) if array.dtype == object else array.nbytes for array in tensors.values()
    )


def narrowed(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray | None:
    """Casts values, or returns None if an integer does not fit. A float that overflows becomes infinite."""
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype, copy=False)
    return narrow if dtype.kind not in "iu" or narrow is values or np.array_equal(narrow, values) else None


def cast(name: str, array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    have, want = array.dtype.kind, spec.numpy_dtype
    if want.kind == "O" and have in "OSU":
        return np.array([as_bytes(value) for value in array.flat], object).reshape(array.shape)
    if have in _CASTS_FROM.get(want.kind, ""):
        if (narrow := narrowed(array, want)) is not None:
            return narrow
        raise TagserveError("bad_tensor", f"{name!r} has values that don't fit in {spec.dtype}.")
    got = "strings" if have in "OSU" else str(array.dtype)
    hint = " Send encoded images as images, not as a tensor." if have in "OSU" else ""
    raise TagserveError("bad_tensor", f"{name!r} takes {spec}; this request has {got}.{hint}")


def _check_shape(name: str, shape: tuple[int, ...], signature: Signature) -> None:
    spec = signature.inputs[name]
    split = signature.rowwise and signature.fixed_rows and shape
    as_run = (signature.fixed_rows or 0, *shape[1:]) if split else shape
    if not spec.fits(as_run):
        hint = " Add the batch axis." if spec.fits((1, *shape)) else ""
        message = f"{name!r} takes {spec}; this request has {shape_text(shape)}.{hint}"
        raise TagserveError("bad_tensor", message)
    if 0 in shape:
        raise TagserveError("bad_tensor", f"{name!r} is empty: its shape is {shape_text(shape)}.")
