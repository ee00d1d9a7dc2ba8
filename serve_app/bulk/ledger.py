"""The output file of a run, and which files it already answers."""

import fcntl
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from deployments.contract.errors import TagserveError
from serve_app.bulk.formats import PredictionOrError, Row, RowWriter
from serve_app.bulk.names import Place
from serve_app.bulk.photos import Photo

Note = Callable[[Row], object]
"""A callback for each row that is resumed. It raises `ValueError` for one that is wrong."""


class Seen:
    """A set of files and frames that lives on disk, so that a million take no more memory than ten."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("create table files (path text primary key) without rowid")

    def add(self, file: str | Place) -> bool:
        """Adds a file, and returns whether it is new."""
        return bool(self._execute("insert or ignore into files values (?)", file).rowcount)

    def __contains__(self, file: str | Place) -> bool:
        return bool(self._execute("select 1 from files where path = ?", file).fetchone())

    def __len__(self) -> int:
        return int(self._database.execute("select count(*) from files").fetchone()[0])

    def _execute(self, statement: str, file: str | Place) -> sqlite3.Cursor:
        name, *rest = Place(file) if isinstance(file, str) else file
        key = f"{os.path.abspath(name)}\0{rest}"
        return self._database.execute(statement, (key.encode(errors="backslashreplace"),))


@dataclass(frozen=True)
class Run:
    """What all outputs of one command share."""

    tag: str
    resume: bool = False
    overwrite: bool = False
    has_frames: bool = False
    """Whether a new output needs columns for frames."""
    stack: ExitStack = field(default_factory=ExitStack)
    """Closes the outputs' files."""
    failed: Seen = field(default_factory=Seen)
    """The files that any output lists as bad, from this run or an earlier one."""


class OutputFile:
    """A place for answers, which a later run can go on with."""

    takes_frames: bool
    """False if it has no columns for frames."""

    def __init__(self) -> None:
        self.seen = Seen()
        """The files that the output already had when it was opened."""

    def has(self, photo: Photo) -> bool:
        return not photo.is_live and (photo.place in self.seen or photo.place.file in self.seen)

    def add(self, photo: Photo, answer: PredictionOrError) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Completes the output, after the last answer."""


class Ledger(OutputFile):
    """A text file, or standard output. Other outputs keep one too: an answer counts once it has its row."""

    def __init__(self, path: Path | None, form: RowWriter, run: Run, note: Note | None = None) -> None:
        super().__init__()
        self._form = form
        self._file = (
            run.stack.enter_context(open_output(path, run.resume, run.overwrite))
            if path
            else sys.stdout.buffer
        )
        is_file = bool(path) and self._file.seekable()
        if run.resume and is_file:
            recover(self._file, form, run, self.seen, note)
        if not (is_file and self._file.tell()):
            self._write(form.header)
        self.takes_frames = form.takes_frames

    def add(self, photo: Photo, answer: PredictionOrError) -> None:
        self._write(self._form.write(photo.place, answer))

    def _write(self, text: str) -> None:
        self._file.write(text.encode())
        self._file.flush()


def refuse_existing(path: Path) -> None:
    """Refuses a file that is in the way, as `open_output` would, but before the wait for a model."""
    if path.is_file() and path.stat().st_size:
        raise _in_the_way(path)


def open_output(path: Path, keep: bool, overwrite: bool) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            return path.open("wb")
        output = path.open("a+b")
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise TagserveError("bad_request", f"Another run is writing {path}. Wait for it to end.") from None
    except OSError as error:
        raise TagserveError("bad_request", f"{path} can't be written: {error.strerror}.") from None
    if overwrite:
        output.truncate(0)
        output.seek(0)
    elif output.tell() and not keep:
        output.close()
        raise _in_the_way(path)
    return output


def _in_the_way(path: Path) -> TagserveError:
    return TagserveError("bad_request", f"{path} exists. Pass --resume to go on with it, or --overwrite.")


def recover(output: BinaryIO, form: RowWriter, run: Run, seen: Seen, note: Note | None = None) -> None:
    """Notes the files that have a row and those that were bad, and drops a last row that was cut short."""
    offset = whole = number = whole_lines = 0

    def lines() -> Iterator[str]:
        nonlocal offset, number
        for line in output:
            number += 1
            if line.endswith(b"\n"):
                offset += len(line)
                yield line.decode("utf-8-sig")
            elif number == 1 and not form.opening.encode().startswith(line[: len(form.opening)]):
                raise ValueError("it is not this command's output")

    output.seek(0)
    try:
        for row in form.read(lines()):
            if row and row.model != run.tag:
                raise ValueError(f"it holds answers of {row.model!r}, not of {run.tag!r}")
            if row and note:
                note(row)
            whole, whole_lines = offset, number
            if row and seen.add(row.place) and row.failed:
                run.failed.add(row.place)
    except ValueError as error:
        message = f"{output.name} can't be resumed at line {whole_lines + 1}: {error}."
        raise TagserveError(
            "bad_request", f"{message} Repeat the first command, or name a new file."
        ) from None
    output.truncate(whole)
    output.seek(whole)
