"""The Serve deployment that takes requests: over its own listeners, Serve's proxy and handles."""

import asyncio
import contextvars
import logging
import sys
import time
from contextlib import suppress
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from deployments.contract.access import Access
from deployments.contract.errors import TagserveError
from deployments.contract.options import LogOptions, ServerOptions, Site
from deployments.contract.replica import mark_reason
from deployments.contract.table import ROUTER_DEPLOYMENT
from deployments.dispatch.dispatcher import Dispatcher
from deployments.dispatch.links import ModelLinks, SupervisorLink
from deployments.dispatch.node_limits import own_part
from deployments.machine import logs, memory, signals
from deployments.machine.sockets import Ports, bind
from deployments.monitoring.metrics import table_metrics
from deployments.monitoring.monitor import Monitor
from deployments.monitoring.ray_metrics import RayMetrics
from deployments.monitoring.tracing import Tracing
from deployments.ray_compat import internals
from deployments.router.core import Core
from deployments.router.http.app import HttpApp
from deployments.router.listeners.grpc import GrpcListener
from deployments.router.listeners.http import HttpListener
from deployments.router.listeners.tcp import TcpListener
from deployments.router.protocols.native.handle import HandleApi
from deployments.router.protocols.open_inference.grpc import OpenInferenceGrpc
from deployments.router.protocols.tf_serving.grpc import TfServingGrpc

logger = logging.getLogger(__name__)

_FIRST_TABLE_SECONDS = 60
_EXPORT_SECONDS = 5
_DRAIN_POLL_SECONDS = 0.05
# After each of its system calls, the event loop may wait this long for a thread that writes a large reply.
_SWITCH_SECONDS = 0.0005


class Router(HandleApi):
    async def __init__(  # type: ignore[misc]
        self, options: ServerOptions, access: Access, site: Site, tracing: Tracing, supervisor: Any
    ) -> None:
        internals.keep_replica_port_on_node_address()
        logs.start(LogOptions.of(options, site))
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._closing: asyncio.Future[Any] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._listeners: list[HttpListener | GrpcListener | TcpListener] = []
        try:
            await self._start(options, access, site, tracing, supervisor)
        except TagserveError as error:
            raise RuntimeError(mark_reason(error.message)) from None
        loop = asyncio.get_running_loop()
        signals.end_on_sigterm(
            site.launcher, lambda: asyncio.run_coroutine_threadsafe(self._drain(), loop).result()
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def check_health(self) -> None:
        if self._closing:
            raise RuntimeError("The router is stopping.")
        for task in self._tasks:
            if task.done():
                raise RuntimeError(f"A loop of the router has ended: {task!r}")

    async def __del__(self) -> None:
        await self._drain()
        for task in self._tasks:
            task.cancel()

    async def _drain(self) -> None:
        self._closing = self._closing or asyncio.gather(*(each.close() for each in self._listeners))
        await self._closing
        if self._listeners:
            while any(rows for (rows,) in self._core.dispatcher.queue_depths().values()):  # from handles
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await self._core.dispatcher.capturer.flush()
            await asyncio.to_thread(self._core.monitor.flush)
        await asyncio.to_thread(logs.flush)

    async def _start(
        self, options: ServerOptions, access: Access, site: Site, tracing: Tracing, supervisor: Any
    ) -> None:
        context = serve.get_replica_context()
        may_be_exposed = access.is_local_only and not site.embedded
        if may_be_exposed and (host := await asyncio.to_thread(internals.proxy_host, context.app_name)):
            cure = "set `route_prefix: null`, or start Serve again with `http_options: {host: 127.0.0.1}`"
            access.check_listener(host, "Ray Serve's proxy", cure)
        name = context.replica_id.unique_id
        models, monitor = ModelLinks(name), Monitor(options.access_log, tracing.start())
        dispatcher = Dispatcher(own_part(options), models.send, lambda: link.report_now(), monitor.recorder)
        link: SupervisorLink = SupervisorLink(name, supervisor, dispatcher, monitor)
        self._core = core = Core(options, access, dispatcher, monitor, link, site.dashboard)
        self._app = HttpApp(core)
        for loop in (link.follow(models), self._keep_exporting(name, link)):
            self._tasks.append(asyncio.create_task(loop, context=contextvars.Context()))
        # A router that listened before it had the table would refuse what the other routers answer.
        with suppress(TimeoutError):
            await asyncio.wait_for(link.has_table.wait(), _FIRST_TABLE_SECONDS)
        if not await asyncio.to_thread(_has_other_routers, context.app_name):
            for port in filter(None, [options.grpc_port] if site.launcher else options.ports):
                bind(options.host, port, shared=False).close()
        self._ports = Ports(options.host, site.launcher)
        # In a context of their own, so that no connection inherits this call's.
        await asyncio.create_task(self._listen(), context=contextvars.Context())

    async def _listen(self) -> None:
        core = self._core
        if core.options.grpc_port:
            methods = TfServingGrpc(core).methods | OpenInferenceGrpc(core).methods
            self._listeners.append(await GrpcListener(core, methods).start())
        if core.options.tcp_port:
            self._listeners.append(await TcpListener(core).start(self._ports.listen(core.options.tcp_port)))
        # Last, so that whoever finds /readyz answering finds the other ports open.
        self._listeners.append(
            http := HttpListener(core, self._app, self._ports.listen(core.options.http_port))
        )
        self._tasks.append(http.task)

    async def _keep_exporting(self, name: str, link: SupervisorLink) -> None:
        exporter, tidier = RayMetrics(name), memory.Tidier()
        while True:
            await asyncio.sleep(_EXPORT_SECONDS)
            table = self._core.dispatcher.table
            self._core.monitor.forget_old_versions(table, time.monotonic())
            await asyncio.to_thread(tidier.tidy)
            try:
                await asyncio.to_thread(exporter.export, link.own_metrics() | table_metrics(table))
            except Exception:  # which is no reason to stop serving
                logger.exception("The metrics could not be given to Ray.")


def _has_other_routers(app: str) -> bool:
    states = serve.status().applications[app].deployments[ROUTER_DEPLOYMENT].replica_states
    return sum(states.values()) > 1
