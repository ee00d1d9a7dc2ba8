"""Answers as a Parquet file. That can't grow by rows, so they gather in a ledger and join it at the end."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from deployments.contract.errors import TagserveError, listing
from deployments.contract.signature import TensorSpec
from deployments.machine.libraries import first_line
from serve_app.bulk.formats import Columns, JsonLines, PredictionOrError, place_of
from serve_app.bulk.ledger import Ledger, OutputFile, Run, Seen
from serve_app.bulk.names import Place
from serve_app.bulk.photos import Photo
from serve_app.client.results import Prediction

_GROUP_BYTES = 8 * 2**20
_READ_ROWS = 4096


class ParquetOutput(OutputFile):
    def __init__(self, path: Path, columns: Columns, tensors: dict[str, TensorSpec], run: Run) -> None:
        """Opens the output. With `tensors`, each of them gets a column, in place of the answer's columns."""
        self._path, self._columns, self._tensors, self._tag = path, columns, tensors, run.tag
        if run.resume and (begun := _schema_of(path)):
            columns.has_frames = begun.names[1:2] == ["frame"]
        self._schema, self.takes_frames = pa.schema(self._fields()), columns.has_frames
        self._partial = path.with_name(f"{path.name}.partial")
        self._ledger = Ledger(self._partial, JsonLines(run.tag), run)
        self.seen, self._joined = self._ledger.seen, Seen()
        # An empty table tells a resumed run its columns. Under the real name, it would pass for a result.
        self._empty = _columns_file(path)
        if not (run.resume and (path.exists() or self._empty.exists())):
            parquet.write_table(self._schema.empty_table(), self._empty)
        self._earlier = self._empty if self._empty.exists() else path
        try:
            self._read_earlier(run.failed)
        except (pa.ArrowException, OSError, ValueError) as error:
            if not self._partial.stat().st_size:
                self._partial.unlink()
            message = f"{path} can't be resumed: {first_line(error, 500).rstrip('.')}."
            raise TagserveError(
                "bad_request", f"{message} Repeat the first command, or name a new file."
            ) from None

    def add(self, photo: Photo, answer: PredictionOrError) -> None:
        if not self._tensors:
            self._columns.check(answer)
        elif (
            isinstance(answer, Prediction)
            and not self._tensors.keys() <= answer.data.get("outputs", {}).keys()
        ):
            message = f"Version {answer.version} does not give {listing(self._tensors)}. Pass --version."
            raise TagserveError("bad_request", message)
        self._ledger.add(photo, answer)

    def finish(self) -> None:
        draft = self._path.with_name(f"{self._path.name}.new")
        with (
            parquet.ParquetWriter(draft, self._schema) as writer,
            parquet.ParquetFile(self._earlier) as earlier,
        ):
            for group in range(earlier.num_row_groups):
                writer.write_table(earlier.read_row_group(group))
            for rows in self._new_rows():
                cells = zip(self._schema.names, zip(*rows, strict=True), strict=True)
                writer.write_table(pa.table(dict(cells), self._schema))
        draft.replace(self._path)
        self._empty.unlink(missing_ok=True)
        self._partial.unlink()

    def _read_earlier(self, failed: Seen) -> None:
        with parquet.ParquetFile(self._earlier) as earlier:
            if not earlier.schema_arrow.equals(self._schema):
                raise ValueError(f"its columns are not this run's, which are {listing(self._schema.names)}")
            names = [*self._columns.leading(Place._fields), "model", "error"]
            for batch in earlier.iter_batches(_READ_ROWS, columns=names):
                for row in batch.to_pylist():
                    if row["model"] != self._tag:
                        raise ValueError(f"it holds answers of {row['model']!r}, not of {self._tag!r}")
                    self._joined.add(place := place_of(row))
                    if self.seen.add(place) and row["error"]:
                        failed.add(place)

    def _new_rows(self) -> Iterator[list[list[Any]]]:
        with self._partial.open("rb") as ledger:
            while lines := ledger.readlines(_GROUP_BYTES):
                # A run that was killed in `finish` has left rows in both.
                records = (json.loads(line) for line in lines if line.strip())
                if rows := [self._cells(each) for each in records if place_of(each) not in self._joined]:
                    yield rows

    def _fields(self) -> Iterator[tuple[str, Any]]:
        yield from self._columns.leading(
            [("file", pa.string()), ("frame", pa.int64()), ("time", pa.float64())]
        )
        yield from (("model", pa.string()), ("version", pa.int64()))
        for name in () if self._tensors else self._columns.own:
            yield name, pa.float64() if name.startswith("score") else pa.string()
        for name, spec in self._tensors.items():
            title = f"{name}_output" if name in self._columns.names and name != "prediction" else name
            yield (
                title,
                pa.string() if spec.dtype == "string" else pa.list_(pa.from_numpy_dtype(spec.numpy_dtype)),
            )
            if _needs_shape(spec):
                yield f"{title}_shape", pa.list_(pa.int64())
        yield "error", pa.string()

    def _cells(self, record: dict[str, Any]) -> list[Any]:
        cells = [*self._columns.leading(place := place_of(record)), self._tag]
        if error := record.get("error"):
            *_, said = self._columns.cells(place, "", TagserveError(**error))
            return [*cells, *[None] * (len(self._schema) - len(cells) - 1), said]
        answer = Prediction(self._tag, record["version"], record["prediction"])
        if not self._tensors:
            return self._columns.cells(place, self._tag, answer)
        cells, arrays = [*cells, answer.version], answer.outputs
        for name, spec in self._tensors.items():
            if spec.dtype == "string":
                text = answer.data["outputs"][name]
                cells.append(text if isinstance(text, str) else json.dumps(text))
            else:
                cells.append(np.asarray(arrays[name], spec.numpy_dtype).reshape(-1))
            cells += [arrays[name].shape] * _needs_shape(spec)
        return [*cells, None]


def holds_tensors(path: Path) -> bool:
    """Whether a run, finished or not, gave this Parquet file columns of tensors."""
    return bool(schema := _schema_of(path)) and any(map(pa.types.is_list, schema.types))


def _schema_of(path: Path) -> Any:
    for file in (_columns_file(path), path):
        with suppress(pa.ArrowException, OSError):
            return parquet.read_schema(file)
    return None


def _columns_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.columns")


def _needs_shape(spec: TensorSpec) -> bool:
    """Whether a tensor needs a column for its shape, since its values are stored flat."""
    return spec.dtype != "string" and (spec.shape is None or len(spec.shape) > 2)
