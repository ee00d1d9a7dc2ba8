"""The raw TCP port, for devices with no HTTP stack.

Both ways, a frame is three big-endian numbers and then bytes:

    request: id (4 bytes), tag length (2), image length (4), tag, image
    reply:   id (4 bytes), HTTP status (2), JSON length (4), JSON
"""

import asyncio
import socket
import struct
import time
from contextlib import suppress
from typing import Self
from urllib.parse import parse_qsl, unquote

from deployments.codecs.json_writer import to_json
from deployments.contract.errors import HTTP_STATUS, TagserveError
from deployments.contract.request import Request
from deployments.dispatch.admission import Receipt
from deployments.dispatch.offload import offload_if_large
from deployments.dispatch.parameters import parse_options
from deployments.machine.sockets import BACKLOG, tls_context
from deployments.monitoring.trace import GONE, Trace
from deployments.router.core import Core
from deployments.router.listeners import slow_callers
from deployments.router.protocols.native.replies import write_result
from deployments.router.protocols.tensors import reply_size

HEADER = struct.Struct(">IHI")

_LONGEST_TEXT = 1024
_MOST_IN_FLIGHT = 256
_CHUNK_BYTES = 256 * 1024
_LINGER_SECONDS = 1


class _Broken(Exception):
    """The stream can't be followed any further."""

    def __init__(self, error: TagserveError) -> None:
        self.error = error


class TcpListener:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._connections: dict[Connection, asyncio.Task[None]] = {}

    async def start(self, listening: socket.socket) -> Self:
        tls = tls_context(self._core.access.tls)
        self._server = await asyncio.start_server(self._accept, sock=listening, ssl=tls, backlog=BACKLOG)
        return self

    async def close(self) -> None:
        """Stops reading, and returns once every frame that was read has its reply."""
        self._server.close()
        for connection in self._connections:
            connection.stop_reading()
        await asyncio.gather(*self._connections.values(), return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(self._core, reader, writer)
        self._connections[connection] = task = asyncio.create_task(connection.serve())
        task.add_done_callback(lambda _: self._connections.pop(connection))


class Connection:
    def __init__(self, core: Core, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._core = core
        self._reader = reader
        self._writer = writer
        self._client = (writer.get_extra_info("peername") or [None])[0]
        self._key: bytes | None = None
        self._id = 0
        self._answering: set[asyncio.Task[None]] = set()
        self._reading = asyncio.create_task(self._read_frames())

    def stop_reading(self) -> None:
        self._reading.cancel()

    async def serve(self) -> None:
        """Answers frames. A caller may close its own side after its last one, and still read the replies."""
        closed = asyncio.create_task(self._until_closed())
        try:
            await asyncio.wait((self._reading, closed), return_when="FIRST_COMPLETED")
            while self._answering and not closed.done():
                await asyncio.wait((closed, *self._answering), return_when="FIRST_COMPLETED")
            with suppress(OSError, RuntimeError):
                async with asyncio.timeout(self._core.options.idle_timeout):
                    await self._say_goodbye()
                    await closed
        finally:
            for task in (self._reading, closed, *self._answering):
                task.cancel()
            self._writer.transport.abort()

    async def _until_closed(self) -> None:
        with suppress(OSError):
            await self._writer.wait_closed()

    async def _say_goodbye(self) -> None:
        """Closes gently: closing with bytes unread would reset the connection, and lose replies."""
        if self._writer.can_write_eof() and not self._writer.is_closing():
            self._writer.write_eof()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await self._reader.read(_CHUNK_BYTES):
                        pass
        self._writer.close()

    async def _read_frames(self) -> None:
        try:
            while header := await self._read_header():
                await self._read_frame(*HEADER.unpack(header))
                while len(self._answering) >= _MOST_IN_FLIGHT:
                    await asyncio.wait(self._answering, return_when="FIRST_COMPLETED")
                async with asyncio.timeout(self._core.options.idle_timeout):
                    await self._writer.drain()  # a caller that reads no replies gets no more
        except _Broken as broken:
            self._reply_error(self._id, broken.error)
        except OSError:
            self._writer.transport.abort()

    async def _read_header(self) -> bytes | None:
        options, self._id = self._core.options, 0
        while True:
            busy = bool(self._answering)
            try:
                async with asyncio.timeout(options.idle_timeout):
                    first = await self._reader.read(HEADER.size)
                break
            except TimeoutError:
                if not busy:
                    return None
        if len(first) in (0, HEADER.size):
            return first
        try:
            async with asyncio.timeout(options.header_timeout):
                return first + await self._reader.readexactly(HEADER.size - len(first))
        except TimeoutError:
            raise _Broken(slow_callers.slow_header(options.header_timeout)) from None
        except asyncio.IncompleteReadError:
            raise _Broken(_cut_off()) from None

    async def _read_frame(self, number: int, tag_length: int, size: int) -> None:
        core, self._id = self._core, number
        if tag_length > _LONGEST_TEXT or (not tag_length and size > _LONGEST_TEXT):
            message = f"This is no frame: its tag or key would be over {_LONGEST_TEXT} bytes."
            raise _Broken(TagserveError("bad_request", f"{message} Check the port and the byte order."))
        text = await self._read_bytes(tag_length or size)
        trace = core.monitor.begin("tcp", "frame" if tag_length else "key", self._client)
        try:
            self._key = self._key if tag_length else text
            core.access.check(self._key)
            core.dispatcher.limits.check_body(size)
        except TagserveError as error:
            trace.fail(error)
            core.monitor.end(trace)
            raise _Broken(error) from None
        if tag_length:
            await self._read_request(text.decode(errors="replace"), size, trace)
        else:
            self._reply(number, 200, b"{}")
            core.monitor.end(trace)

    async def _read_request(self, target: str, size: int, trace: Trace) -> None:
        tag, _, query = target.partition("?")
        receipt, handed_over, self._unread = None, False, size
        try:
            receipt = self._core.dispatcher.receive(unquote(tag))
            options = parse_options(dict(parse_qsl(query, keep_blank_values=True)))
            request = Request(unquote(tag), [await self._read_bytes(size, receipt)], as_json=True, **options)
            task = asyncio.create_task(self._answer(self._id, request, receipt, trace))
            self._answering.add(task)
            task.add_done_callback(lambda _: self._answered(task, receipt, trace))
            handed_over = True
        except TagserveError as error:
            trace.fail(error)
            await self._read_bytes(self._unread, keep=False)  # first, so that each frame gets one reply
            self._reply_error(self._id, error)
        except BaseException as error:
            trace.outcome = error.error.code if isinstance(error, _Broken) else GONE
            raise
        finally:
            if not handed_over:
                self._answered(None, receipt, trace)

    async def _read_bytes(self, size: int, receipt: Receipt | None = None, keep: bool = True) -> bytes:
        idle_timeout = self._core.options.idle_timeout
        chunks, due = [], time.monotonic() + idle_timeout
        while size:
            try:
                async with asyncio.timeout(due - time.monotonic()):
                    chunk = await self._reader.read(min(size, _CHUNK_BYTES))
            except TimeoutError:
                raise _Broken(slow_callers.slow_body(idle_timeout)) from None
            if not chunk:
                raise _Broken(_cut_off())
            self._unread = size = size - len(chunk)
            due = slow_callers.extended(due, len(chunk), time.monotonic(), idle_timeout)
            if receipt:
                receipt.add(len(chunk))
            if keep:
                chunks.append(chunk)
        return b"".join(chunks)

    async def _answer(self, number: int, request: Request, receipt: Receipt, trace: Trace) -> None:
        try:
            result = await self._core.dispatcher.dispatch(request, receipt)
            self._reply(number, 200, await offload_if_large(reply_size(result), write_result, result))
            with suppress(OSError):  # until then, the reply still takes its memory
                if trace.claim:
                    await asyncio.wait_for(self._writer.drain(), self._core.options.idle_timeout)
        except Exception as error:
            self._reply_error(number, trace.fail(error))

    def _answered(self, task: asyncio.Task[None] | None, receipt: Receipt | None, trace: Trace) -> None:
        if task:
            self._answering.discard(task)
            trace.outcome = GONE if task.cancelled() else trace.outcome
        if receipt:
            receipt.clear()
        self._core.monitor.end(trace)

    def _reply_error(self, number: int, error: TagserveError) -> None:
        self._reply(number, HTTP_STATUS[error.code], to_json(error.to_dict()))

    def _reply(self, number: int, status: int, body: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(HEADER.pack(number, status, len(body)) + body)


def _cut_off() -> TagserveError:
    return TagserveError("bad_request", "The frame is cut off. Send as many bytes as its header says.")
