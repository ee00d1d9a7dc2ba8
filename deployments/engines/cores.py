"""Decides whether a call on the CPU gets every core or one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class CoreUse:
    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._running = 0
        self._lock = threading.Lock()

    @contextmanager
    def computing(self, calls: int) -> Iterator[bool]:
        """Gives whether so little runs that each call should get every core. Else one each is faster."""
        with self._lock:
            self._running += calls
            quiet = 2 * self._running <= self.cores
        try:
            yield quiet
        finally:
            with self._lock:
                self._running -= calls
