"""Shares a node's cores among the replicas that are computing at this moment.

Each replica marks itself busy in a small mapped file, and takes an equal part of the cores. Nobody
ever waits for anybody else, so a hung or dead neighbour can cost some speed but no request.
"""

import fcntl
import math
import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

_SLOTS = 1024
_MARK_SECONDS = 5  # after which the mark of a replica that died while busy stops counting


class CoreShare:
    def __init__(self, cores: int, folder: Path | None = None) -> None:
        """Without `folder`, which all replicas of a node name, every core is ours."""
        self.cores = cores
        self._busy_until = np.zeros(1)
        self._slot = 0
        self._running = 0
        self._lock = threading.Lock()
        self._turn = threading.RLock()
        if folder:
            self._join(folder)

    def allowance(self) -> int:
        """The cores to use for the next piece of work. Call it inside `computing`."""
        now = time.monotonic()
        self._busy_until[self._slot] = now + _MARK_SECONDS
        return math.ceil(self.cores / max(1, int(np.count_nonzero(self._busy_until > now))))

    @contextmanager
    def computing(self, calls: int = 1) -> Iterator[bool]:
        """Gives whether the node has so little work that each call should get every core.

        Otherwise a core for each call is faster. Beside other replicas, our batches take turns.
        """
        with self._lock:
            self._running += calls
            shared = self.allowance() < self.cores
            quiet = 2 * self._running <= self.cores and not shared
        try:
            with self._turn if shared else nullcontext():
                yield quiet
        finally:
            with self._lock:
                self._running -= calls
                if not self._running:
                    self._busy_until[self._slot] = 0

    def _join(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for slot in range(_SLOTS):
            held = (folder / f"{slot}.slot").open("w")
            with suppress(BlockingIOError):
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with (folder / "busy").open("a+b") as marks:
                    os.ftruncate(marks.fileno(), 8 * _SLOTS)
                    self._busy_until = np.frombuffer(mmap.mmap(marks.fileno(), 8 * _SLOTS), np.float64)
                self._held, self._slot = held, slot
                self._busy_until[slot] = 0
                return
            held.close()
