"""Answers as one `.npy` array, which grows by a row for each image."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from deployments.contract.errors import TagserveError, listing
from deployments.contract.signature import TensorSpec
from serve_app.bulk.formats import Csv, PredictionOrError, Row
from serve_app.bulk.ledger import Ledger, OutputFile, Run
from serve_app.bulk.photos import Photo


class ArrayOutput(OutputFile):
    """An `.npy` file and its list of files. Bad files are listed apart, so that list and rows line up."""

    def __init__(self, path: Path, outputs: dict[str, TensorSpec], run: Run) -> None:
        if len(outputs) != 1 or any(each.dtype == "string" for each in outputs.values()):
            found = listing(f"{name!r} ({spec})" for name, spec in outputs.items())
            message = f"An .npy holds one array of numbers, but {run.tag} gives {found}."
            raise TagserveError("bad_request", f"{message} Name a .parquet file.")
        (spec,) = outputs.values()
        self._path, self._dtype, self._rows = path, spec.numpy_dtype, 0
        self._shape: tuple[int, ...] = ()
        self._version = ""
        listed = path.with_suffix(".files.csv")
        if run.resume and not listed.exists() and path.exists() and path.stat().st_size:
            raise self._not_resumable(f"its list, {listed}, is not there")
        self._files = Ledger(listed, Csv(run.tag, "row", 1, run.has_frames), run, self._count)
        form = Csv(run.tag, "row", 1, self._files.takes_frames)
        self._bad = Ledger(path.with_suffix(".bad.csv"), form, run, self._note_bad)
        self.seen, self.takes_frames = self._files.seen, self._files.takes_frames and form.takes_frames
        self._array = run.stack.enter_context(os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b"))
        if self._rows:
            self._read_header()
        self._array.truncate(self._write_header())

    def add(self, photo: Photo, answer: PredictionOrError) -> None:
        if isinstance(answer, TagserveError):
            self._bad.add(photo, answer)
            return
        row = np.asarray(next(iter(answer.outputs.values())), self._dtype)
        if not self._rows:
            self._shape, self._version = row.shape, str(answer.version)
        elif str(answer.version) != self._version:
            message = (
                f"Version {answer.version} has answered, but the rows so far are version {self._version}'s."
            )
            raise TagserveError("bad_request", f"{message} Pass --version {self._version} with --resume.")
        elif row.shape != self._shape:
            message = (
                f"The answer for {photo.place} has the shape {row.shape}, unlike earlier ones, {self._shape}."
            )
            raise TagserveError("bad_request", f"{message} They fit no one array. Name a .parquet file.")
        self._array.seek(self._write_header())
        self._array.write(row.tobytes())
        self._rows += 1
        self._write_header()
        self._files.add(photo, replace(answer, data={"row": self._rows - 1}))

    def _count(self, row: Row) -> None:
        if row.first_cell != str(self._rows):
            raise ValueError(f"row {self._rows} of the array should be listed there")
        self._rows, self._version = self._rows + 1, row.version

    def _note_bad(self, row: Row) -> None:
        self._files.seen.add(row.place)

    def _read_header(self) -> None:
        try:
            npy.read_magic(self._array)
            shape, _, dtype = npy.read_array_header_1_0(self._array)
        except ValueError:
            raise self._not_resumable("it is not the array that its list describes") from None
        self._shape = shape[1:]
        if dtype != self._dtype or self._path.stat().st_size < self._end():
            raise self._not_resumable(
                f"it does not have the {self._rows} rows of {self._dtype} that are listed"
            )

    def _write_header(self) -> int:
        """Writes the header, which has room for any number of rows. Returns the offset where the rows end."""
        self._array.seek(0)
        about = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._rows, *self._shape)}
        npy.write_array_header_1_0(self._array, about)
        self._array.flush()
        return self._end()

    def _end(self) -> int:
        """Returns the offset where the rows end. The file must stand at the end of the header."""
        return self._array.tell() + self._rows * math.prod(self._shape) * self._dtype.itemsize

    def _not_resumable(self, why: str) -> TagserveError:
        return TagserveError(
            "bad_request", f"{self._path} can't be resumed: {why}. Pass --overwrite, or name a new file."
        )
