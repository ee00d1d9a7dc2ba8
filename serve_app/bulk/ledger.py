"""The output file of a run, and which files it already answers."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from deployments.contract.errors import TagserveError
from serve_app.bulk.formats import Format


class Seen:
    """A set of files that lives on disk, so that a million take no more memory than ten."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("create table files (path text primary key) without rowid")

    def add(self, file: str) -> bool:
        """Whether it is new."""
        path = os.path.abspath(file).encode(errors="backslashreplace")
        return bool(self._database.execute("insert or ignore into files values (?)", (path,)).rowcount)


def refuse_existing(path: Path) -> None:
    """What `open_output` would say, for before the wait for a model."""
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


def recover(output: BinaryIO, form: Format, tag: str, seen: Seen) -> int:
    """Notes the files that have a row, drops a last row that was cut short, and counts the failed ones."""
    offset = whole = number = whole_lines = failed = 0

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
            if row and row.model != tag:
                raise ValueError(f"it holds answers of {row.model!r}, not of {tag!r}")
            whole, whole_lines = offset, number
            if row and seen.add(row.file):
                failed += row.failed
    except ValueError as error:
        message = f"{output.name} can't be resumed at line {whole_lines + 1}: {error}."
        raise TagserveError(
            "bad_request", f"{message} Repeat the first command, or name a new file."
        ) from None
    output.truncate(whole)
    output.seek(whole)
    return failed
