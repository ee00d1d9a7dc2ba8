"""The Serve deployment that runs one version of a pipeline. To the Supervisor it is also one more router."""

import asyncio
import contextvars
import time

from ray import serve

from deployments.contract.options import ServerOptions
from deployments.contract.replica import ReplicaSpec
from deployments.contract.request import Item, MemoryRequest, Outcome, Retired
from deployments.dispatch.dispatcher import Dispatcher
from deployments.dispatch.links import ModelLinks, SupervisorLink
from deployments.machine import memory
from deployments.machine.devices import Device
from deployments.model.replica import Replica
from deployments.monitoring.monitor import Monitor
from deployments.pipeline.calls import for_steps
from deployments.pipeline.runner import PipelineRunner
from deployments.snapshots.fetch import fetch_snapshot

_TIDY_SECONDS = 5


class Pipeline(Replica):
    async def __init__(self, spec: ReplicaSpec, options: ServerOptions) -> None:  # type: ignore[misc]
        name = serve.get_replica_context().replica_id.unique_id
        with self._starting(spec) as (cache, supervisor):
            await fetch_snapshot(cache, spec.snapshot, supervisor)
            snapshot, device = cache.snapshot(spec.snapshot), Device.cpu()
            models, monitor = ModelLinks(name), Monitor()
            dispatcher = Dispatcher(
                for_steps(options), models.send, lambda: link.report_now(), monitor.recorder
            )
            link: SupervisorLink = SupervisorLink(name, supervisor, dispatcher, monitor)
            self._tasks = [
                asyncio.create_task(loop, context=contextvars.Context())
                for loop in (link.follow(models), _keep_tidying(dispatcher, monitor))
            ]
            self._runner = await asyncio.to_thread(
                PipelineRunner, spec.tag, snapshot, dispatcher, monitor, device.cores, spec.max_pixels
            )
            await link.has_table.wait()
            await self._runner.check_examples()
        choice = snapshot.choice(device)
        self._about |= {"engine": choice.engine, "engine_reason": choice.reason}

    async def run(
        self, items: list[Item], router: str, backlog: int
    ) -> list[Outcome | MemoryRequest | Retired]:
        with self._called(router, backlog):
            return [await self._runner.run(item) for item in items]

    async def check_health(self) -> None:
        if self._runner.threads.hangs(self._spec.hang_seconds):
            raise RuntimeError(f"A step has not returned for {self._spec.hang_seconds:g} s.")
        if any(task.done() for task in self._tasks):
            raise RuntimeError("A loop of the pipeline has ended.")


async def _keep_tidying(dispatcher: Dispatcher, monitor: Monitor) -> None:
    tidier = memory.Tidier()
    while True:
        await asyncio.sleep(_TIDY_SECONDS)
        monitor.forget_old_versions(dispatcher.table, time.monotonic())
        await asyncio.to_thread(tidier.tidy)
