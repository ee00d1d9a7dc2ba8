"""Counts the bytes of the requests that are waiting or running, for `--max-queue-mb`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from deployments.contract.errors import TagserveError
from deployments.contract.limits import Limits


@dataclass(frozen=True)
class QueueBytes:
    """The bytes that each tag holds. Each has the whole limit, so a flood on one harms no other."""

    limits: Limits
    max_bytes: float
    sharing: str = ""
    """Ends a refusal's message, where routers divide the limit."""
    held: Counter[str] = field(default_factory=Counter)


class Receipt:
    """The bytes of one request, from the first that arrives until its reply is made."""

    def __init__(self, queue: QueueBytes, tag: str) -> None:
        self._queue = queue
        self._tag = tag
        self._size = 0

    def expect(self, size: int) -> None:
        """Checks a declared size. It is not counted, or a silent caller could fill the queue."""
        self._queue.limits.check_body(size)

    def add(self, size: int) -> None:
        """Counts more of the body."""
        self._queue.limits.check_body(self._size + size)
        self.raise_to(self._size + size)

    def raise_to(self, size: int) -> None:
        """Counts at least `size`, such as that of the tensors which a short body stands for."""
        if size > self._size:
            self.check_room()
            self._queue.held[self._tag] += size - self._size
            self._size = size

    def check_room(self) -> None:
        """Refuses if other requests fill the queue. So the last may overshoot, and any allowed size fits."""
        if self._queue.held[self._tag] - self._size >= self._queue.max_bytes:
            message = f"The requests waiting for {self._tag} fill its queue (--max-queue-mb)."
            raise TagserveError("overloaded", f"{message} Try again shortly.{self._queue.sharing}")

    def clear(self) -> None:
        if self._size:
            self._queue.held[self._tag] -= self._size
            self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()
