"""Ends the waits whose deadline has passed. Few ever do, so one timer serves them all."""

import asyncio
import contextvars
import math
import time
from typing import Any, TypeVar

Value = TypeVar("Value")


class Deadlines:
    def __init__(self) -> None:
        self._waits: dict[asyncio.Future[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    async def wait(self, future: asyncio.Future[Value], deadline: float) -> Value:
        """Returns the future's result, or fails it with `TimeoutError` at that `time.monotonic`."""
        self._waits[future] = deadline
        if deadline < self._due:
            self._wake_at(deadline)
        try:
            return await future
        finally:
            del self._waits[future]

    def _wake_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = due, None
        if due < math.inf:  # in a context of its own, or the timer would keep one request's trace
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(due - time.monotonic(), self._expire, context=contextvars.Context())

    def _expire(self) -> None:
        now = time.monotonic()
        for future, deadline in self._waits.items():
            if deadline <= now and not future.done():
                future.set_exception(TimeoutError())
        self._wake_at(min((each for each in self._waits.values() if each > now), default=math.inf))
