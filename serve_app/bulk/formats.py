"""Answers as CSV and JSON Lines. A later release must be able to resume what this one wrote."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from deployments.contract.errors import TagserveError
from serve_app.client.results import Prediction

# What makes a spreadsheet run a cell. The mark itself is among them, so that it can be undone.
_MARK = "'"
_NEEDS_MARK = (*"=+-@\t\r\n\uff1d\uff0b\uff0d\uff20", _MARK)


@dataclass(frozen=True)
class Row:
    """What resuming needs of a written answer."""

    file: str
    model: str
    failed: bool


class Format(Protocol):
    header: str
    opening: str
    """How every file of this format starts."""

    def write(self, file: str, answer: Prediction | TagserveError) -> str: ...

    def read(self, lines: Iterable[str]) -> Iterator[Row | None]:
        """None for a line that holds no answer. Raises `ValueError` for one that is not ours."""


def name_of(file: Path) -> str:
    """As valid UTF-8, whatever bytes the name has."""
    return os.fsencode(file).decode(errors="backslashreplace")


class JsonLines:
    header, opening = "", '{"file": '

    def __init__(self, tag: str) -> None:
        self._tag = tag

    def write(self, file: str, answer: Prediction | TagserveError) -> str:
        rest: dict[str, Any]
        if isinstance(answer, TagserveError):
            rest = answer.to_dict()
        else:
            rest = {"version": answer.version, "prediction": answer.data}
        return json.dumps({"file": file, "model": self._tag, **rest}, ensure_ascii=False) + "\n"

    def read(self, lines: Iterable[str]) -> Iterator[Row | None]:
        for line in lines:
            if not (line := line.strip()):
                yield None
                continue
            try:
                record = json.loads(line)
                yield Row(str(record["file"]), record["model"], "error" in record)
            except (ValueError, KeyError, TypeError):
                raise ValueError("it is not a JSON object with `file` and `model`") from None


class Csv:
    def __init__(self, tag: str, kind: str, top_k: int) -> None:
        self._tag = tag
        self._kind = kind
        ranks = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
        columns = {
            "classes": [name + rank for rank in ranks for name in ("label", "score")],
            "text": ["text"],
        }
        self._columns = ["file", "model", "version", *columns.get(kind, ["prediction"]), "error"]
        self.header = self.opening = _line(self._columns)

    def write(self, file: str, answer: Prediction | TagserveError) -> str:
        cells: list[object] = [file, self._tag]
        if isinstance(answer, Prediction):
            cells.append(answer.version)
            if self._kind == "classes":
                cells += [cell for each in answer.classes for cell in (each.label, each.score)]
            else:
                cells.append(answer.text if self._kind == "text" else json.dumps(answer.data))
        cells += [""] * (len(self._columns) - 1 - len(cells))
        return _line(
            [*cells, f"{answer.code}: {answer.message}" if isinstance(answer, TagserveError) else ""]
        )

    def read(self, lines: Iterable[str]) -> Iterator[Row | None]:
        csv.field_size_limit(2**31 - 1)  # a cell may hold a mask
        lines, unread = iter(lines), list[str]()

        def noted() -> Iterator[str]:
            for line in lines:
                unread.append(line)
                yield line

        try:
            if next(csv.reader([next(lines, self.header)])) != self._columns:
                raise ValueError(f"its columns are not this run's, which are {self.header.strip()}")
            yield None
            for cells in csv.reader(noted(), strict=True):
                unread.clear()
                if any(cells) and len(cells) != len(self._columns):
                    raise ValueError(f"it has {len(cells)} cells instead of {len(self._columns)}")
                plain = [cell.removeprefix(_MARK) for cell in cells]
                yield Row(plain[0], plain[1], bool(plain[-1])) if any(cells) else None
        except csv.Error as error:
            # A last row may be cut short inside its quotes, but a stray quote must not cost later rows.
            has_rows = any(line.count(",") >= len(self._columns) - 1 for line in unread[1:])
            if has_rows or "unexpected end of data" not in str(error):
                raise ValueError(f"its quotes are wrong ({error})") from None


def _line(cells: Iterable[object]) -> str:
    def safe(cell: object) -> object:
        return _MARK + cell if isinstance(cell, str) and cell.lstrip(" ").startswith(_NEEDS_MARK) else cell

    csv.writer(buffer := io.StringIO()).writerow(map(safe, cells))
    return buffer.getvalue()
