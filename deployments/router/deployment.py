"""The Serve deployment that takes requests: over its own listeners, Serve's proxy and handles."""

import asyncio
import contextvars
import logging
import time
from contextlib import suppress
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from deployments.contract.access import Access
from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions, Site
from deployments.contract.replica import mark_reason
from deployments.contract.table import ROUTER_DEPLOYMENT
from deployments.ray_compat import internals
from deployments.router.core import Core
from deployments.router.dispatch import Dispatcher
from deployments.router.handle import HandleApi
from deployments.router.http.app import HttpApp
from deployments.router.links import ModelLinks, SupervisorLink
from deployments.router.listeners.grpc import GrpcListener
from deployments.router.listeners.http import HttpListener
from deployments.router.listeners.sockets import bind
from deployments.router.listeners.tcp import TcpListener
from deployments.router.monitoring.metrics import table_figures
from deployments.router.monitoring.monitor import Monitor
from deployments.router.monitoring.ray_metrics import RayMetrics
from deployments.router.open_inference.grpc import OpenInferenceGrpc
from deployments.router.tf_serving.grpc import TfServingGrpc

logger = logging.getLogger(__name__)

_FIRST_TABLE_SECONDS = 60
_EXPORT_SECONDS = 5


class Router(HandleApi):
    async def __init__(self, options: ServerOptions, access: Access, site: Site, supervisor: Any) -> None:  # type: ignore[misc]
        internals.keep_replica_port_on_node_address()
        self._tasks: list[asyncio.Task[None]] = []
        self._listeners: list[HttpListener | GrpcListener | TcpListener] = []
        try:
            await self._start(options, access, site, supervisor)
        except TagserveError as error:
            raise RuntimeError(mark_reason(error.message)) from None

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                raise RuntimeError(f"A loop of the router has ended: {task!r}")

    async def __del__(self) -> None:
        await asyncio.gather(*(listener.close() for listener in self._listeners))
        for task in self._tasks:
            task.cancel()

    async def _start(self, options: ServerOptions, access: Access, site: Site, supervisor: Any) -> None:
        context = serve.get_replica_context()
        name = context.replica_id.unique_id
        models, monitor = ModelLinks(name), Monitor(options.access_log)
        dispatcher = Dispatcher(options, models.send, lambda: link.report_now())
        link: SupervisorLink = SupervisorLink(name, supervisor, dispatcher, monitor)
        self._core = core = Core(options, access, dispatcher, monitor, link, site.dashboard)
        self._app = HttpApp(core)
        for loop in (link.follow(models), self._keep_exporting(name, link)):
            self._tasks.append(asyncio.create_task(loop, context=contextvars.Context()))
        # A router that listened before it had the table would refuse what its siblings answer.
        with suppress(TimeoutError):
            await asyncio.wait_for(link.has_table.wait(), _FIRST_TABLE_SECONDS)
        if not await asyncio.to_thread(_has_siblings, context.app_name):
            for port in options.ports:
                bind(options.host, port, shared=False).close()
        # In a context of their own, so that no connection inherits this call's.
        await asyncio.create_task(self._listen(), context=contextvars.Context())

    async def _listen(self) -> None:
        core = self._core
        if core.options.grpc_port:
            methods = TfServingGrpc(core).methods | OpenInferenceGrpc(core).methods
            self._listeners.append(await GrpcListener(core, methods).start())
        if core.options.tcp_port:
            self._listeners.append(await TcpListener(core).start())
        # Last, so that whoever finds /readyz answering finds the other ports open.
        self._listeners.append(http := HttpListener(core, self._app))
        self._tasks.append(http.task)

    async def _keep_exporting(self, name: str, link: SupervisorLink) -> None:
        metrics = RayMetrics(name)
        while True:
            await asyncio.sleep(_EXPORT_SECONDS)
            table = self._core.dispatcher.table
            self._core.monitor.forget_old_versions(table, time.monotonic())
            try:
                await asyncio.to_thread(metrics.export, link.own_figures() | table_figures(table))
            except Exception:  # which is no reason to stop serving
                logger.exception("The figures could not be given to Ray.")


def _has_siblings(app: str) -> bool:
    states = serve.status().applications[app].deployments[ROUTER_DEPLOYMENT].replica_states
    return sum(states.values()) > 1
