"""The HTTP port: uvicorn, with the limits on slow and oversized callers that it lacks."""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Iterator
from typing import Any, Literal, cast

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from deployments.codecs.json_writer import to_json
from deployments.contract.errors import HTTP_STATUS, TagserveError
from deployments.contract.options import ServerOptions
from deployments.machine.sockets import BACKLOG, tls_context
from deployments.router.core import Core
from deployments.router.listeners import slow_callers

# Long enough for busy clients to be told to close, rather than find the connection gone.
_FAREWELL_SECONDS = 0.3
_SWEEP_SECONDS = 1
_HEADER_BYTES = 64 * 1024
_H2C = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class _HeadWithBody:
    """A transport that sends a reply's head with its body. uvicorn writes each, and each wakes the caller."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing, self._call_soon = transport.is_closing, asyncio.get_running_loop().call_soon

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head or not data.startswith(b"HTTP/1.1 "):
            self._transport.write(self._head + data)
            self._head = b""
        else:
            self._head = data
            self._call_soon(self._flush)  # in case no body follows

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")


class _Connection(HttpToolsProtocol):
    options: ServerOptions
    _phase: Literal["idle", "header", "body", "answering"] = "idle"
    _header_bytes = _unsent = 0
    _due = 0.0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(asyncio.Transport, _HeadWithBody(transport)))
        self._enter("idle")

    def data_received(self, data: bytes) -> None:
        before = self._phase
        if before == "idle" and b"h2c" in data[:1024] and (end := data.find(b"\r\n\r\n")) > 0:
            # Java's HTTP client offers this upgrade, after which the parser would drop the body.
            data = _H2C.sub(b"", data[: end + 2]) + data[end + 2 :]
        elif before == "body" and not self.cycle.response_complete:
            self._due = slow_callers.extended(
                self._due, len(data), time.monotonic(), self.options.idle_timeout
            )
        super().data_received(data)
        if self._phase == "header" and before != "body":
            self._header_bytes += len(data)
            if self._header_bytes > _HEADER_BYTES:
                self._refuse(TagserveError("too_large", "The header is over the limit of 64 kB. Send less."))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._enter("header")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()
        self._enter("body")

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._enter("idle" if self.cycle.response_complete else "answering")

    def on_response_complete(self) -> None:
        if self._phase == "answering" and not self.pipeline:
            self._enter("idle")
        super().on_response_complete()

    def end_if_overdue(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        working = self._phase == "answering" or self.flow.read_paused
        if unsent != self._unsent or (working and not unsent):  # its caller reads, or waits for us
            self._unsent, self._due = unsent, max(self._due, now + self.options.idle_timeout)
        elif now < self._due:
            return
        elif unsent or self.transport.is_closing():
            self.transport.abort()
        elif self._phase == "header":
            self._refuse(slow_callers.slow_header(self.options.header_timeout))
        elif self._phase == "body" and not self.cycle.response_started:
            self._refuse(slow_callers.slow_body(self.options.idle_timeout))
        else:
            self.transport.close()

    def _enter(self, phase: Literal["idle", "header", "body", "answering"]) -> None:
        allowed = self.options.header_timeout if phase == "header" else self.options.idle_timeout
        self._phase, self._due = phase, time.monotonic() + allowed

    def _refuse(self, error: TagserveError) -> None:
        body = to_json(error.to_dict())
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(
            body
        )
        if not self.transport.is_closing():
            self.transport.write(STATUS_LINE[HTTP_STATUS[error.code]] + head + body)
            self.transport.close()


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process belongs to Ray

    async def main_loop(self) -> None:
        """Replaces uvicorn's loop, which wakes ten times a second for work that is due once a second."""
        while not await self.on_tick(0):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), 1)


class HttpListener:
    def __init__(self, core: Core, app: ASGIApp, listening: socket.socket) -> None:
        self._app = app
        self._closing = False
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            http=type("Connection", (_Connection,), {"options": core.options}),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=round(core.options.idle_timeout) + 1,
        )
        config.load()
        config.ssl = tls_context(core.access.tls)
        self._server = _Uvicorn(config)
        self.task = asyncio.create_task(self._server.serve([listening]))
        self._sweeping = asyncio.create_task(self._keep_sweeping())

    async def close(self) -> None:
        """Stops accepting, and returns once every request in flight has its reply."""
        self._closing = True
        for server in getattr(self._server, "servers", []):
            server.close()
        if self._server.server_state.connections:
            await asyncio.sleep(_FAREWELL_SECONDS)
        self._server.should_exit = True
        self._server.stopping.set()
        await self.task
        self._sweeping.cancel()

    async def _keep_sweeping(self) -> None:
        """Checks all connections for timeouts at once, which costs less than timers on each request."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in list(self._server.server_state.connections):
                if isinstance(connection, _Connection):
                    with contextlib.suppress(RuntimeError, AttributeError):  # it has just closed
                        connection.end_if_overdue(now)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_or_say_farewell(message: Message) -> None:
            if self._closing and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"connection", b"close")]
            await send(message)

        await self._app(scope, receive, send_or_say_farewell)
