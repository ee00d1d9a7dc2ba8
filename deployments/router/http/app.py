"""Every HTTP protocol as one ASGI app, with what they share: keys, tracing and CORS."""

import asyncio
from typing import Protocol

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.contract.errors import TagserveError
from deployments.monitoring.trace import GONE, Trace
from deployments.router.core import Core
from deployments.router.http.exchange import key_of
from deployments.router.http.sites import refuse_other_sites
from deployments.router.protocols.native.http import NativeApi
from deployments.router.protocols.open_inference.rest import OpenInferenceRest
from deployments.router.protocols.tf_serving.rest import TfServingRest

_PART_BYTES = 2**20
_EXPOSED = (
    "x-request-id",
    "server-timing",
    "tagserve-version",
    "tagserve-digest",
    "retry-after",
    "inference-header-content-length",
)


class HttpApi(Protocol):
    def needs_key(self, path: str) -> bool: ...

    async def answer(self, http: Request, path: str) -> Response:
        """Answers a request. `path` is still percent-encoded."""

    def failure(self, error: TagserveError) -> Response: ...


class HttpApp:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._native: HttpApi = NativeApi(core)
        self._others: dict[str, HttpApi] = {"/v1/": TfServingRest(core), "/v2/": OpenInferenceRest(core)}
        self._app: ASGIApp = self._serve
        if origins := core.options.cors_origin:
            self._app = CORSMiddleware(
                self._serve, origins, ("GET", "POST"), ("*",), allow_credentials=True, expose_headers=_EXPOSED
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._app(scope, receive, send)
        elif scope["type"] == "lifespan":  # which Serve runs for its proxy
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        core, http = self._core, Request(scope, receive)
        path = scope["raw_path"].decode("latin-1").removeprefix(scope.get("root_path", "")) or "/"
        api = self._others.get(f"{path}/"[:4].lower(), self._native)
        client, headers = (scope.get("client") or [None])[0], dict(scope["headers"])
        trace = core.monitor.begin(
            "http", f"{scope['method']} {path}", client, headers.get(b"x-request-id"), headers
        )
        try:
            if core.access.is_local_only:
                refuse_other_sites(
                    client, headers.get(b"host"), headers.get(b"origin"), core.options.cors_origin
                )
            elif core.access.api_keys and api.needs_key(path):
                core.access.check(key_of(http))
            reply = await api.answer(http, path)
        except ClientDisconnect:
            trace.outcome, reply = GONE, Response(status_code=499)
        except Exception as error:
            reply = api.failure(trace.fail(error))
        except asyncio.CancelledError:
            trace.release()
            raise
        start: Message = {
            "type": "http.response.start",
            "status": reply.status_code,
            "headers": _headers(reply, trace),
        }
        claim, trace.claim = trace.claim, None
        core.monitor.end(trace)
        try:
            if claim:  # a slow reader then holds no more than its body
                claim.shrink_to(len(reply.body))
            await send(start)
            await _send_body(bytes(reply.body), send)
        finally:
            if claim:
                claim.release()


async def _send_body(body: bytes, send: Send) -> None:
    """Sends a body in parts, so that each waits for the caller to read and none is slow to encrypt."""
    for end in range(_PART_BYTES, len(body) + _PART_BYTES + (not body), _PART_BYTES):
        more = end < len(body)
        await send({"type": "http.response.body", "body": body[end - _PART_BYTES : end], "more_body": more})
        if more:
            await asyncio.sleep(0)


def _headers(reply: Response, trace: Trace) -> list[tuple[bytes, bytes]]:
    headers = [
        *reply.raw_headers,
        (b"x-request-id", trace.id.encode()),
        (b"server-timing", trace.server_timing().encode()),
        (b"x-content-type-options", b"nosniff"),
    ]
    if result := trace.result:
        headers.append((b"tagserve-version", b"%d" % result.version))
        if result.digest:  # a pipeline has none
            headers.append((b"tagserve-digest", result.digest.encode()))
    return headers
