"""What a TFLite file's metadata states: how its image is normalised, and which packed file holds its labels.

The metadata is a flatbuffer of its own. No library that reads it installs beside TensorFlow, so the
fields are read by their numbers in `metadata_schema.fbs`.
"""

import io
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

from flatbuffers.number_types import Float32Flags, Uint8Flags
from flatbuffers.table import Table

from deployments.contract.errors import LoadError
from deployments.prepare.formats.archives import UNPACKING_ERRORS
from deployments.prepare.metadata import parse_metadata

_SUBGRAPHS = 3
_INPUTS, _OUTPUTS = 2, 3
_PROCESS_UNITS, _FILES = 4, 6
_UNIT_TYPE, _UNIT_OPTIONS, _NORMALIZATION = 0, 1, 1
_MEAN, _STD = 0, 1
_FILE_NAME, _FILE_TYPE, _LABEL_TYPES = 0, 2, (2, 3)
_MOST_ENTRIES = 64
_PACKED = re.compile(r"metadata\.(json|yaml)|(temp_)?meta\.txt")
_DAMAGED = "Its metadata is damaged, so its labels and normalisation are not read."
_MOST_LABEL_BYTES = 16 * 2**20


def read_metadata(metadata: bytes, model: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the `image` settings that the metadata states, and the model's labels by file name."""
    try:
        graph = next(_tables(Table(metadata, struct.unpack_from("<I", metadata)[0]), _SUBGRAPHS), None)
        return (_recipe(graph), _labels(graph, model)) if graph else ({}, {})
    except (struct.error, TypeError, IndexError, KeyError, *UNPACKING_ERRORS):
        raise LoadError(_DAMAGED) from None


def read_packed(model: bytes) -> dict[str, Any]:
    """Returns the metadata that YOLO's exporters zip at the model's end, if there is any."""
    if not zipfile.is_zipfile(io.BytesIO(model)):
        return {}
    try:
        with zipfile.ZipFile(io.BytesIO(model)) as packed:
            for name in (name for name in packed.namelist() if _PACKED.fullmatch(name)):
                with packed.open(name) as file:
                    return parse_metadata(file.read(_MOST_LABEL_BYTES), name)
    except UNPACKING_ERRORS:
        raise LoadError(_DAMAGED) from None
    return {}


def _recipe(graph: Any) -> dict[str, Any]:
    for unit in (unit for tensor in _tables(graph, _INPUTS) for unit in _tables(tensor, _PROCESS_UNITS)):
        if _byte(unit, _UNIT_TYPE) == _NORMALIZATION:
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _at(unit, _UNIT_OPTIONS)))
            mean, std = (options.GetVectorAsNumpy(Float32Flags, _at(options, each)) for each in (_MEAN, _STD))
            if not (len(mean) in (1, 3) and len(std) in (1, 3) and (std > 0).all()):
                raise ValueError
            return {"scale": "0..255", "mean": mean.tolist(), "std": std.tolist()}
    return {}


def _labels(graph: Any, model: bytes) -> dict[str, bytes]:
    """Reads the first label file from the zip at the model's end. The others are translations."""
    for file in (file for tensor in _tables(graph, _OUTPUTS) for file in _tables(tensor, _FILES)):
        if _byte(file, _FILE_TYPE) in _LABEL_TYPES:
            name = file.String(file.Pos + _at(file, _FILE_NAME)).decode()
            with zipfile.ZipFile(io.BytesIO(model)) as packed, packed.open(name) as labels:
                return {"labels.txt": labels.read(_MOST_LABEL_BYTES)}
    return {}


def _at(table: Any, field: int) -> int:
    """Returns a field's offset in its table, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * field))


def _byte(table: Any, field: int) -> int:
    return int(table.GetSlot(4 + 2 * field, 0, Uint8Flags))


def _tables(table: Any, field: int) -> Iterator[Any]:
    at = _at(table, field)
    for index in range(min(table.VectorLen(at), _MOST_ENTRIES) if at else 0):
        yield Table(table.Bytes, table.Indirect(table.Vector(at) + 4 * index))
