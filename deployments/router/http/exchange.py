"""Reading a request's body within the limits, and noticing when its caller has gone."""

import asyncio
import zlib
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from deployments.contract.access import presented_key
from deployments.contract.errors import TagserveError
from deployments.contract.limits import Limits
from deployments.dispatch.admission import QueueBytes, Receipt
from deployments.dispatch.offload import offload_if_large
from deployments.router.core import Core

Value = TypeVar("Value")

_INFLATE_STEP_BYTES = 4 * 2**20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_WATCH_AFTER_SECONDS = 0.05
_SMALL_BODY = Limits(body_bytes=2**20)


async def read_body(http: Request, receipt: Receipt) -> bytes:
    headers = dict(http.scope["headers"])
    declared = headers.get(b"content-length", b"")
    encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise TagserveError(
            "bad_request", f"The Content-Encoding {encoding[:40]!r} is unknown. Use gzip or deflate."
        )
    if declared.isdigit():
        receipt.expect(int(declared))
    chunks, more = [], True
    while more:
        message = await http.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        receipt.add(len(chunks[-1]))
        more = message.get("more_body", False)
    if encoding != "identity":
        receipt.clear()
        chunks = await _inflated(chunks, receipt)
    return await offload_if_large(len(chunks) * 2**14, b"".join, chunks)


async def read_small_body(http: Request) -> bytes:
    """Reads the body of a call that is not a prediction."""
    return await read_body(http, Receipt(QueueBytes(_SMALL_BODY, _SMALL_BODY.body_bytes), ""))


async def _inflated(chunks: list[bytes], receipt: Receipt) -> list[bytes]:
    """Decompresses in parts and counts each, so that a small body can't take more than the limit."""
    inflater, parts = zlib.decompressobj(_GZIP_OR_ZLIB), []
    try:
        for data in chunks:
            while data:
                inflater = (
                    zlib.decompressobj(_GZIP_OR_ZLIB) if inflater.eof else inflater
                )  # gzip's next member
                parts.append(await asyncio.to_thread(inflater.decompress, data, _INFLATE_STEP_BYTES))
                receipt.add(len(parts[-1]))
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if not inflater.eof:
            raise zlib.error
    except zlib.error:
        message = "The body is cut short, or not compressed as its Content-Encoding says. Send it again."
        raise TagserveError("bad_request", message) from None
    return parts


def key_of(http: Request) -> bytes | None:
    headers = dict(http.scope["headers"])
    return presented_key(headers.get(b"authorization"), headers.get(b"x-api-key"))


def check_may_control(http: Request, core: Core) -> None:
    core.check_may_control(key_of(http))
    # Any web page can make its visitor's browser post to a server on loopback.
    if http.headers.get("origin") not in (None, *core.options.cors_origin):
        raise TagserveError("forbidden", "A web page may do this only from an origin in --cors-origin.")


def timeout_of(http: Request) -> float | None:
    """Reads the timeout header, for protocols whose own messages have no place for one."""
    given = http.headers.get("tagserve-timeout")
    try:
        return None if given is None else float(given)
    except ValueError:
        raise TagserveError("bad_request", "Tagserve-Timeout takes a number of seconds.") from None


async def while_connected(http: Request, work: Awaitable[Value]) -> Value:
    """Cancels the work if the caller hangs up. Call it once the body has been read."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    # Most work ends sooner, and a timer costs less than a task.
    watchers: list[asyncio.Task[None]] = []
    timer = task.get_loop().call_later(
        _WATCH_AFTER_SECONDS, lambda: watchers.append(asyncio.create_task(watch()))
    )
    try:
        return await work
    except asyncio.CancelledError:
        if any(each.done() and not each.cancelled() for each in watchers):
            task.uncancel()
            raise ClientDisconnect from None
        raise
    finally:
        timer.cancel()
        for each in watchers:
            each.cancel()
