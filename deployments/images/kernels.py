"""Pillow's bilinear and bicubic resizing, to the bit, arranged for Numba to vectorise.

One pass blends rows and the other columns. Only blending rows runs over memory in order, so for the
columns a strip of the image at a time is turned on its side.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_FRACTION_BITS = 22
_STRIP_ROWS = 32


def _compiled(function: Function) -> Function:
    return cast(Function, numba.njit(function, nogil=True, cache=True, error_model="numpy"))


@_compiled
def _filter(distance: float, cubic: bool) -> float:
    if not cubic:
        return max(0.0, 1 - distance)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return -0.5 * (((distance - 5) * distance + 8) * distance - 4) if distance < 2 else 0.0


@_compiled
def _taps(length: int, start: float, end: float, count: int, cubic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each of `count` new lines, the span of old lines that it blends and their weights."""
    step = np.float64(np.float32(end) - np.float32(start)) / count
    stretch = max(step, 1.0)
    reach = stretch * (2 if cubic else 1)
    spans = np.empty((count, 2), np.int64)
    weights = np.empty((count, 2 * int(reach) + 3), np.int32)
    exact = np.empty(weights.shape[1])
    for line in range(count):
        centre = np.float32(start) + (line + 0.5) * step
        first, last = max(0, int(centre - reach + 0.5)), min(length, int(centre + reach + 0.5))
        spans[line, 0], spans[line, 1] = first, last
        total = 0.0
        for tap in range(last - first):
            exact[tap] = _filter(abs((first + tap - centre + 0.5) * (1 / stretch)), cubic)
            total += exact[tap]
        for tap in range(last - first):
            fixed = exact[tap] / (total or 1.0) * (1 << _FRACTION_BITS)
            weights[line, tap] = int(fixed + (0.5 if fixed >= 0 else -0.5))
    return spans, weights


@_compiled
def _blend(old: np.ndarray, spans: np.ndarray, weights: np.ndarray, new: np.ndarray) -> None:
    sums = np.empty(old.shape[1], np.int32)
    for line in range(len(new)):
        for at in range(len(sums)):
            sums[at] = 1 << (_FRACTION_BITS - 1)
        for tap in range(spans[line, 1] - spans[line, 0]):
            source, weight = np.uint64(spans[line, 0] + tap), weights[line, tap]
            for at in range(len(sums)):
                sums[at] += old[source, at] * weight
        for at in range(len(sums)):
            new[line, at] = min(max(np.int32(sums[at] >> _FRACTION_BITS), np.int32(0)), np.int32(255))


@_compiled
def _down(pixels: np.ndarray, spans: np.ndarray, weights: np.ndarray) -> np.ndarray:
    new = np.empty((len(spans), pixels.shape[1]), np.uint32)
    _blend(pixels.view(np.uint8), spans, weights, new.view(np.uint8))
    return new


@_compiled
def _across(pixels: np.ndarray, spans: np.ndarray, weights: np.ndarray) -> np.ndarray:
    new = np.empty((len(pixels), len(spans)), np.uint32)
    strip = np.empty((pixels.shape[1], _STRIP_ROWS), np.uint32)
    for top in range(0, len(pixels), _STRIP_ROWS):
        rows = min(_STRIP_ROWS, len(pixels) - top)
        for x in range(np.uint64(spans[0, 0]), np.uint64(spans[-1, 1])):
            for y in range(rows):
                strip[x, y] = pixels[np.uint64(top + y), x]
        blended = _down(strip, spans, weights)
        for y in range(rows):
            for x in range(len(spans)):
                new[np.uint64(top + y), x] = blended[x, y]
    return new


@_compiled
def resize(
    pixels: np.ndarray, box: tuple[float, float, float, float], width: int, height: int, cubic: bool
) -> np.ndarray:
    """Resizes RGBX pixels, each a uint32, and returns RGB. It does not check that `box` lies inside."""
    columns, column_weights = _taps(pixels.shape[1], box[0], box[2], width, cubic)
    rows, row_weights = _taps(pixels.shape[0], box[1], box[3], height, cubic)
    # Each pass rounds, so their order matters. This is Pillow's rule for it.
    if pixels.shape[0] - height > max(0, 2 * (pixels.shape[1] - width)):
        new = _across(_down(pixels, rows, row_weights), columns, column_weights)
    else:
        top, bottom = rows[0, 0], rows[-1, 1]
        new = _down(_across(pixels[top:bottom], columns, column_weights), rows - top, row_weights)
    rgbx, rgb = new.view(np.uint8).reshape(-1), np.empty(height * width * 3, np.uint8)
    for at in range(height * width):
        for channel in range(3):
            rgb[3 * at + channel] = rgbx[4 * at + channel]
    return rgb.reshape(height, width, 3)
