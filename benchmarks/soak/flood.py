"""Callers that don't behave: some send regardless of replies, and some hardly send at all."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

_TICK_SECONDS = 0.01

Reply = tuple[float, float, int]
"""When it came, how long it took, and its status."""


class _Caller(asyncio.Protocol):
    """As cheap as a client can be, since it shares the cores with the server."""

    def __init__(self, spare: list["_Caller"], replies: list[Reply]) -> None:
        self._spare, self._replies = spare, replies
        self._received = b""

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def send(self, request: bytes) -> None:
        self._sent_at = time.perf_counter()
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._received.endswith(b"}"):  # which ends every reply's JSON, and no header
            now = time.perf_counter()
            self._replies.append((now, now - self._sent_at, int(self._received[9:12])))
            self._received = b""
            self._spare.append(self)


async def at_a_fixed_rate(
    port: int, tag: str, photos: list[bytes], rate: float, seconds: float, connections: int
) -> list[Reply]:
    loop, replies, spare = asyncio.get_running_loop(), list[Reply](), list[_Caller]()
    for _ in range(connections):
        spare.append((await loop.create_connection(lambda: _Caller(spare, replies), "127.0.0.1", port))[1])
    everyone = list(spare)
    head = b"POST /predict/%s HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    requests = itertools.cycle([head % (tag.encode(), len(photo)) + photo for photo in photos])
    start, sent = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        while sent < elapsed * rate and spare:
            spare.pop().send(next(requests))
            sent += 1
        await asyncio.sleep(_TICK_SECONDS)
    for caller in everyone:
        caller.transport.abort()
    return [(at - start, took, status) for at, took, status in replies]


@asynccontextmanager
async def dawdling(ports: dict[str, int], count: int) -> AsyncIterator[None]:
    """On all three ports: silent connections, and ones that send a byte a second of a header or a body."""
    kinds = [
        (ports["http"], b"", b""),
        (ports["http"], b"GET / HTTP/1.1\r\nslow: ", b"a"),
        (ports["http"], b"POST /predict/one HTTP/1.1\r\ncontent-length: 99999\r\n\r\n", b"a"),
        (ports["tcp"], b"", b""),
        (ports["tcp"], b"\0\0\0\1\0\3\0\1\0\0one", b"a"),
        (ports["grpc"], b"", b""),
    ]
    writers = []
    for port, opening, drip in itertools.islice(itertools.cycle(kinds), count):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(opening)
        writers.append((writer, drip))

    async def dribble() -> None:
        for part in itertools.cycle(range(100)):
            for writer, drip in writers[part::100]:
                writer.write(drip)
            await asyncio.sleep(_TICK_SECONDS)

    dribbling = asyncio.create_task(dribble())
    try:
        yield
    finally:
        dribbling.cancel()
        for writer, _ in writers:
            writer.transport.abort()
