"""Keeps work on large requests off the event loop, where it would stall everybody else's."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")

_INLINE_BYTES = 128 * 1024


async def offload_if_large(size: float, work: Callable[..., Value], *arguments: Any) -> Value:
    """Runs large work in a thread. Small work is done sooner than a thread could be woken."""
    return work(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(work, *arguments)
