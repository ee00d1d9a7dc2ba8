"""Reads the bytecode of a function such as `lambda x: x / 255 - 0.5`, from any Python, without running it.

Keras stores a Lambda layer's function as a marshalled code object. Its layout and its opcodes change with
the version of Python, which the file does not state, so each known dialect is tried.
"""

import base64
import binascii
import operator
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

Function = Callable[[Any], Any]

_OLD = {124: "x", 100: "constant", 11: "negate", 83: "return"}
_OLD |= {23: "+", 24: "-", 20: "*", 21: "/", 27: "/", 19: "**"}
_NAMES = ("skip", "x", "x x", "constant", "small", "binary", "negate", "return")
_SINCE_3_11 = [
    (151, 124, -1, 100, -1, 122, 11, 83),  # 3.11 and 3.12
    (149, 85, 88, 83, -1, 45, 42, 36),  # 3.13
    (128, 86, 87, 82, 94, 44, 41, 35),  # 3.14
    (128, 85, 86, 81, 93, 42, 39, 33),  # 3.15
]
_DIALECTS = [_OLD, *({0: "skip"} | dict(zip(opcodes, _NAMES, strict=True)) for opcodes in _SINCE_3_11)]
_BINARY = {0: "+", 10: "-", 5: "*", 11: "/", 8: "**"}
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}
_FIRST_WITH_ARGUMENT = 90
_MOST_BYTES = 1024
_REFERENCE_FLAG = 0x80


def read_arithmetic(stored: str) -> Function | None:
    """Rebuilds a stored function if it has one argument and uses only numbers and + - * / **."""
    for data in _marshalled(stored):
        # Four to six counts come before the code, and the first is the number of arguments.
        for start in (17, 21, 25) if data[:5] in (b"c\1\0\0\0", b"\xe3\1\0\0\0") else ():
            with suppress(ValueError, IndexError, struct.error):
                code, constants = _code_and_constants(data, start)
                readings = [(_OLD, _old_instructions(code))]
                readings += [(each, zip(code[::2], code[1::2], strict=False)) for each in _DIALECTS]
                for dialect, instructions in readings:
                    with suppress(KeyError, IndexError, ValueError):
                        return _evaluate(instructions, dialect, constants)
    return None


def _marshalled(stored: str) -> Iterator[bytes]:
    with suppress(binascii.Error, ValueError):
        yield base64.b64decode(stored)
    # Keras before 2.1.2 stored the bytes as text.
    yield stored.encode("raw_unicode_escape")


def _code_and_constants(data: bytes, start: int) -> tuple[bytes, list[float | None]]:
    tag, size = struct.unpack_from("<BI", data, start)
    if tag & ~_REFERENCE_FLAG != ord("s") or size > _MOST_BYTES:
        raise ValueError
    code, at = data[start + 5 : start + 5 + size], start + 5 + size

    def take(form: str) -> Any:
        nonlocal at
        (value,) = struct.unpack_from(form, data, at)
        at += struct.calcsize(form)
        return value

    constants: list[float | None] = []
    for _ in range(take("<B" if take("<B") & ~_REFERENCE_FLAG == ord(")") else "<I")):
        kind = chr(take("<B") & ~_REFERENCE_FLAG)
        if kind in "zZaAtus":  # a docstring
            take(f"{take('<B' if kind in 'zZ' else '<I')}s")
        elif kind not in "igN":
            raise ValueError
        constants.append(float(take("<i" if kind == "i" else "<d")) if kind in "ig" else None)
    return code, constants


def _old_instructions(code: bytes) -> Iterator[tuple[int, int]]:
    """Yields the opcodes and arguments of Python 3.5 and older, whose instructions have 1 or 3 bytes."""
    at = 0
    while at < len(code):
        size = 3 if code[at] >= _FIRST_WITH_ARGUMENT else 1
        yield code[at], int.from_bytes(code[at + 1 : at + size], "little")
        at += size


def _evaluate(
    instructions: Iterator[tuple[int, int]], dialect: dict[int, str], constants: list[float | None]
) -> Function:
    stack: list[Function] = []
    for opcode, argument in instructions:
        name = dialect[opcode]
        if name in ("x", "x x") and argument == 0:
            stack += [lambda x: x] * len(name.split())
        elif name in ("constant", "small"):
            stack.append(_number(constants[argument] if name == "constant" else argument))
        elif name == "negate":
            stack.append(_applied("*", stack.pop(), _number(-1)))
        elif name == "return":
            (result,) = stack
            return result
        elif name != "skip":
            right = stack.pop()
            stack.append(_applied(_BINARY[argument] if name == "binary" else name, stack.pop(), right))
    raise ValueError


def _number(value: float | None) -> Function:
    if value is None:
        raise ValueError
    return lambda x: float(value)


def _applied(symbol: str, left: Function, right: Function) -> Function:
    apply = _OPERATORS[symbol]
    return lambda x: apply(left(x), right(x))
