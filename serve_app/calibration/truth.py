"""The right class of each photo, from a folder per class or from a CSV file."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from deployments.contract.errors import LoadError, suggestion
from deployments.contract.text_file import decode_text
from serve_app.bulk.photos import SUFFIXES

_LABEL_TITLE = re.compile(r"label|class|category|target|answer", re.IGNORECASE)


class Classes:
    """Looks up a class by its label, however it is capitalised and spaced, or by its number."""

    def __init__(self, labels: dict[int, str], count: int) -> None:
        self.count = count
        self.labels = labels
        self._by_name = {_plain(label.split(",")[0]): index for index, label in labels.items()}
        self._by_name |= {_plain(label): index for index, label in labels.items()}

    def find(self, text: str) -> int | None:
        if _plain(text) in self._by_name:
            return self._by_name[_plain(text)]
        number = re.fullmatch(r"(\d+)(?:[.,]0+)?", text.strip())  # spreadsheets add the decimals
        return int(number[1]) if number and int(number[1]) < self.count else None


def from_folders(photos: list[Path], root: Path, classes: Classes) -> dict[Path, int]:
    folders = {photo: photo.relative_to(root).parts[0] for photo in photos if photo.parent != root}
    names = sorted(set(folders.values()))
    found = {name: classes.find(name) for name in names}
    if not classes.labels and len(names) == classes.count and None in found.values():
        found = {name: index for index, name in enumerate(names)}  # as Keras numbers them
    return {photo: index for photo, name in folders.items() if (index := found[name]) is not None}


def from_csv(path: Path, photos: list[Path], root: Path, classes: Classes) -> dict[Path, int]:
    """The columns are told by what they hold, so titles, their order and extra ones don't matter."""
    text = decode_text(path.read_bytes(), path.name)
    by_name: dict[str, set[Path]] = defaultdict(set)
    for photo in photos:
        for name in (photo.relative_to(root).as_posix(), photo.name, photo.stem):
            by_name[_file_key(name)].add(photo)

    def photos_named(cell: str) -> set[Path]:
        parts = _file_key(cell).split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((by_name[tail] for tail in tails if tail in by_name), set())

    def hits(rows: list[tuple[int, list[str]]], column: int) -> int:
        return sum(len(row) > max(1, column) and bool(photos_named(row[column])) for _, row in rows)

    tables = [_rows(text, delimiter, path.name) for delimiter in ",;\t| "]
    options = [(rows, at) for rows in tables for at in range(max((len(row) for _, row in rows), default=0))]
    rows, file_column = max(options, key=lambda option: hits(*option), default=([], 0))
    if not hits(rows, file_column):
        raise LoadError(
            f"{path.name}, line 1: no column names the photos in {root}. "
            "Write a photo's file name and its label on each line."
        )
    first = next(
        at
        for at, (_, row) in enumerate(rows)
        if len(row) > file_column and _is_entry(row[file_column], photos_named)
    )
    titles, entries = rows[first - 1][1] if first else [], rows[first:]
    label_column = _label_column(titles, [row for _, row in entries], file_column, classes)

    truth: dict[Path, int] = {}
    for line, row in entries:
        name, label = (row[at] if at < len(row) else "" for at in (file_column, label_column))
        where, matches = f"{path.name}, line {line}", photos_named(name)
        if row == titles or not (_is_entry(name, photos_named) or classes.find(label) is not None):
            continue  # repeated titles, or a footer
        if len(matches) != 1:
            cause = (
                "fits several photos. Add its folder"
                if matches
                else f"is not in {root}. Correct or remove it"
            )
            raise LoadError(f"{where}: {name!r} {cause}.")
        if (index := classes.find(label)) is None:
            advice = (
                suggestion(label, classes.labels.values())
                or f" Give a label, or a number below {classes.count}."
            )
            raise LoadError(f"{where}: {label!r} is not one of the model's classes.{advice}")
        if truth.setdefault(next(iter(matches)), index) != index:
            raise LoadError(f"{where}: {name!r} already has another label. Keep one.")
    return truth


def _is_entry(cell: str, photos_named: Callable[[str], set[Path]]) -> bool:
    return bool(photos_named(cell)) or (Path(cell).suffix.lower() in SUFFIXES and " " not in cell)


def _label_column(titles: list[str], rows: list[list[str]], file_column: int, classes: Classes) -> int:
    def fitness(column: int) -> tuple[bool, bool, int]:
        cells = [row[column] for row in rows if column < len(row)]
        known = [classes.find(cell) for cell in cells]
        counts_rows = len(known) > 2 and known in (list(range(len(known))), list(range(1, len(known) + 1)))
        titled = column < len(titles) and bool(_LABEL_TITLE.search(titles[column]))
        return (
            titled,
            any(each is not None for each in known) and not counts_rows,
            sum(each is not None for each in known),
        )

    return max((at for at in range(max(map(len, rows))) if at != file_column), key=fitness)


def _rows(text: str, delimiter: str, name: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise LoadError(f"{name}, line {reader.line_num}: {error}. Check its quotes.") from None
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _file_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def _plain(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).replace("_", " ").casefold().split())
