"""How many rows go into each call to an engine."""

import time
from collections.abc import Hashable

from deployments.engines.base import batch_sizes

# After this long, a shape that ran out of memory is tried at its full batch size again.
_RECOVERY_SECONDS = 60


class BatchLimits:
    def __init__(self, max_rows: int, few_sizes: bool) -> None:
        self._sizes = batch_sizes(max_rows) if few_sizes else list(range(1, max_rows + 1))
        self._shrunk: dict[Hashable, tuple[int, float]] = {}
        """For each shape that ran out of memory: the most rows, and until when."""

    def next_size(self, shape: Hashable, rows: int) -> int:
        """Returns the batch size of the next call. If it is larger than `rows`, they are padded to it."""
        most, until = self._shrunk.get(shape, (0, 0.0))
        sizes = [size for size in self._sizes if size <= most] if time.monotonic() < until else self._sizes
        # Padding by up to a quarter costs less than a second call.
        above = next((size for size in sizes if size >= rows), None)
        return above if above and 4 * rows >= 3 * above else max(size for size in sizes if size <= rows)

    def shrink(self, shape: Hashable, failed_size: int) -> None:
        now = time.monotonic()
        current = {key: each for key, each in list(self._shrunk.items()) if each[1] > now}
        self._shrunk = current | {shape: (failed_size // 2, now + _RECOVERY_SECONDS)}
