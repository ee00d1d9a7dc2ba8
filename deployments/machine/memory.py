"""This process's memory: measuring it, and giving it back."""

import ctypes
import threading
from collections.abc import Callable

import psutil

_WORTH_TIDYING_BYTES = 128 * 2**20
_SAMPLE_SECONDS = 0.001


def in_use() -> int:
    return psutil.Process().memory_info().rss


def give_back() -> None:
    """Returns freed memory to the system. glibc otherwise keeps it for the thread that freed it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def peak_rise(work: Callable[[], object]) -> int:
    """Samples how far memory rises during `work`. The system's high-water mark can't be reset everywhere."""
    give_back()
    seen, done = [in_use()], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            seen.append(in_use())

    threading.Thread(target=sample).start()
    try:
        work()
    finally:
        done.set()
    return max(*seen, in_use()) - seen[0]


class Tidier:
    """Gives memory back whenever this process has grown."""

    def __init__(self) -> None:
        self._resting = in_use()

    def tidy(self, let_go: Callable[[], object] | None = None) -> None:
        """Gives memory back if the process has grown. If that is not enough, calls `let_go` to drop more."""
        self._resting = min(self._resting, in_use())
        if not self._has_grown():
            return
        give_back()
        if let_go and self._has_grown():
            let_go()
            give_back()
        self._resting = in_use()

    def _has_grown(self) -> bool:
        return in_use() > self._resting + _WORTH_TIDYING_BYTES
