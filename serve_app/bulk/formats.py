"""Answers as CSV and JSON Lines. A later release must be able to resume what this one wrote."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from deployments.contract.cells import csv_line, unmarked
from deployments.contract.errors import TagserveError
from serve_app.bulk.names import Place
from serve_app.client.results import Prediction


@dataclass(frozen=True)
class Row:
    """What resuming needs of a written answer."""

    place: Place
    model: str
    failed: bool
    first_cell: str = ""
    """The answer's first cell, in CSV only."""
    version: str = ""


PredictionOrError = Prediction | TagserveError


class RowWriter(Protocol):
    header: str
    opening: str
    """How every file of this format starts."""

    @property
    def takes_frames(self) -> bool: ...

    def write(self, place: Place, answer: PredictionOrError) -> str: ...

    def read(self, lines: Iterable[str]) -> Iterator[Row | None]:
        """Yields each row, or None for a line with no answer. Raises `ValueError` for one not ours."""


def place_of(record: Mapping[str, Any]) -> Place:
    """Reads the place of a row, whose cells may be text."""
    frame, time = (None if record.get(key) in (None, "") else float(record[key]) for key in ("frame", "time"))
    return Place(str(record["file"]), None if frame is None else int(frame), time)


class JsonLines:
    header, opening, takes_frames = "", '{"file": ', True

    def __init__(self, tag: str) -> None:
        self._tag = tag

    def write(self, place: Place, answer: PredictionOrError) -> str:
        rest: dict[str, Any]
        if isinstance(answer, TagserveError):
            rest = answer.to_dict()
        else:
            rest = {"version": answer.version, "prediction": answer.data}
        where = {"file": place.file} if place.frame is None else place._asdict()
        return json.dumps({**where, "model": self._tag, **rest}, ensure_ascii=False) + "\n"

    def read(self, lines: Iterable[str]) -> Iterator[Row | None]:
        for line in lines:
            if not (line := line.strip()):
                yield None
                continue
            try:
                record = json.loads(line)
                yield Row(place_of(record), record["model"], "error" in record)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ValueError("it is not a JSON object with `file` and `model`") from None


class Columns:
    """An answer as the cells of a table."""

    def __init__(self, kind: str, top_k: int, has_frames: bool = False) -> None:
        """Names the columns. `kind` is the model's, or `row` or `picture` for a list of where answers are."""
        ranks = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
        self._kind = kind if kind in ("classes", "text", "row", "picture") else "prediction"
        by_rank = [name + rank for rank in ranks for name in ("label", "score")]
        self.own = by_rank if kind == "classes" else [self._kind]
        self.has_frames = has_frames

    @property
    def names(self) -> list[str]:
        return [*self.leading(Place._fields), "model", "version", *self.own, "error"]

    def leading(self, place: Sequence[Any]) -> Sequence[Any]:
        return place if self.has_frames else place[:1]

    def cells(self, place: Place, tag: str, answer: PredictionOrError) -> list[object]:
        cells = [*self.leading(place), tag]
        if isinstance(answer, TagserveError):
            return [*cells, *[None] * (len(self.own) + 1), f"{answer.code}: {answer.message}"]
        cells += [answer.version, *self._own_cells(answer)]
        return cells + [None] * (len(self.names) - len(cells))

    def check(self, answer: PredictionOrError) -> None:
        """Raises for an answer of another kind, as a canary may give. A pipeline may skip its last step."""
        # Only a pipeline has no digest.
        if (
            isinstance(answer, Prediction)
            and answer.digest
            and self._kind not in (*answer.data, "prediction")
        ):
            message = f"Version {answer.version} gives no `{self._kind}` for these columns."
            raise TagserveError("model_error", f"{message} Pass --version, or use --format jsonl.")

    def _own_cells(self, answer: Prediction) -> Sequence[object]:
        if self._kind == "classes":  # a pipeline's step may give more than --top-k
            return [cell for each in answer.classes for cell in (each.label, each.score)][: len(self.own)]
        return [json.dumps(answer.data) if self._kind == "prediction" else answer.data.get(self._kind)]


class Csv:
    def __init__(self, tag: str, kind: str, top_k: int = 1, has_frames: bool = False) -> None:
        self._tag = tag
        self._columns = Columns(kind, top_k, has_frames)
        self.header = self.opening = csv_line(self._columns.names)

    @property
    def takes_frames(self) -> bool:
        return self._columns.has_frames

    def write(self, place: Place, answer: PredictionOrError) -> str:
        self._columns.check(answer)
        return csv_line(self._columns.cells(place, self._tag, answer))

    def read(self, lines: Iterable[str]) -> Iterator[Row | None]:
        csv.field_size_limit(2**31 - 1)  # a cell may hold a mask
        lines, unread = iter(lines), list[str]()

        def noted() -> Iterator[str]:
            for line in lines:
                unread.append(line)
                yield line

        try:
            names = next(csv.reader([next(lines, self.header)]))
            self._columns.has_frames = "frame" in names  # whatever files have come or gone since
            # The general columns fit any answer. An older release wrote them for kinds that it did not know.
            if names == (general := Columns("raw", 1, self.takes_frames)).names:
                self._columns = general
            if names != self._columns.names:
                raise ValueError(f"its columns are not this run's, which are {self.header.strip()}")
            yield None
            for cells in csv.reader(noted(), strict=True):
                unread.clear()
                # Release 0.1.0 wrote all classes of a step's `top_k`, and then no cell for an error.
                if "label" in names and len(cells) > len(names) and len(cells) % 2:
                    cells = [*cells[: len(names) - 1], ""]
                if any(cells) and len(cells) != len(self._columns.names):
                    raise ValueError(f"it has {len(cells)} cells instead of {len(self._columns.names)}")
                yield self._row(dict(zip(names, map(unmarked, cells), strict=True))) if any(cells) else None
        except csv.Error as error:
            # A last row may be cut short inside its quotes, but a stray quote must not cost later rows.
            has_rows = any(line.count(",") >= len(self._columns.names) - 1 for line in unread[1:])
            if has_rows or "unexpected end of data" not in str(error):
                raise ValueError(f"its quotes are wrong ({error})") from None

    def _row(self, cells: dict[str, str]) -> Row:
        first = cells[self._columns.own[0]]
        return Row(place_of(cells), cells["model"], bool(cells["error"]), first, cells["version"])
