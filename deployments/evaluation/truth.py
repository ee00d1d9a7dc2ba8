"""The right answer for each photo, from a folder per class or from a CSV file."""

import csv
import io
import posixpath
import re
import unicodedata
from collections.abc import Callable

from deployments.contract.cells import unmarked
from deployments.contract.errors import LoadError, listing, suggestion
from deployments.contract.text_file import decode_text
from deployments.evaluation.photos import Photos, is_photo

Truth = Callable[[str], str | None]
"""Maps a photo's name to its class's label or its text, or to None if it is not labelled."""

_LABEL_TITLES = (
    "label",
    "labels",
    "label name",
    "true label",
    "class",
    "class name",
    "category",
    "target",
    "text",
)
_SEVERAL = ""


class UnknownLabel(LoadError):
    """A photo has a label that is none of the model's classes."""


class UnknownFolders(UnknownLabel):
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
        """Returns the class that `text` names. A number is an index, unless the labels are other numbers."""
        if (index := self._named(text)) is not None:
            return index
        if not (number := re.fullmatch(r"0*(\d{1,9})(?:[.,]0+)?", text.strip())):  # spreadsheets add decimals
            return None
        if self._has_other_numbers:
            return self._named(number[1])
        return int(number[1]) if int(number[1]) < self.count else None

    def match_folders(self, folders: list[str]) -> dict[str, int | None]:
        """Returns each folder's class. A model with no labels is taken to number them as Keras does."""
        if not self.labels and len(folders) == self.count and None in map(self.find, folders):
            self._name(dict(enumerate(sorted(folders))))
        found = {name: self.find(name) for name in folders}
        width = max((len(name) for name in folders if name.isdecimal() and name[0] == "0"), default=1)
        as_text = sorted(range(self.count), key=lambda index: str(index).zfill(width))
        for name, index in found.items():
            if index is not None and self._named(name) is None and as_text[index] != index:
                raise LoadError(
                    f"The folders' names can be read in two ways. {name!r} may be class {index}, or class "
                    f"{as_text.index(index)} if training sorted the names as text, as Keras does. List the "
                    "names in the model's labels.txt in training's order, or name the folders by its labels."
                )
        return found

    def _named(self, text: str) -> int | None:
        return self._by_name.get(text, self._by_name.get(plain(text)))  # `A` and `a` may be two classes

    def _name(self, labels: dict[int, str]) -> None:
        self.labels = labels
        self._has_other_numbers = any(each.isdecimal() and int(each) != at for at, each in labels.items())
        self._by_name: dict[str, int | None] = {}
        for spelling in (lambda label: plain(label.split(",")[0]), plain, str):  # the stricter wins
            spelt: dict[str, int | None] = {}
            for index, label in labels.items():
                earlier = spelt.get(key := spelling(label), index)
                spelt[key] = earlier if earlier is not None and labels[earlier] == label else None
            self._by_name |= spelt


def read_truth(photos: Photos, classes: Classes | None, strict: bool = True) -> Truth:
    """Reads the photos' labels, or texts if `classes` is None. Unless `strict`, unknown labels are kept."""
    if table := photos.table():
        return _from_csv(*table, photos, classes, strict).get
    if classes is None:
        return lambda photo: None
    folders = sorted({photo.partition("/")[0] for photo in photos if "/" in photo})
    found = classes.match_folders(folders)
    if strict and (unknown := [name for name in folders if found[name] is None]):
        raise UnknownFolders(unknown, classes, every_one=unknown == folders)
    labels = {name: name if index is None else classes.label(index) for name, index in found.items()}
    return lambda photo: labels.get(photo.partition("/")[0])


def _from_csv(
    file: str, data: bytes, photos: Photos, classes: Classes | None, strict: bool
) -> dict[str, str]:
    """Reads each photo's label. The delimiter and the column of files are those that name most photos."""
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
    first_row = f"{file}, line {rows[first - bool(titles)][0]}"
    label_column = _label_column(titles, entries[0][1], file_column, first_row)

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
            raise UnknownLabel(f"{where}: {label!r} is not one of the model's classes.{advice}")
        if truth.setdefault(match, label) != label:
            raise LoadError(f"{where}: {name!r} already has another label. Keep one.")
    return truth


def _label_column(titles: list[str], row: list[str], file_column: int, where: str) -> int:
    """Finds the column with a known title, or the only one beside the files. `row` is the first entry."""
    names = titles if len(titles) > 1 else row  # a lone cell above the table is a heading
    # Leaves out pandas's index, which comes first and has no title, and a spreadsheet's empty columns.
    others = [
        at for at, name in enumerate(names) if at != file_column and (name or (at and any(row[at : at + 1])))
    ]
    titled = [at for at in others if names is titles and plain(names[at]) in map(plain, _LABEL_TITLES)]
    columns = titled or others or [at for at in range(len(row)) if at != file_column]
    if len(columns) != 1:
        raise LoadError(
            f"{where}: the labels could be in any of {listing(repr(names[at]) for at in others)}. Title the "
            f"right column `label`, and give no other column one of the titles {listing(_LABEL_TITLES)}."
        )
    return columns[0]


def _rows(text: str, delimiter: str, name: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [unmarked(cell.strip()) for cell in row]) for row in reader]
    except csv.Error as error:
        raise LoadError(f"{name}, line {reader.line_num}: {error}. Check its quotes.") from None
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _file_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def plain(label: str) -> str:
    return "".join(unicodedata.normalize("NFKC", label).replace("_", " ").casefold().split())
