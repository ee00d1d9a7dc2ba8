"""The Serve deployment that watches the models folder and tells the routers what to route."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray import serve

from deployments.captures.curators import Curators
from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.model_config import Change
from deployments.contract.options import LogOptions, ServerOptions, Site
from deployments.contract.states import FAILED, ON_ITS_WAY
from deployments.contract.table import ROUTER_DEPLOYMENT, Metrics, RouterReport, Table, VersionStatus
from deployments.machine import logs, signals
from deployments.placement.hardware import MB
from deployments.prepare.pool import Preparer
from deployments.ray_compat import internals
from deployments.ray_compat.controller_interval import ControllerInterval
from deployments.ray_compat.tuning import set_controller_interval
from deployments.snapshots.cache import Cache
from deployments.sources.catalog import Catalog
from deployments.sources.verdicts import Verdicts
from deployments.sources.watcher import Watcher
from deployments.supervisor.apps import ServeApps
from deployments.supervisor.rollout import Rollout
from deployments.supervisor.scoring import Scorer

logger = logging.getLogger(__name__)

_BUSY_ROUND_SECONDS = 0.1
_QUIET_ROUND_SECONDS = 1.0
_IDLE_ROUND_SECONDS = 3.0
_ROUTERS_FOLLOW_SECONDS = 4


class Supervisor:
    async def __init__(self, options: ServerOptions, site: Site) -> None:  # type: ignore[misc]
        internals.keep_replica_port_on_node_address()
        logs.start(LogOptions.of(options, site))
        signals.end_on_sigterm(site.launcher)
        self._owner = serve.get_replica_context().app_name
        self._nudged = asyncio.Event()
        self._published = asyncio.Condition()
        self._preparer = Preparer(Cache(), options.cache_mb * MB)
        nudge, verdicts = self._nudged.set, Verdicts(Cache().folder)
        self._scorer, apps = Scorer(options, nudge), ServeApps(self._owner, options, site)
        level = logging.DEBUG if site.launcher else logging.WARNING  # of failures, which a launcher logs
        # This recovers the last table, so that routers never see an empty one after a restart.
        self._rollout = Rollout(self._owner, apps, self._preparer, verdicts, self._scorer, nudge, level)
        records = self._rollout.records
        self._table, self._rounds = records.table, 0
        interval = ControllerInterval(set_controller_interval) if site.embedded else None
        catalog = Catalog(options, records.control)
        self._watcher = Watcher(catalog, records.wanted, nudge, level)
        self._curators = Curators()
        self._tasks = [
            asyncio.create_task(loop, context=contextvars.Context())
            for loop in (self._watcher.keep_scanning(), self._keep_reconciling(interval))
        ]

    async def watch(self, number: int, wait: float, report: RouterReport | None = None) -> Table | None:
        """Returns the table as soon as it differs from the numbered one, or None after `wait`."""
        if report:
            self._rollout.record_report(report)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait), self._published:
                await self._published.wait_for(lambda: self._table.number != number)
        return self._table if self._table.number != number else None

    async def watch_routed(self, number: int, wait: float) -> Table | None:
        """Returns a new table as `watch` does, but only once the routers have it too."""
        if table := await self.watch(number, wait):
            await self._routed(table.number)
        return table

    async def _routed(self, number: int) -> int:
        """Waits for every router to have that table, since a caller's next request may reach any."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROUTERS_FOLLOW_SECONDS):
                while any(each.table_number < number for each in self._rollout.live_reports(time.time())):
                    await asyncio.sleep(_BUSY_ROUND_SECONDS / 10)
        return number

    async def metrics(self, report: RouterReport) -> dict[str, Metrics]:
        """Returns each router's metrics, as of its last report.

        The asker's own is kept too, or a counter would fall when the next scrape reaches another router.
        """
        self._rollout.record_report(report)
        return {each.router: each.metrics for each in self._rollout.live_reports(time.time())}

    async def control(self, change: Change) -> tuple[int, TagserveError | None]:
        """Returns once the change has taken effect or failed, with the number of the table that shows it."""
        try:
            tags = await self._watcher.apply(change)
        except TagserveError as error:
            return self._table.number, error

        def statuses() -> list[tuple[str, VersionStatus]]:
            models = self._table.models
            return [(tag, each) for tag in sorted(tags & models.keys()) for each in models[tag].versions]

        await self._next_round(lambda: not any(each.state in ON_ITS_WAY for _, each in statuses()))
        failed = [f"{tag} v{each.version}: {each.reason}" for tag, each in statuses() if each.state in FAILED]
        return await self._routed(self._table.number), LoadError(" ".join(failed)) if failed else None

    async def catch_up(self) -> tuple[int, None]:
        """Waits for a table that shows what is in the folder now, and returns its number."""
        await asyncio.gather(self._watcher.catch_up(), self._scorer.look_again())
        await self._next_round(lambda: True)
        return await self._routed(self._table.number), None

    async def _next_round(self, condition: Callable[[], bool]) -> None:
        enough = self._rounds + 2  # the round under way may have begun before the change
        async with self._published:
            while self._rounds < enough or not condition():
                if self._rounds < enough:
                    self._nudged.set()
                await self._published.wait()

    async def captures(self, tag: str, method: str, *arguments: Any) -> Any:
        return await self._curators.call(tag, method, *arguments)

    async def lease_card(self, app: str, pid: int, given: str | None = None) -> str | None:
        return await self._rollout.lease(app, pid, given)

    async def snapshot_files(self, key: str) -> dict[str, int]:
        for revision in self._rollout.records.revisions.values():
            if revision.snapshot == key:
                return await self._preparer.files(key, revision.source)
        raise LoadError("This version has been retired.")

    async def snapshot_chunk(self, key: str, name: str, offset: int) -> bytes:
        return await asyncio.to_thread(self._preparer.chunk, key, name, offset)

    async def check_health(self) -> None:
        if any(task.done() for task in self._tasks):
            raise RuntimeError("A loop of the Supervisor has ended.")

    async def __del__(self) -> None:
        """Deletes the model apps when our app is deleted. They stay when we are only replaced."""
        for task in getattr(self, "_tasks", []):
            task.cancel()
        while hasattr(self, "_tasks"):
            app = (await asyncio.to_thread(serve.status)).applications.get(self._owner)
            if app and app.status != "DELETING":
                return
            router = app.deployments.get(ROUTER_DEPLOYMENT) if app else None
            if not (router and router.replica_states):  # until then, requests are being finished
                await self._rollout.delete_everything()
                return
            await asyncio.sleep(_BUSY_ROUND_SECONDS)

    async def _keep_reconciling(self, interval: ControllerInterval | None) -> None:
        rollout = self._rollout
        while True:
            self._nudged.clear()
            try:
                await rollout.reconcile(self._watcher.wanted, self._watcher.problem)
                reports = rollout.live_reports(time.time())
                self._curators.follow(rollout.records.wanted or {}, rollout.records.table, reports)
                if interval:
                    interval.follow(rollout.records.table, rollout.busy, self._is_idle(), time.monotonic())
            except Exception:  # such as while Serve's controller restarts
                logger.exception("A round of the control loop failed, and will be tried again.")
            async with self._published:
                self._table, self._rounds = rollout.records.table, self._rounds + 1
                self._published.notify_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds_to_next_round()):
                    await self._nudged.wait()

    def _seconds_to_next_round(self) -> float:
        if self._rollout.busy:
            return _BUSY_ROUND_SECONDS
        return _IDLE_ROUND_SECONDS if self._is_idle() else _QUIET_ROUND_SECONDS

    def _is_idle(self) -> bool:
        reports = self._rollout.live_reports(time.time())
        return bool(reports) and all(report.is_idle for report in reports)
