"""One convolution by Winograd's method, with its bias, shortcut and ReLU, on one thread."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from deployments.engines.openvino.winograd.memory import aligned, scratch
from deployments.engines.openvino.winograd.tiling import CACHE_LINE, Tiling
from deployments.engines.openvino.winograd.vectors import Function, Number, Vector

_LEAST_AHEAD = 2048


class Convolution:
    """A 3x3 convolution with stride 1 and zero padding. Safe to call from several threads at once."""

    def __init__(self, tiling: Tiling, kernel: np.ndarray, bias: np.ndarray, relu: bool) -> None:
        self._code, self._scratch_size = _compiled(tiling)
        self._weights = aligned(tiling.span**2 * tiling.channels * tiling.filters)
        tiling.transform(kernel, self._weights)
        self._bias = np.array(bias, np.float32)
        self._floor = np.array([0 if relu else -np.inf], np.float32)
        self._zeros = np.zeros(max(tiling.channels, tiling.filters), np.float32)
        self._fixed = [each.ctypes.data for each in (self._weights, self._bias, self._floor, self._zeros)]

    def __call__(self, out: np.ndarray, image: np.ndarray, shortcut: np.ndarray | None = None) -> None:
        """Convolves `image` into `out`. All arrays are contiguous float32, as [height, width, channels]."""
        added = None if shortcut is None else shortcut.ctypes.data
        self._code(out.ctypes.data, image.ctypes.data, added, scratch(self._scratch_size), *self._fixed)


@cache
def _compiled(tiling: Tiling) -> tuple[Callable[..., None], int]:
    writer = _Writer(tiling)
    return writer.write().compile(), writer.scratch_size


class _Writer:
    """Writes the code, which for each block transforms the input, multiplies and transforms back."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._points = tiling, tiling.span**2
        self._code = Function(8, tiling.registers.lanes)
        self._out, self._image, self._shortcut, self._inputs, *rest = self._code.arguments
        self._weights, self._bias, self._floor, self._zeros = rest
        # The added lines keep strides off powers of two, which would crowd one set of the cache.
        self._tile_step = tiling.channels + CACHE_LINE
        self._input_step = _odd_lines(tiling.block * tiling.group * self._tile_step)
        self._product_step = _odd_lines(tiling.block * tiling.group * tiling.panel)
        self._products = self._inputs + self._points * self._input_step
        self._discard = self._products + self._points * self._product_step
        self.scratch_size = self._points * (self._input_step + self._product_step) + tiling.filters

    def write(self) -> Function:
        tiling, code = self._tiling, self._code
        whole, left = divmod(tiling.groups, tiling.block)
        with code.loop(whole + bool(left)) as block:
            groups = block.within(whole).choose(tiling.block, left)
            first = block * (tiling.block * tiling.group)
            with code.loop(groups * tiling.group) as tile:
                self._transform_input(first + tile, self._inputs + tile * self._tile_step)
            with code.loop(tiling.filters // tiling.panel) as panel:
                with code.loop(self._points) as point, code.loop(groups) as group:
                    self._multiply(panel, point, group)
                with code.loop(groups * tiling.group) as tile:
                    self._transform_back(first + tile, self._products + tile * tiling.panel, panel)
        return code

    def _transform_input(self, tile: Number, target: Number) -> None:
        tiling, code, lanes = self._tiling, self._code, self._tiling.registers.lanes
        sources = [
            inside.choose(self._image + pixel * tiling.channels, self._zeros)
            for inside, pixel in self._pixels(tile, range(-1, tiling.side + 1))
        ]
        with code.loop(tiling.channels // lanes) as step:
            square = [source + step * lanes for source in sources]
            for point, value in enumerate(self._both_sides(tiling.into, square)):
                code.store(value, target + step * lanes + point * self._input_step)

    def _multiply(self, panel: Number, point: Number, group: Number) -> None:
        tiling, code, lanes = self._tiling, self._code, self._tiling.registers.lanes
        size = tiling.channels * tiling.panel
        weights = self._weights + (panel * self._points + point) * size
        inputs = self._inputs + point * self._input_step + group * (tiling.group * self._tile_step)
        # Each group fetches its part of the next weights, so that memory is never idle or waited for.
        stride = -(-tiling.panel // tiling.block)
        ahead = weights + max(size, _LEAST_AHEAD) + group * (tiling.channels * stride)
        sums = [code.zero] * (2 * tiling.group)
        with code.loop(tiling.channels, sums) as channel:
            for line in range(0, stride, CACHE_LINE):
                code.prefetch(ahead + channel * stride + line)
            halves = [code.load(weights + channel * tiling.panel + half * lanes) for half in (0, 1)]
            for tile in range(tiling.group):
                value = code.broadcast(inputs + channel + tile * self._tile_step)
                for at, half in enumerate(halves, 2 * tile):
                    sums[at] = code.multiply_add(value, half, sums[at])
        target = self._products + point * self._product_step + group * (tiling.group * tiling.panel)
        for at, total in enumerate(sums):
            code.store(total, target + at * lanes)

    def _transform_back(self, tile: Number, products: Number, panel: Number) -> None:
        tiling, code, lanes = self._tiling, self._code, self._tiling.registers.lanes
        places = [
            (
                inside.choose(self._out + pixel * tiling.filters, self._discard),
                (inside & self._shortcut.given()).choose(
                    self._shortcut + pixel * tiling.filters, self._zeros
                ),
            )
            for inside, pixel in self._pixels(tile, range(tiling.side))
        ]
        with code.loop(2) as half:
            at = panel * tiling.panel + half * lanes
            square = [products + half * lanes + point * self._product_step for point in range(self._points)]
            bias, floor = code.load(self._bias + at), code.broadcast(self._floor)
            for value, (target, shortcut) in zip(self._both_sides(tiling.back, square), places, strict=True):
                total = code.add(code.add(value, bias), code.load(shortcut + at))
                code.store(code.at_least(total, floor), target + at)

    def _pixels(self, tile: Number, steps: range) -> list[tuple[Number, Number]]:
        """Lists a tile's pixels row by row: whether each is in the image, and its number."""
        tiling = self._tiling
        top, left = tile // tiling.across * tiling.side, tile % tiling.across * tiling.side
        rows, columns = [top + step for step in steps], [left + step for step in steps]
        return [
            (row.within(tiling.height) & column.within(tiling.width), row * tiling.width + column)
            for row in rows
            for column in columns
        ]

    def _both_sides(self, matrix: np.ndarray, square: list[Number]) -> Iterator[Vector]:
        """Computes `matrix @ square @ matrix.T` from the square's addresses, both in row order.

        Each value is read or made just before its use, so that few of them spill from the registers.
        """
        code, side, columns = self._code, self._tiling.span, []
        for at in range(side):
            column = list(map(code.load, square[at::side]))
            columns.append([code.weighted_sum(line, column) for line in matrix])
        return (code.weighted_sum(line, row) for row in zip(*columns, strict=True) for line in matrix)


def _odd_lines(size: int) -> int:
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE
