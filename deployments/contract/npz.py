"""Tensors as `.npy` and `.npz` bytes, with no pickling in either direction."""

import io
import math
import zipfile

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.limits import Limits
from deployments.contract.signature import Tensors

NPY_MAGIC = b"\x93NUMPY"
NPY_TYPE = "application/x-npy"
NPZ_TYPE = "application/x-npz"

# NumPy's own string type drops trailing zero bytes, so strings travel as bytes and their lengths.
_LENGTHS = ".lengths"
_UNLIMITED = Limits()


def is_npz(data: bytes) -> bool:
    name_length = int.from_bytes(data[26:28], "little")
    empty = data.startswith(b"PK\x05\x06")
    return empty or (data.startswith(b"PK\x03\x04") and data[30:][:name_length].endswith(b".npy"))


def write_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array.astype(bytes) if array.dtype == object else array, allow_pickle=False)
    return buffer.getvalue()


def read_npy(data: bytes) -> np.ndarray:
    """Returns a `.npy` array as a view of `data`, so a header that overstates its size allocates nothing."""
    stream = io.BytesIO(data)
    try:
        first = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
        if dtype.kind not in "biufSU":
            raise ValueError(f"its type is {dtype}, which holds neither numbers nor strings")
        count, sent = math.prod(shape), len(data) - stream.tell()
        if min(shape, default=0) < 0 or count * dtype.itemsize != sent:
            raise ValueError(f"{sent} bytes of data don't make a {dtype} array of shape {shape}")
        flat = np.frombuffer(data, dtype, count, stream.tell())
        return flat.reshape(shape, order="F" if fortran_order else "C")
    except Exception as error:  # NumPy parses the header as Python, so it may raise any error
        message = f"The .npy tensor can't be read: {error}. Write it with numpy.save."
        raise TagserveError("bad_tensor", message) from None


def write_npz(tensors: Tensors) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in tensors.items():
            if array.dtype == object:
                values = [as_bytes(value) for value in array.flat]
                lengths = np.array([len(value) for value in values], np.int64)
                archive.writestr(f"{name}{_LENGTHS}.npy", write_npy(lengths.reshape(array.shape)))
                array = np.frombuffer(b"".join(values), np.uint8)
            archive.writestr(f"{name}.npy", write_npy(array))
    return buffer.getvalue()


def read_npz(data: bytes, limits: Limits = _UNLIMITED) -> Tensors:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            limits.check_body(sum(entry.file_size for entry in entries))
            files = {entry.filename.removesuffix(".npy"): _unpacked(archive, entry) for entry in entries}
    except TagserveError:
        raise
    except Exception as error:  # zipfile and its decompressors share no base class
        message = f"The .npz can't be read: {error}. Write it with numpy.savez."
        raise TagserveError("bad_tensor", message) from None
    tensors = {name: read_npy(contents) for name, contents in files.items()}
    for name in [name for name in tensors if name + _LENGTHS in tensors]:
        if name in tensors and (lengths := tensors.pop(name + _LENGTHS, None)) is not None:
            limits.check_tensors([(name, lengths.shape, np.dtype(object))])
            tensors[name] = _strings(name, tensors[name].tobytes(), lengths)
    return tensors


def _unpacked(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """Reads an entry up to its declared size. zipfile can bound only stored and deflated entries."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is compressed with something other than deflate")
    with archive.open(entry) as file:
        return file.read(entry.file_size)


def as_bytes(value: object) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return bytes(value)
    message = f"A string tensor holds bytes or text, not {type(value).__name__}."
    raise TagserveError("bad_tensor", message)


def _strings(name: str, joined: bytes, lengths: np.ndarray) -> np.ndarray:
    if lengths.dtype.kind != "i" or (lengths < 0).any() or lengths.sum() != len(joined):
        raise TagserveError("bad_tensor", f"{name}{_LENGTHS} must add up to the bytes in {name}.")
    ends = np.cumsum(lengths).tolist()
    values = [joined[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return np.array(values, dtype=object).reshape(lengths.shape)
