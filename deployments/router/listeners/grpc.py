"""The gRPC port: keys, errors, tracing and health checks, for whatever methods the protocols have."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self

import grpc

from deployments.contract import protos
from deployments.contract.access import presented_key
from deployments.contract.errors import TagserveError
from deployments.contract.options import host_and_port
from deployments.contract.protos import Message
from deployments.dispatch.offload import offload_if_large
from deployments.machine.sockets import bind
from deployments.monitoring.trace import GONE
from deployments.router.core import Core
from deployments.router.protocols.tensors import reply_size

STATUS = {
    "unauthenticated": "UNAUTHENTICATED",
    "forbidden": "PERMISSION_DENIED",
    "unknown_model": "NOT_FOUND",
    "unknown_version": "NOT_FOUND",
    "unknown_preprocessing": "FAILED_PRECONDITION",
    "unsupported": "UNIMPLEMENTED",
    "overloaded": "UNAVAILABLE",
    "not_ready": "UNAVAILABLE",
    "load_failed": "UNAVAILABLE",
    "unavailable": "UNAVAILABLE",
    "deadline_exceeded": "DEADLINE_EXCEEDED",
    "model_error": "INTERNAL",
    "internal": "INTERNAL",
}
"""By error code. Any other is INVALID_ARGUMENT."""

_LONGEST_DETAILS = 1024
_WATCH_SECONDS = 0.5
_HEALTH = "/grpc.health.v1.Health/"
_HEALTH_NAMES = ("", "PredictionService", "ModelService", "GRPCInferenceService")


@dataclass(frozen=True)
class Call:
    key: bytes | None
    timeout: float | None
    size: int


@dataclass(frozen=True)
class Method:
    takes: Any
    answer: Callable[[Message, Call], Awaitable[Message]]
    status: dict[str, str] | None = None
    """Where its protocol differs from `STATUS`."""
    needs_key: bool = True
    in_stream: Callable[[Message | TagserveError, Message | None], Message] | None = None
    """For a method that streams both ways: wraps each answer or error, given its request if that was read."""


class GrpcListener(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, core: Core, methods: dict[str, Method]) -> None:
        self._core = core
        self._closing = False
        self._methods = methods | {
            f"{_HEALTH}Check": Method(protos.health.Request, self._check, needs_key=False)
        }
        self._handlers = {path: self._handler(path, method) for path, method in self._methods.items()}

    async def start(self) -> Self:
        options, tls = self._core.options, self._core.access.tls
        self._server = grpc.aio.server(
            handlers=[self],
            options=[
                (
                    "grpc.max_receive_message_length",
                    int(min(2**31 - 1, self._core.dispatcher.limits.body_bytes)),
                ),
                ("grpc.max_send_message_length", -1),
                ("grpc.max_connection_idle_ms", int(options.idle_timeout * 1000)),
                ("grpc.server_handshake_timeout_ms", int(options.header_timeout * 1000)),
                # gRPC would otherwise cancel calls at random once 1,000 wait to be picked up.
                ("grpc.server.max_pending_requests", 50_000),
                ("grpc.server.max_pending_requests_hard_limit", 100_000),
            ],
        )
        with bind(options.host, options.grpc_port, shared=True) as probe:  # for its clear errors
            address = host_and_port(*probe.getsockname()[:2])
        if tls:
            self._server.add_secure_port(address, grpc.ssl_server_credentials([(tls.key, tls.certificate)]))
        else:
            self._server.add_insecure_port(address)
        await self._server.start()
        return self

    async def close(self) -> None:
        self._closing = True
        await self._server.stop(self._core.options.timeout)

    def service(self, details: Any) -> Any:
        """Finds a call's handler. gRPC asks before it reads the message, so a stranger's is never read."""
        if details.method == f"{_HEALTH}Watch":
            return grpc.unary_stream_rpc_method_handler(self._watch)
        method = self._methods.get(details.method)
        if method and method.needs_key and self._core.access.api_keys:
            try:
                self._core.access.check(_key(_metadata(details.invocation_metadata)))
            except TagserveError as error:
                return self._refusal(details.method, error)
        return self._handlers.get(details.method)

    def _handler(self, path: str, method: Method) -> Any:
        async def unary(data: bytes, context: Any) -> bytes:
            outcome = await self._run(path, method, data, context)
            if isinstance(outcome, TagserveError):
                await _abort(context, outcome, method.status)
            return outcome  # type: ignore[return-value]

        async def stream(requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
            async for data in requests:
                yield await self._run(path, method, data, context)  # type: ignore[misc]
                if self._closing:
                    await _abort(context, TagserveError("unavailable", "The server is stopping."))

        if method.in_stream:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    async def _run(self, path: str, method: Method, data: bytes, context: Any) -> bytes | TagserveError:
        """Answers one message. In a stream, an error is a reply like any other."""
        metadata, monitor = _metadata(context.invocation_metadata()), self._core.monitor
        client = context.peer() if self._core.options.access_log else None
        trace = monitor.begin("grpc", path, client, metadata.get("x-request-id"), metadata)
        left, request = context.time_remaining(), None
        try:
            call = Call(
                _key(metadata), max(left, 1e-6) if left is not None and left < 1e8 else None, len(data)
            )
            request = await offload_if_large(len(data), protos.parse, method.takes, data)
            reply = await method.answer(request, call)
            size = reply_size(trace.result) if trace.result else 0
            return await offload_if_large(size, _serialized, method, reply, request)
        except asyncio.CancelledError:
            trace.outcome = GONE
            raise
        except Exception as error:
            failure = trace.fail(error)
            return _serialized(method, failure, request) if method.in_stream else failure
        finally:
            context.set_trailing_metadata(
                (("x-request-id", trace.id), ("server-timing", trace.server_timing()))
            )
            monitor.end(trace)

    def _refusal(self, path: str, error: TagserveError) -> Any:
        async def refuse(requests: Any, context: Any) -> None:
            trace = self._core.monitor.begin("grpc", path, context.peer())
            trace.fail(error)
            self._core.monitor.end(trace)
            await _abort(context, error)

        return grpc.stream_unary_rpc_method_handler(refuse)

    def _health(self, service: str) -> str:
        if service.rpartition(".")[2] not in _HEALTH_NAMES:
            return "SERVICE_UNKNOWN"
        return "SERVING" if self._core.dispatcher.table.ready and not self._closing else "NOT_SERVING"

    async def _check(self, request: Message, call: Call) -> Message:
        if (status := self._health(request.service)) == "SERVICE_UNKNOWN":
            raise TagserveError("unknown_model", "There is no such service. Leave its name empty.")
        return protos.health.Response(status=status)

    async def _watch(self, data: bytes, context: Any) -> AsyncIterator[bytes]:
        try:
            service, said = protos.parse(protos.health.Request, data).service, None
        except TagserveError as error:
            await _abort(context, error)
        while True:
            if (status := self._health(service)) != said:
                yield protos.health.Response(status=(said := status)).SerializeToString()
            if self._closing:
                return
            await asyncio.sleep(_WATCH_SECONDS)


def _serialized(method: Method, outcome: Any, request: Message | None) -> bytes:
    data: bytes = (method.in_stream(outcome, request) if method.in_stream else outcome).SerializeToString()
    return data


def _metadata(pairs: Any) -> dict[str, bytes]:
    return {name: value.encode() for name, value in pairs or () if isinstance(value, str)}


def _key(metadata: dict[str, bytes]) -> bytes | None:
    return presented_key(metadata.get("authorization"), metadata.get("x-api-key"))


async def _abort(context: Any, error: TagserveError, own: dict[str, str] | None = None) -> None:
    status = (own or {}).get(error.code) or STATUS.get(error.code, "INVALID_ARGUMENT")
    details = error.message.encode(errors="backslashreplace")
    cut = details[:_LONGEST_DETAILS].decode(errors="ignore") + "...TRUNCATED" * (
        len(details) > _LONGEST_DETAILS
    )
    await context.abort(grpc.StatusCode[status], cut)
