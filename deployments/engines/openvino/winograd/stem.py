"""The start of a ResNet or a DenseNet in one pass: convolution, bias, ReLU and a 3x3 max pool of stride 2.

Three channels are too few for Winograd's method. The gain is that only three rows of the convolution, whose
result is the largest in the network, exist at any time.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deployments.engines.openvino.winograd.memory import aligned, scratch
from deployments.engines.openvino.winograd.vectors import Function, Number, Registers

_POOL = 3
_MOST_CHANNELS = 4  # so that a panel's weights stay in the first cache


@dataclass(frozen=True)
class StemShape:
    image: tuple[int, int, int]
    """Height, width and channels, with its border."""
    window: tuple[int, int]
    stride: int
    filters: int
    registers: Registers

    @property
    def pays(self) -> bool:
        whole_vectors = not self.filters % self.panel
        return whole_vectors and self.image[2] <= _MOST_CHANNELS and self.convolved[1] >= self.group

    @property
    def taps(self) -> int:
        """The values under one row of the window, which lie side by side."""
        return self.window[1] * self.image[2]

    @property
    def panel(self) -> int:
        """The filters that are computed together."""
        return 2 * self.registers.lanes

    @property
    def group(self) -> int:
        """The pixels whose sums share the registers."""
        return self.registers.count // 2 - 2

    @property
    def convolved(self) -> list[int]:
        return [(self.image[at] - self.window[at]) // self.stride + 1 for at in (0, 1)]

    @property
    def pooled(self) -> list[int]:
        return [-(-side // 2) for side in self.convolved]


class Stem:
    """Safe to call from several threads at once."""

    def __init__(self, shape: StemShape, kernel: np.ndarray, bias: np.ndarray) -> None:
        self._code, self._scratch_size = _compiled(shape), _POOL * shape.convolved[1] * shape.filters
        self._weights, self._bias = aligned(kernel.size), np.array(bias, np.float32)
        # In the order of use: panels, the window's rows and columns, channels, a panel's filters.
        self._weights[:] = kernel.reshape(-1, shape.panel, *kernel.shape[1:]).transpose(0, 3, 4, 2, 1).ravel()
        self._fixed = [self._weights.ctypes.data, self._bias.ctypes.data]

    def __call__(self, out: np.ndarray, image: np.ndarray) -> None:
        """Both are contiguous float32, by height, width and channels."""
        self._code(out.ctypes.data, image.ctypes.data, scratch(self._scratch_size), *self._fixed)


@functools.cache
def _compiled(shape: StemShape) -> Callable[..., None]:
    return _Writer(shape).write().compile()


class _Writer:
    """For each row of the pool: convolve the two rows that are new to it, then pool."""

    def __init__(self, shape: StemShape) -> None:
        self._shape, self._code = shape, Function(5, shape.registers.lanes)
        self._out, self._image, self._rows, self._weights, self._bias = self._code.arguments

    def write(self) -> Function:
        shape, code = self._shape, self._code
        height, width = shape.convolved
        with code.loop(shape.pooled[0]) as row:
            with (
                code.loop((row * 2 + 1).within(height).choose(2, 1)) as new,
                code.loop(shape.filters // shape.panel) as panel,
                code.loop(-(-width // shape.group)) as group,
            ):
                # The last group overlaps the one before it, to end with the row.
                left, last = group * shape.group, width - shape.group
                self._convolve(row * 2 + new, left.within(last).choose(left, last), panel)
            with code.loop(shape.pooled[1]) as column:
                self._pool(row, column)
        return code

    def _convolve(self, row: Number, left: Number, panel: Number) -> None:
        shape, code, lanes = self._shape, self._code, self._shape.registers.lanes
        _, width, channels = shape.image
        sums = [code.zero] * (2 * shape.group)
        with code.loop(shape.window[0], sums) as line, code.loop(shape.taps, sums) as tap:
            pixels = self._image + ((row * shape.stride + line) * width + left * shape.stride) * channels
            weights = self._weights + (panel * shape.window[0] + line) * (shape.taps * shape.panel)
            halves = [code.load(weights + tap * shape.panel + half * lanes) for half in (0, 1)]
            for pixel in range(shape.group):
                value = code.broadcast(pixels + tap + pixel * shape.stride * channels)
                for at, half in enumerate(halves, 2 * pixel):
                    sums[at] = code.multiply_add(value, half, sums[at])
        target = self._place(row, left) + panel * shape.panel
        for at, total in enumerate(sums):
            code.store(total, target + (at // 2 * shape.filters + at % 2 * lanes))

    def _pool(self, row: Number, column: Number) -> None:
        """The bias and the ReLU change no value's rank, so they come last, on a quarter as many."""
        shape, code, lanes = self._shape, self._code, self._shape.registers.lanes
        rows, columns = map(_around, (row * 2, column * 2), shape.convolved)
        places = list(itertools.starmap(self._place, itertools.product(rows, columns)))
        target = self._out + (row * shape.pooled[1] + column) * shape.filters
        with code.loop(shape.filters // lanes) as step:
            most = functools.reduce(code.at_least, [code.load(place + step * lanes) for place in places])
            total = code.add(most, code.load(self._bias + step * lanes))
            code.store(code.at_least(total, code.zero), target + step * lanes)

    def _place(self, row: Number, column: Number) -> Number:
        return self._rows + (row % _POOL * self._shape.convolved[1] + column) * self._shape.filters


def _around(middle: Number, size: int) -> list[Number]:
    """Beyond an edge the middle stands in, since a value that counts twice changes no maximum."""
    return [middle, *(each.within(size).choose(each, middle) for each in (middle + -1, middle + 1))]
