"""The router's own sockets. Serve's proxy would cost more than most models do."""

import asyncio
import contextlib
import contextvars
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.router.sockets import BACKLOG

_KEEP_ALIVE_SECONDS = 75
# Long enough for busy clients to be told to close, rather than find the connection gone.
_FAREWELL_SECONDS = 0.3


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process belongs to Ray


class HttpListener:
    def __init__(self, app: ASGIApp, listening: socket.socket) -> None:
        self._app = app
        self._closing = False
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = _Uvicorn(config)
        self.task = asyncio.create_task(self._server.serve([listening]), context=contextvars.Context())

    async def close(self) -> None:
        """Stops accepting, and returns once every request in flight has its reply."""
        self._closing = True
        for server in getattr(self._server, "servers", []):
            server.close()
        if self._server.server_state.connections:
            await asyncio.sleep(_FAREWELL_SECONDS)
        self._server.should_exit = True
        await self.task

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_or_say_farewell(message: Message) -> None:
            if self._closing and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"connection", b"close")]
            await send(message)

        await self._app(scope, receive, send_or_say_farewell)
