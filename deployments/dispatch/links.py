"""The router's calls through Ray: to model apps, and to the Supervisor for the table."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from ray.exceptions import RayActorError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import RayServeException

from deployments.contract.errors import TagserveError
from deployments.contract.model_config import Change
from deployments.contract.request import Item, MemoryRequest, Outcome
from deployments.contract.table import Metrics, deployment_in
from deployments.dispatch.dispatcher import Dispatcher
from deployments.dispatch.lane import AppUnavailable, ReplicaDied
from deployments.monitoring.monitor import Monitor
from deployments.ray_compat import internals

logger = logging.getLogger(__name__)

_BY_REFERENCE_BYTES = 4 * 2**20
# Groups hold only importable classes, and cloudpickle would look at each object in Python.
_PLAIN_PICKLE = {"request_serialization": "pickle", "response_serialization": "pickle"}
_WATCH_SECONDS = 1.0
_IDLE_WATCH_SECONDS = 3.0
_DRAINING_WATCH_SECONDS = 0.1
_ANSWER_WITHIN_SECONDS = 5
_METRICS_WITHIN_SECONDS = 2
_CONTROL_SECONDS = 900
_CAPTURES_SECONDS = 120


class ModelLinks:
    def __init__(self, router: str) -> None:
        self._router = router
        self._handles: dict[str, tuple[Any, Any]] = {}

    async def send(self, app: str, items: list[Item], backlog: int) -> list[Outcome | MemoryRequest]:
        if app not in self._handles:
            handle = internals.new_handle(deployment_in(app), app).options(method_name="run", **_PLAIN_PICKLE)
            self._handles[app] = internals.over_grpc(handle), handle
        large = sum(item.size for item in items) > _BY_REFERENCE_BYTES
        response = self._handles[app][large].remote(items, self._router, backlog)
        try:
            outcomes: list[Outcome | MemoryRequest] = await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except (RayServeException, TaskCancelledError) as error:
            raise AppUnavailable from error
        except RayTaskError:
            raise
        except (RayActorError, grpc.RpcError) as error:
            raise ReplicaDied from error
        return outcomes

    async def keep_only(self, apps: frozenset[str]) -> None:
        for app in self._handles.keys() - apps:
            await self._handles.pop(app)[0].shutdown_async()


@asynccontextmanager
async def _patience(seconds: float, too_late: str) -> AsyncIterator[None]:
    """Bounds a call to the Supervisor, and words its failure for a caller."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TagserveError("deadline_exceeded", too_late) from None
    except (RayActorError, RayServeException):
        raise TagserveError("unavailable", "The Supervisor is restarting. Try again shortly.") from None


class SupervisorLink:
    """Keeps the dispatcher's table current. Without a Supervisor, the last one stays in force."""

    def __init__(self, router: str, supervisor: Any, dispatcher: Dispatcher, monitor: Monitor) -> None:
        self._router = router
        self._supervisor = supervisor
        self._watch = supervisor.options(method_name="watch")
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._news = asyncio.Event()
        self._heard: dict[str, Metrics] = {}
        self.has_table = asyncio.Event()

    def report_now(self) -> None:
        self._news.set()

    def own_metrics(self) -> Metrics:
        counted = {key: list(values) for key, values in self._monitor.recorder.metrics.items()}
        return counted | self._dispatcher.queue_depths()

    async def metrics(self) -> dict[str, Metrics]:
        report = self._dispatcher.report(self._router, self.own_metrics())
        with suppress(Exception):  # the last that we heard are still worth having
            async with asyncio.timeout(_METRICS_WITHIN_SECONDS):
                self._heard = await self._supervisor.metrics.remote(report)
        return self._heard | {self._router: report.metrics}

    async def control(self, change: Change) -> None:
        await self._until_shown(self._supervisor.control.remote(change))

    async def catch_up(self) -> None:
        await self._until_shown(self._supervisor.catch_up.remote())

    async def _until_shown(self, call: Awaitable[tuple[int, TagserveError | None]]) -> None:
        async with _patience(_CONTROL_SECONDS, "The change is still under way. See /models."):
            number, error = await call
            while self._dispatcher.table.number < number:
                await asyncio.sleep(_DRAINING_WATCH_SECONDS / 10)
        if error:
            raise error

    async def captures(self, tag: str, method: str, *arguments: Any) -> Any:
        async with _patience(_CAPTURES_SECONDS, f"The `capture.to` of {tag} is slow. Try again."):
            answer = await self._supervisor.captures.remote(tag, method, *arguments)
        if isinstance(answer, TagserveError):
            raise answer
        return answer

    async def follow(self, models: ModelLinks) -> None:
        while True:
            self._news.clear()
            try:
                await self._ask(models)
            except Exception as error:
                logger.warning("The Supervisor did not answer (%s).", type(error).__name__)
                await asyncio.sleep(_DRAINING_WATCH_SECONDS)

    async def _ask(self, models: ModelLinks) -> None:
        dispatcher = self._dispatcher
        report = dispatcher.report(self._router, self.own_metrics())
        await models.keep_only(report.apps_in_use)
        routed = {route.app for entry in dispatcher.table.models.values() for route in entry.routes.values()}
        wait = _IDLE_WATCH_SECONDS if report.is_idle else _WATCH_SECONDS
        if report.apps_in_use - routed:
            wait = _DRAINING_WATCH_SECONDS
        response = self._watch.remote(report.table_number if self.has_table.is_set() else -1, wait, report)
        answer, news = asyncio.ensure_future(response), asyncio.ensure_future(self._news.wait())
        try:
            await asyncio.wait((answer, news), timeout=_ANSWER_WITHIN_SECONDS, return_when="FIRST_COMPLETED")
            if answer.done() and (table := answer.result()):
                dispatcher.update(table)
                self.has_table.set()
        finally:
            news.cancel()
            if answer.cancel():
                with suppress(Exception):
                    response.cancel()
