"""Work off the event loop, watched for calls that never return."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Value = TypeVar("Value")


class Threads:
    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, name)
        self._started: dict[int, float] = {}

    def run(self, work: Callable[..., Value], *arguments: Any) -> asyncio.Future[Value]:
        def watched() -> Value:
            self._started[threading.get_ident()] = time.monotonic()
            try:
                return work(*arguments)
            finally:
                del self._started[threading.get_ident()]

        return asyncio.get_running_loop().run_in_executor(self._pool, watched)

    def hangs(self, seconds: float) -> bool:
        return any(time.monotonic() - start > seconds for start in list(self._started.values()))
