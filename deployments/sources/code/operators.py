"""What Python's arithmetic and indexing do to images and to constants."""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from deployments.sources.code.values import UNKNOWN, Call, Items, Pixels, Value, item_of, join_all, numbers

LONGEST_PATH = 300
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def arithmetic(call: Call, op: type) -> Value:
    """Applies an operator to the call's two arguments."""
    left, right = call.get(0), call.get(1)
    a, b, at = numbers(left), numbers(right), call.at
    if op is ast.Add and isinstance(left, str) and isinstance(right, str):
        return left + right if len(left + right) < LONGEST_PATH else UNKNOWN
    if op is ast.Add and isinstance(left, Items | tuple) and isinstance(right, Items | tuple):
        return Items(join_all([item_of(left), item_of(right)]))
    if op is ast.Mult and isinstance(left, tuple) and len(left) == 1:  # [0.5] * 3 repeats
        return left if right == 3 else UNKNOWN
    if a and b:
        with suppress(KeyError, ZeroDivisionError):
            result = tuple(map(_OPERATORS[op], a, b))
            return result if isinstance(left, tuple) or isinstance(right, tuple) else result[0]
        return UNKNOWN
    images, given = call.images(right if a else left), a or b
    ones, zeros = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0)
    if given:
        changes: dict[type, Any] = {ast.Add: (ones, given), ast.Mult: (given, zeros)}
        changes[ast.Sub] = ((-1, -1, -1), a) if a else (ones, tuple(-each for each in given))
        if b and all(b):
            changes[ast.Div] = tuple(1 / each for each in b), zeros
        if op in changes:
            gain, offset = changes[op]
            return frozenset(each.times(gain, offset, at) for each in images)
    images = frozenset(each.after_step(at) for each in images | call.images(right) if each.are_images)
    return images or UNKNOWN


def indexed(call: Call, axes: list[str]) -> Value:
    """Applies an index, given as the text of each axis."""
    last = axes[-1] if len(axes) > 2 or axes[:1] == ["..."] else ""

    def picked(pixels: Pixels) -> Pixels:
        if pixels.is_transposed and "::-1" in axes and pixels.color != "gray":  # its channels may be anywhere
            return pixels.changed("color", call.at, color="bgr?")
        if last == "::-1" or {"[2, 1, 0]", "(2, 1, 0)"} & set(axes):
            return pixels.swapped(call.at)
        cut = replace(pixels, size=None) if len(axes) > 1 else pixels
        return replace(cut, color=None) if last.isdecimal() else cut

    return call.each(picked)
