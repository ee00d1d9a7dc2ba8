"""Parses Python files and notebooks into cells, and says where an expression stands. Nothing is run."""

import ast
import copy
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MOST_CODE_BYTES = 2**20
_MOST_PRINTED = 100_000
_LONGEST_EXPRESSION = 100

# IPython's magics and shell lines, and Python 2's print. None of them changes pixels.
_NOT_PYTHON_3 = re.compile(r"(?m)^([ \t]*)(?:(?:\w+ ?= ?)?[%!](?!=)|print[ \t]+[^(\s]|print$)(?:.*\\\n)*.*")
_TIMED = re.compile(r"(?m)^([ \t]*)%time[ \t]+")
_OLD_EXCEPT = re.compile(r"(?m)^([ \t]*except [\w.]+), ?(\w+:)")
_MAY_CHANGE_PIXELS = re.compile(r"(?i)\b(255|256|127|128)\b|scale|normal|preprocess|cvtColor|::-1")
_HARMLESS_TEXT = re.compile(r"(?i)float\d{0,2}|rgb|l|grayscale|nearest|bilinear|bicubic|area|lanczos\d?")


@dataclass(frozen=True, eq=False)
class Cell:
    """A notebook's cell, or the whole of a Python file."""

    file: str
    number: int | None
    text: str
    tree: ast.Module
    printed: str = ""


@dataclass(frozen=True)
class Place:
    cell: Cell
    node: ast.expr | ast.stmt | ast.keyword

    @property
    def expression(self) -> str:
        """Returns the code without its strings, which may be passwords, keys or private paths."""
        text = ast.unparse(_WithoutText().visit(copy.deepcopy(self.node)))
        return text if len(text) <= _LONGEST_EXPRESSION else f"{text[:40]} ... {text[-55:]}"


class _WithoutText(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        value = node.value
        is_safe = _HARMLESS_TEXT.fullmatch(value) if isinstance(value, str) else not isinstance(value, bytes)
        return node if is_safe else ast.Constant(...)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Constant:
        return ast.Constant(...)


def read_cells(name: str, data: bytes) -> list[Cell]:
    """Returns a file's cells, or none if it can't be parsed."""
    text = data.decode("utf-8-sig", "replace")  # a stray byte in a comment must not hide the code
    try:
        parts = list(_notebook(json.loads(text))) if name.endswith(".ipynb") else [(None, text, "")]
    except (ValueError, TypeError, AttributeError, KeyError, IndexError, RecursionError):
        return []
    if sum(len(code) for _, code, _ in parts) > MOST_CODE_BYTES:
        return []
    cells = []
    for number, code, printed in parts:
        code = re.sub(r"\r\n?", "\n", code)
        if tree := _parse(code) or _parse(_as_python_3(code)):
            cells.append(Cell(name, number, code, tree, printed))
        elif _MAY_CHANGE_PIXELS.search(code):  # without this cell, the rest would mislead
            return []
    return cells


def _notebook(notebook: Any) -> Iterator[tuple[int | None, str, str]]:
    """Yields the number, the code and the printed text of each cell of code. Format 3 has other keys."""
    cells = notebook["cells"] if "cells" in notebook else notebook["worksheets"][0]["cells"]
    for number, cell in enumerate(cells, 1):
        if cell["cell_type"] == "code":
            outputs = cell.get("outputs", ())
            texts = (each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs)
            printed = "\n".join(map("".join, texts))[:_MOST_PRINTED]
            yield number, "".join(cell.get("source") or cell.get("input", "")), printed


def _as_python_3(code: str) -> str:
    code = _OLD_EXCEPT.sub(r"\1 as \2", _TIMED.sub(r"\1", code.expandtabs()))
    return _NOT_PYTHON_3.sub(lambda found: f"{found[1]}pass" + "\n" * found[0].count("\n"), code)


def _parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # they would quote the code in the log
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
