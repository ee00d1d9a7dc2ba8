"""The Serve deployment that watches the models folder and tells the routers what to route."""

import asyncio
import contextvars
import logging
import time
from contextlib import suppress

from ray import serve

from deployments import ray_private
from deployments.contract.errors import LoadError
from deployments.contract.options import ServerOptions, Site
from deployments.contract.source import TagSources
from deployments.contract.table import ROUTER_DEPLOYMENT, RouterReport, Table
from deployments.model.cache import Cache
from deployments.supervisor.apps import ServeApps
from deployments.supervisor.placement import MB
from deployments.supervisor.preparer import Preparer
from deployments.supervisor.rollout import Rollout
from deployments.supervisor.scan import Scanner
from deployments.supervisor.settling import Settler
from deployments.supervisor.store import open_store

logger = logging.getLogger(__name__)

_BUSY_STEP_SECONDS = 0.1
_QUIET_STEP_SECONDS = 1.0


class Supervisor:
    async def __init__(self, options: ServerOptions, site: Site) -> None:  # type: ignore[misc]
        ray_private.keep_replica_port_on_node_address()
        self._options = options
        self._owner = serve.get_replica_context().app_name
        self._nudged = asyncio.Event()
        self._published = asyncio.Condition()
        store = open_store(options.models)
        self._scanner = Scanner(store)
        self._preparer = Preparer(store, Cache(), options.cache_mb * MB)
        apps = ServeApps(self._owner, options, site)
        # This recovers the last table, so that routers never see an empty one after a restart.
        self._rollout = Rollout(self._owner, apps, self._preparer, self._nudged.set)
        self._table = self._rollout.records.table
        self._wanted = self._rollout.records.wanted
        self._problem: str | None = None
        self._tasks = [
            asyncio.create_task(loop, context=contextvars.Context())
            for loop in (self._keep_scanning(), self._keep_stepping())
        ]

    async def watch(self, number: int, wait: float, report: RouterReport | None = None) -> Table | None:
        """The table, as soon as it differs from the numbered one; None if it still doesn't."""
        if report:
            self._rollout.hear(report)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait), self._published:
                await self._published.wait_for(lambda: self._table.number != number)
        return self._table if self._table.number != number else None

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
        """The model apps go when our app is deleted, and stay when we are only replaced."""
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
            await asyncio.sleep(_BUSY_STEP_SECONDS)

    async def _keep_scanning(self) -> None:
        settler = Settler(self._wanted)
        wanted: dict[str, TagSources] | None
        while True:
            try:
                wanted = settler.settle(await asyncio.to_thread(self._scanner.scan), time.time())
                problem = None
            except Exception as error:  # every store has errors of its own
                cause = getattr(error, "strerror", None) or type(error).__name__
                wanted, problem = self._wanted, f"The models folder can't be read: {cause}."
            if (wanted, problem) != (self._wanted, self._problem):
                self._wanted, self._problem = wanted, problem
                self._nudged.set()
            await asyncio.sleep(self._options.poll_seconds)

    async def _keep_stepping(self) -> None:
        while True:
            self._nudged.clear()
            try:
                await self._rollout.step(self._wanted, self._problem)
            except Exception:  # such as while Serve's controller restarts
                logger.exception("A step failed, and will be tried again.")
            async with self._published:
                self._table = self._rollout.records.table
                self._published.notify_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_STEP_SECONDS if self._rollout.busy else _QUIET_STEP_SECONDS):
                    await self._nudged.wait()
