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
_NAME_TITLE = re.compile(
    r"(?i)((display|class|label|category|sign)[-_ ]?)?names?|labels?|class(es)?|category"
)
_DISPLAY_TITLE = re.compile(r"(?i)display[-_ ]?name")
_INDEX_TITLE = re.compile(r"(?i)[0-9]*|unnamed: 0")  # as pandas writes it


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
    if all(re.match(rf"{number} +[^\s{_DELIMITERS}]", line) for number, line in enumerate(lines)):
        # `0 Grade: 1` is no table, though a spreadsheet may have padded it with empty cells.
        return _from_lines([line.rstrip(",;") for line in lines], name, classes)
    tables = [table for each in _DELIMITERS if each in text and (table := _columns(text, each))]
    # Without their quotes, and without the empty cells that a spreadsheet pads its rows with.
    lines = next((table[0] for table in [*tables, _columns(text, _NO_DELIMITER)] if len(table) == 1), lines)
    for table in (table for table in tables if len(table) > 1):
        if len(table[0]) == 1 and len(table) == classes.count:  # all on one line
            return dict(enumerate(cell for (cell,) in table))
        if labels := _from_columns(_with_titles(table), name, classes):
            return labels
    return _from_lines(_without_title(lines, name, classes), name, classes)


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
        or (not numeric and any(_NAME_TITLE.fullmatch(each.title) for each in titled))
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
    names = _titled(names, _DISPLAY_TITLE) or _titled(names, _NAME_TITLE) or names
    numeric = [each for each in numeric if not any(each is other for other in names)]
    runs = [each for each in _titled(numeric, _INDEX_TITLE) if _is_a_run(each.numbers)]
    likely = _titled(numeric, _NUMBER_TITLE) or runs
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
            advice = f"Delete the others, or title the right one `{title}` and the others `other`."
            raise LoadError(f"{name}, line 1: several columns could hold the {what} ({shown}). {advice}")
    return _numbered(
        numeric[0].numbers if numeric else list(range(len(names[0].cells))), names[0].cells, name
    )


def _titled(columns: list[_Column], title: re.Pattern[str]) -> list[_Column]:
    return [each for each in columns if title.fullmatch(each.title)]


def _without_title(lines: list[str], name: str, classes: Classes) -> list[str]:
    """Drops a first line that may be a title, if the model's count of classes shows that it is one."""
    is_word = len(lines) > 1 and _NAME_TITLE.fullmatch(lines[0])
    if is_word and not classes.count:
        advice = "Remove it if it is a title. If not, list the names in the settings, under `output.labels`."
        raise LoadError(f"{name}, line 1: {lines[0]!r} may be a title, or a class. {advice}")
    is_of_pandas = lines[:1] == ["0"] and not all(map(_WHOLE.fullmatch, lines))
    return lines[1:] if (is_word or is_of_pandas) and len(lines) - 1 == classes.named else lines


def _from_lines(lines: list[str], name: str, classes: Classes) -> Labels:
    endings = [int(each[1]) for line in lines if (each := re.fullmatch(r"\D+ ([0-9]{1,9})", line))]
    positions = list(range(len(lines)))
    if sorted(endings) == positions and endings != positions:  # as class numbers, they would reorder it
        raise _unclear_number(name, lines[0], ",".join(lines[0].rsplit(" ", 1)))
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
        raise _unclear_number(name, lines[0], f"{numbers[0]},{names[0]}")
    return _numbered(numbers, names, name)


def _unclear_number(name: str, line: str, clearer: str) -> LoadError:
    return LoadError(
        f"{name}: the number in {line!r} may be a class number, or part of the name. For a class number, "
        f"write each line as `{clearer}`. Otherwise, list the names in the settings, under `output.labels`."
    )


def _belong_to_names(numbers: list[int], names: list[str], classes: Classes) -> bool:
    """Whether numbers are not class numbers: all names are one word without them, or they fit no classes."""
    if len(names) > 1 and len({each.removesuffix("s") for each in names}) == 1:
        return True
    return not {0, 1} <= set(numbers) and (
        _are_too_high(numbers, classes) or len(set(numbers)) < len(numbers)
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
