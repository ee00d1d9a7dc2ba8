"""CSV cells that a spreadsheet shows as text, and never runs."""

import csv
import io
from collections.abc import Iterable

# A spreadsheet runs a cell that starts with one of these. The mark is marked too, so reading can strip it.
_MARK = "'"
_NEEDS_MARK = (*"=+-@\t\r\n\uff1d\uff0b\uff0d\uff20", _MARK)


def csv_line(cells: Iterable[object]) -> str:
    marked = (_MARK + cell if isinstance(cell, str) and _needs_mark(cell) else cell for cell in cells)
    csv.writer(buffer := io.StringIO()).writerow(marked)
    return buffer.getvalue()


def unmarked(cell: str) -> str:
    return cell[1:] if cell.startswith(_MARK) and _needs_mark(cell[1:]) else cell


def _needs_mark(cell: str) -> bool:
    return cell.lstrip(" ").startswith(_NEEDS_MARK)
