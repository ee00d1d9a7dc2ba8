"""Bounds the memory of requests as they arrive, before any lane has counted them."""

from collections import Counter
from typing import Self

from deployments.contract.errors import TagserveError
from deployments.contract.limits import Limits


class Intake:
    """By tag, so that a flood on one model takes nothing from the others."""

    def __init__(self, limits: Limits, max_bytes: float) -> None:
        self.limits = limits
        self.max_bytes = max_bytes
        self.held: Counter[str] = Counter()


class Receipt:
    """The bytes of one request, from the first that arrives until its reply is made."""

    def __init__(self, intake: Intake, tag: str) -> None:
        self._intake = intake
        self._tag = tag
        self._size = 0

    def expect(self, size: int) -> None:
        """What is only declared counts for nothing, or a silent caller could fill the queue."""
        self._intake.limits.check_body(size)

    def add(self, size: int) -> None:
        intake = self._intake
        intake.limits.check_body(self._size + size)
        if intake.held[self._tag] - self._size >= intake.max_bytes:
            message = f"The requests waiting for {self._tag} fill its queue (--max-queue-mb)."
            raise TagserveError("overloaded", f"{message} Try again shortly.")
        intake.held[self._tag] += size
        self._size += size

    def clear(self) -> None:
        self._intake.held[self._tag] -= self._size
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()
