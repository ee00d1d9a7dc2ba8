"""How one convolution is cut up: into tiles of the image, groups of tiles, and panels of filters."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deployments.engines.openvino.winograd.vectors import Registers

CACHE_LINE = 16  # in floats, as every size here is
# These points give smaller rounding errors than the usual 0, 1, -1, 2, -2.
_POINTS = (0, 1, -1, 0.5, -2)
# A transformed weight comes from main memory, and must be used this often to repay the wait.
_LEAST_TILES = 12
_BLOCK = 50_000  # under half of a core's L2 cache
# Few tiles mean many channels, and weights that cost more to read twice than the inputs do to spill.
_LEAST_BLOCK_TILES = 16


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    channels: int
    filters: int
    registers: Registers

    @property
    def pays(self) -> bool:
        whole_vectors = not (self.channels % self.registers.lanes or self.filters % self.panel)
        return whole_vectors and self.channels >= 32 and self.tiles >= _LEAST_TILES

    @cached_property
    def side(self) -> int:
        """The side of an output tile. Larger tiles save more multiplications, but have more weights."""
        return 4 if math.ceil(self.height / 4) * math.ceil(self.width / 4) >= _LEAST_TILES else 2

    @property
    def span(self) -> int:
        """The side of the part of the input that a tile needs."""
        return self.side + 2

    @property
    def across(self) -> int:
        return math.ceil(self.width / self.side)

    @property
    def tiles(self) -> int:
        return math.ceil(self.height / self.side) * self.across

    @property
    def panel(self) -> int:
        """The number of filters that are computed together."""
        return 2 * self.registers.lanes

    @cached_property
    def group(self) -> int:
        """The number of tiles whose sums share the registers, chosen to waste the fewest."""
        most = self.registers.count // 2 - 2
        return min(range(most, most // 2, -1), key=lambda size: -self.tiles % size)

    @property
    def groups(self) -> int:
        return math.ceil(self.tiles / self.group)

    @cached_property
    def block(self) -> int:
        """The number of groups that are transformed together, and so share one reading of the weights."""
        fitting = _BLOCK // (self.span**2 * self.group * self.channels)
        most = max(fitting, math.ceil(_LEAST_BLOCK_TILES / self.group))
        return math.ceil(self.groups / math.ceil(self.groups / most))

    @property
    def into(self) -> np.ndarray:
        """The matrix that transforms one side of a span."""
        return np.linalg.inv(self._evaluation(self.span)).T.round(12)

    @property
    def back(self) -> np.ndarray:
        """The matrix that turns one side of the products into one side of a tile."""
        return self._evaluation(self.side).T

    def transform(self, kernel: np.ndarray, out: np.ndarray) -> None:
        """Transforms a [filters, channels, 3, 3] kernel into `out`: [panels, points, channels, filters]."""
        both_sides = np.kron(self._evaluation(3), self._evaluation(3)).astype(np.float32)
        panels = kernel.reshape(-1, self.panel, self.channels, 9)
        for panel, target in zip(panels, out.reshape(len(panels), self.span**2, -1), strict=True):
            np.matmul(both_sides, panel.T.reshape(9, -1), out=target)

    def _evaluation(self, terms: int) -> np.ndarray:
        """Returns the matrix that evaluates a polynomial of `terms` terms at the points and at infinity."""
        return np.vstack([np.vander(_POINTS[: self.span - 1], terms, increasing=True), np.eye(terms)[-1]])
