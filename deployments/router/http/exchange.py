"""Reading a request's body within the limits, and noticing when its caller has gone."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from deployments.contract.errors import TagserveError

Value = TypeVar("Value")

# Work on more than this goes to a thread, so that it stalls nobody else's request.
_INLINE_BYTES = 256 * 1024


async def read_body(request: Request, max_bytes: float) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large(max_bytes)
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > max_bytes:
            raise too_large(max_bytes)
        chunks.append(chunk)
    return b"".join(chunks)


def too_large(max_bytes: float) -> TagserveError:
    message = f"The request is over the limit of {max_bytes / 2**20:g} MB."
    return TagserveError("too_large", f"{message} Send it in parts, or raise --max-body-mb.")


async def sized(size: int, work: Callable[..., Value], *arguments: Any) -> Value:
    return work(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(work, *arguments)


async def while_connected(request: Request, work: Awaitable[Value]) -> Value:
    """Cancels the work if the caller hangs up. Call it once the body has been read."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if watcher.done() and not watcher.cancelled():
            task.uncancel()
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
