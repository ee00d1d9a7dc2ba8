"""The right answer for each photo, from a folder per class or from a CSV file."""

import csv
import io
import posixpath
import re
import unicodedata
from collections.abc import Callable

from deployments.contract.errors import LoadError, listing, suggestion
from deployments.contract.text_file import decode_text
from deployments.evaluation.photos import Photos, is_photo

Truth = Callable[[str], str | None]
"""From a photo's name to its class's label or its text. None for one that is not labelled."""

_LABEL_TITLE = re.compile(r"(?i)label(?!l?er)|class|category|target|answer|truth|\btext|\bword|transcri")
_GUESS_TITLE = re.compile(r"(?i)pred|guess")
_SEVERAL = ""


class UnknownFolders(LoadError):
    def __init__(self, unknown: list[str], classes: "Classes", every_one: bool) -> None:
        super().__init__(
            f"These folders match no class: {listing(unknown)}. The model's classes are: "
            f"{listing(map(classes.label, range(classes.count)))}. Rename the folders, or give a CSV file."
        )
        self.every_one = every_one


class Classes:
    """Looks up a class by its label, however it is capitalised and spaced, or by its number."""

    def __init__(self, labels: dict[int, str], count: int) -> None:
        self.count = count
        self._name(labels)

    def label(self, index: int) -> str:
        return self.labels.get(index, str(index))

    def find(self, text: str) -> int | None:
        for key in (text, plain(text)):  # `A` and `a` may be two classes
            if key in self._by_name:
                return self._by_name[key]
        number = re.fullmatch(r"(\d+)(?:[.,]0+)?", text.strip())  # spreadsheets add the decimals
        return int(number[1]) if number and int(number[1]) < self.count else None

    def take_names(self, folders: list[str]) -> None:
        """A model with no labels is taken to number its classes as Keras numbers folders."""
        if not self.labels and len(folders) == self.count and None in map(self.find, folders):
            self._name(dict(enumerate(sorted(folders))))

    def _name(self, labels: dict[int, str]) -> None:
        self.labels = labels
        self._by_name = {plain(label.split(",")[0]): index for index, label in labels.items()}
        self._by_name |= {plain(label): index for index, label in labels.items()}
        self._by_name |= {label: index for index, label in labels.items()}


def read_truth(photos: Photos, classes: Classes | None, strict: bool = True) -> Truth:
    """`classes` is None for text. Unless `strict`, a label that the model lacks stays as it was written."""
    if table := photos.table():
        return _from_csv(*table, photos, classes, strict).get
    if classes is None:
        return lambda photo: None
    folders = sorted({photo.partition("/")[0] for photo in photos if "/" in photo})
    classes.take_names(folders)
    found = {name: classes.find(name) for name in folders}
    if strict and (unknown := [name for name in folders if found[name] is None]):
        raise UnknownFolders(unknown, classes, every_one=unknown == folders)
    labels = {name: name if index is None else classes.label(index) for name, index in found.items()}
    return lambda photo: labels.get(photo.partition("/")[0])


def _from_csv(
    file: str, data: bytes, photos: Photos, classes: Classes | None, strict: bool
) -> dict[str, str]:
    """The columns are told by what they hold, so titles, their order and extra ones don't matter."""
    text, by_name = decode_text(data, file), dict[str, str]()
    for photo in photos:
        name = posixpath.basename(photo)
        for key in {_file_key(name), _file_key(posixpath.splitext(name)[0])} - {_file_key(photo)}:
            by_name[key] = _SEVERAL if key in by_name else photo
    by_name |= {_file_key(photo): photo for photo in photos}

    def photo_named(cell: str) -> str | None:
        parts = _file_key(cell).split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((by_name[tail] for tail in tails if tail in by_name), None)

    def is_entry(cell: str) -> bool:
        return photo_named(cell) is not None or (is_photo(posixpath.basename(cell)) and " " not in cell)

    def hits(option: tuple[list[tuple[int, list[str]]], int]) -> int:
        rows, column = option
        return sum(len(row) > max(1, column) and photo_named(row[column]) is not None for _, row in rows)

    tables = (_rows(text, delimiter, file) for delimiter in ",;\t| ")
    options = ((rows, at) for rows in tables for at in range(max((len(row) for _, row in rows), default=0)))
    rows, file_column = max(options, key=hits, default=([], 0))
    if not hits((rows, file_column)):
        raise LoadError(
            f"{file}, line 1: no column names the photos in {photos.name}. "
            "Write a photo's file name and its label on each line."
        )
    first = next(
        at for at, (_, row) in enumerate(rows) if len(row) > file_column and is_entry(row[file_column])
    )
    titles, entries = rows[first - 1][1] if first else [], rows[first:]
    columns = _label_columns(titles, [row for _, row in entries], file_column, classes or Classes({}, 0))
    if len(columns) > 1 and titles:
        where, names = f"{file}, line {rows[first - 1][0]}", listing(titles[at] for at in columns)
        raise LoadError(f"{where}: the labels could be in any of {names}. Keep one column of labels.")
    label_column = columns[0]

    truth: dict[str, str] = {}
    for line, row in entries:
        name, label = (row[at] if at < len(row) else "" for at in (file_column, label_column))
        where, index = f"{file}, line {line}", classes.find(label) if classes else None
        if row == titles or not (is_entry(name) or index is not None):
            continue  # repeated titles, or a footer
        if (match := photo_named(name)) is None:
            raise LoadError(f"{where}: {name!r} is not in {photos.name}. Correct or remove it.")
        if match == _SEVERAL:
            raise LoadError(f"{where}: {name!r} fits several photos. Add its folder.")
        if classes is None and (any(row[max(2, len(titles)) :]) or "\n" in label):
            raise LoadError(
                f"{where}: its text is not one cell. Put it in quotes, and title its column `label`."
            )
        if classes and index is not None:
            label = classes.label(index)
        elif classes and strict:
            advice = (
                suggestion(label, classes.labels.values())
                or f" Give a label, or a number below {classes.count}."
            )
            raise LoadError(f"{where}: {label!r} is not one of the model's classes.{advice}")
        if truth.setdefault(match, label) != label:
            raise LoadError(f"{where}: {name!r} already has another label. Keep one.")
    return truth


def _label_columns(titles: list[str], rows: list[list[str]], file_column: int, classes: Classes) -> list[int]:
    """Several, if they fit equally well and say different things."""

    def cells(column: int) -> list[str]:
        return [row[column] for row in rows if column < len(row)]

    def fitness(column: int) -> tuple[bool, bool, bool, bool, int]:
        title, found = "".join(titles[column : column + 1]), list(map(classes.find, cells(column)))
        known = [cell for cell, index in zip(cells(column), found, strict=True) if index is not None]
        counts_rows = len(found) > 2 and found in (list(range(len(found))), list(range(1, len(found) + 1)))
        return (
            not _GUESS_TITLE.search(title),
            2 * sum(not cell[:1].isdecimal() for cell in known) > len(found),  # numbers may start at 1
            bool(_LABEL_TITLE.search(title)),
            bool(known) and not counts_rows,
            len(known),
        )

    fits = {at: fitness(at) for at in range(max(map(len, rows))) if at != file_column}
    best = [at for at in fits if fits[at] == max(fits.values())]
    return best[:1] + [at for at in best[1:] if at < len(titles) and cells(at) != cells(best[0])]


def _rows(text: str, delimiter: str, name: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise LoadError(f"{name}, line {reader.line_num}: {error}. Check its quotes.") from None
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _file_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def plain(label: str) -> str:
    return "".join(unicodedata.normalize("NFKC", label).replace("_", " ").casefold().split())
