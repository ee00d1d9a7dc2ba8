"""Label files of lines: a column of names, with or without a column of class numbers."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import zip_longest

from deployments.contract.errors import LoadError, listing
from deployments.prepare.labels.classes import Classes, Labels

_DELIMITERS = "\t;,:="
_NO_DELIMITER = "\x1f"
_WHOLE = re.compile(r"([0-9]{1,9})(?:\.0+)?")
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\.0+)?(?:\s*([:,;=\t])\s*|\s+)(\S.*)")
_NUMBER_TITLE = re.compile(r"(?i)((class|label|category)[-_ ]?)?(index|id|idx|number|no)|class|label|target")
# The earlier pattern wins, as `display_name` does over `name`, and that over `label`.
_NAME_TITLES = [
    re.compile(each, re.IGNORECASE)
    for each in (
        "display[-_ ]?name",
        "((class|label|category|sign)[-_ ]?)?names?",
        "labels?|class(es)?|category",
    )
]


@dataclass(frozen=True)
class _Column:
    title: str
    cells: list[str]

    @property
    def numbers(self) -> list[int]:
        """Its cells as whole numbers, or nothing unless all are."""
        found = [_WHOLE.fullmatch(cell) for cell in self.cells]
        return [int(each[1]) for each in found if each] if all(found) else []


def read_table(text: str, name: str, classes: Classes) -> Labels:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if all(len(line) == 1 for line in lines):  # an alphabet, in which a comma is a name
        return dict(enumerate(lines))
    text = re.sub(r"\Asep=.\n", "", text)  # Excel's own line
    tables = [table for each in _DELIMITERS if each in text and (table := _columns(text, each))]
    # Without their quotes, and without the empty cells that a spreadsheet pads its rows with.
    lines = next((table[0] for table in [*tables, _columns(text, _NO_DELIMITER)] if len(table) == 1), lines)
    for table in (table for table in tables if len(table) > 1):
        if len(table[0]) == 1 and len(table) == classes.count:  # all on one line
            return dict(enumerate(cell for (cell,) in table))
        if labels := _from_columns(_with_titles(table), name, classes):
            return labels
    return _from_lines(lines, name, classes)


def _columns(text: str, delimiter: str) -> list[list[str]]:
    """Returns the columns that are not empty, or nothing if this delimiter makes no table of the text."""
    try:
        parsed = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return []
    rows = [
        [re.sub(r"\s*\n\s*", " ", cell.strip()) for cell in row] for row in parsed if "".join(row).strip()
    ]
    columns = [list(each) for each in zip_longest(*rows) if any(each)]
    return [] if any(None in each for each in columns) else columns


def _with_titles(table: list[list[str]]) -> list[_Column]:
    """Takes the first row for titles if it has no number above a column of numbers, or is pandas' 0, 1, 2."""
    titled = [_Column(cells[0], cells[1:]) for cells in table]
    numeric = [each for each in titled if each.numbers]
    has_titles = (
        any(not _WHOLE.fullmatch(each.title) for each in numeric)
        or (len(numeric) < len(titled) and all(each.title == str(at) for at, each in enumerate(titled)))
        or (not numeric and any(pattern.fullmatch(each.title) for pattern in _NAME_TITLES for each in titled))
    )
    return titled if has_titles and len(table[0]) > 1 else [_Column("", cells) for cells in table]


def _from_columns(columns: list[_Column], name: str, classes: Classes) -> Labels:
    """Reads a table. Returns nothing if its delimiter is only a part of each name."""
    has_titles = any(each.title for each in columns)
    numeric = [each for each in columns if each.numbers]
    if not (has_titles or numeric):
        return {}
    # Names may be numbers too, and then the first column has the class numbers.
    names = [each for each in columns if not each.numbers] or columns[1:]
    names = next(
        filter(None, ([each for each in names if title.fullmatch(each.title)] for title in _NAME_TITLES)),
        names,
    )
    numeric = [each for each in numeric if not any(each is other for other in names)]
    titled = [each for each in numeric if _NUMBER_TITLE.fullmatch(each.title)]
    likely = titled or [each for each in numeric if _is_a_run(each.numbers)]
    if not has_titles and _belong_to_names((likely or numeric)[0].numbers, names[0].cells, classes):
        return {}
    numeric = likely or [
        each for each in numeric if not (has_titles and _are_too_high(each.numbers, classes))
    ]
    if has_titles and numeric and not likely:
        advice = "Title it `id` if it does, or else delete it."
        raise LoadError(f"{name}, line 1: the column {numeric[0].title!r} may hold class numbers. {advice}")
    for found, what, title in ((names, "names", "name"), (numeric, "class numbers", "id")):
        if len({tuple(each.cells) for each in found}) > 1:
            shown = listing(repr(each.title or each.cells[0]) for each in found)
            advice = f"Title the right one `{title}`, or delete the others."
            raise LoadError(f"{name}, line 1: several columns could hold the {what} ({shown}). {advice}")
    return _numbered(
        numeric[0].numbers if numeric else list(range(len(names[0].cells))), names[0].cells, name
    )


def _from_lines(lines: list[str], name: str, classes: Classes) -> Labels:
    has_title = lines and (lines[0] == "0" or any(each.fullmatch(lines[0]) for each in _NAME_TITLES))
    if has_title and (len(lines) - 1 == classes.count or (lines[0] != "0" and classes.zero != "class")):
        lines = lines[1:]
    found = [_NUMBERED.fullmatch(line) for line in lines]
    numbers, names = [int(each[1]) for each in found if each], [each[3] for each in found if each]
    if len(lines) > 2 and len(numbers) == len(lines) - 1 and _is_a_run(numbers) and 0 in numbers:
        line = lines[found.index(None)]
        raise LoadError(
            f"{name}: {line!r} has no class number, but the other lines do. Number it or remove it."
        )
    if not lines or not all(found) or _belong_to_names(numbers, names, classes):
        return dict(enumerate(lines))
    is_usual = _is_a_run(numbers) and (min(numbers) == 0 or classes.zero != "class")
    could_be_names = len(lines) == classes.count if classes.count else len(lines) >= classes.highest
    if could_be_names and not is_usual and not any(each and each[2] for each in found):
        raise LoadError(
            f"{name}: the number in {lines[0]!r} may be a class number, or part of the name. For a class "
            f"number, write each line as `{numbers[0]},{names[0]}`. Otherwise, list the names in the "
            "settings, under `output.labels`."
        )
    return _numbered(numbers, names, name)


def _belong_to_names(numbers: list[int], names: list[str], classes: Classes) -> bool:
    """Whether numbers are not class numbers: too high for the model, or needed to tell the names apart."""
    real = [each for each in names if each.lower() not in ("???", "n/a")]
    return (
        _are_too_high(numbers, classes)
        or len(set(real)) <= 0.75 * len(real)
        or (len(set(numbers)) < len(numbers) and 0 not in numbers)
    )


def _are_too_high(numbers: list[int], classes: Classes) -> bool:
    return classes.count is not None and max(numbers) > classes.count


def _is_a_run(numbers: list[int]) -> bool:
    return sorted(numbers) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _numbered(numbers: list[int], names: list[str], name: str) -> Labels:
    labels: Labels = {}
    for number, label in zip(numbers, names, strict=True):
        if number in labels or not label:
            problem = f"is both {labels[number]!r} and {label!r}" if label else "has no name"
            raise LoadError(f"{name}: class {number} {problem}. Correct its line.")
        labels[number] = label
    return labels
