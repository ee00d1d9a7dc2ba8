"""Text files as editors and spreadsheets save them."""

import ast
import codecs
import json
import re
from typing import Any

from deployments.contract.errors import LoadError


def decode_text(data: bytes, name: str) -> str:
    """Returns the file's text without a byte order mark, with every line ending as a newline."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        # Legacy code pages can't be told apart, and a wrong guess would change people's labels.
        line = data.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{name}, line {line}: the text is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise LoadError(f"{name}, line 1: the file is not UTF-8 text. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def parse_structure(text: str, name: str) -> Any:
    """Parses JSON, or a list or dict as Python prints it."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError):
            raise LoadError(f"{name}, line {error.lineno}: {error.msg}. Check the JSON.") from None
