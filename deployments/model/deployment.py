"""The Serve deployment that runs one version of a model."""

import asyncio
import contextvars
import logging
import os
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from deployments.contract.replica import ReplicaSpec
from deployments.contract.request import Item, MemoryRequest, Outcome
from deployments.engines.base import EngineBroken, form_name
from deployments.machine import hardware, logs
from deployments.machine.cards import as_reported, card_memory
from deployments.machine.devices import Device
from deployments.model import startup
from deployments.model.batching import Batcher
from deployments.model.replica import Replica
from deployments.ray_compat.spreading import unshared_card
from deployments.snapshots.fetch import fetch_snapshot
from deployments.snapshots.snapshot import Rechecking

logger = logging.getLogger(__name__)

_LEASE_RETRY_SECONDS = 1


class Model(Replica):
    async def __init__(self, spec: ReplicaSpec) -> None:  # type: ignore[misc]
        app = serve.get_replica_context().app_name
        with self._starting(spec) as (cache, supervisor):
            card, reserved = await self._take_card(app, supervisor)
            await fetch_snapshot(cache, spec.snapshot, supervisor)
            await supervisor.shutdown_async()
            device = (
                Device.gpu(card, spec.share, card_memory(card) or spec.card_bytes) if card else Device.cpu()
            )
            device = replace(device, cores=min(device.cores, spec.threads or device.cores))
            snapshot = cache.snapshot(spec.snapshot)
            await asyncio.to_thread(startup.take_device, snapshot, device)
            started = await asyncio.to_thread(
                startup.start, snapshot, device, spec.max_batch, spec.max_pixels
            )
        self._batcher = Batcher(started, device.cores, spec.wait_seconds)
        self._tidying = asyncio.create_task(
            self._batcher.keep_tidying(started.renew), context=contextvars.Context()
        )
        self._about |= {
            "cores": hardware.usable_cores(),
            "gpu": card and as_reported(card),
            "reserved": reserved,
            "gpu_share": spec.share or None,
            "gpu_memory_limit_mb": device.memory_limit_mb,
            "max_batch": spec.max_batch,
            "peak": started.choice.peak,
            "device": "gpu" if device.is_gpu else "cpu",
            "engine": started.choice.engine,
            "engine_reason": started.choice.reason,
            "precision": started.choice.precision,
            "warning": started.choice.warning,
        }
        if rechecking := started.choice.rechecking:
            self._about[snapshot.settings.precision] = _figures(rechecking, device)
        place = f"GPU {card}" if device.is_gpu else "the CPU"
        logging.getLogger("ray.serve").info(  # the log that Ray's dashboard opens first
            "%s v%d serves on %s with %s: %s",
            spec.tag,
            spec.version,
            place,
            started.choice.engine,
            started.choice.reason,
        )

    async def run(self, items: list[Item], router: str, backlog: int) -> list[Outcome | MemoryRequest]:
        try:
            with self._called(router, backlog):
                return await self._batcher.run(items)
        except EngineBroken:
            # Only a new process gets a working card again. Routers then send its requests elsewhere.
            logger.exception("The engine is broken, so this replica ends.")
            logs.flush()
            os._exit(1)

    async def check_health(self) -> None:
        if problem := await self._batcher.problem(self._spec.hang_seconds):
            raise RuntimeError(problem)

    async def _take_card(self, app: str, supervisor: Any) -> tuple[str | None, list[str]]:
        """Returns this replica's card, and on a joined cluster the cards where Ray holds its share."""
        spec, node = self._spec, ray.get_runtime_context().get_node_id()
        if not spec.share:
            return None, []
        if spec.embedded:
            while not (leased := await supervisor.lease_card.remote(app, os.getpid())):
                await asyncio.sleep(_LEASE_RETRY_SECONDS)
            return leased, []
        card = given = str(ray.get_gpu_ids()[0])
        await supervisor.lease_card.remote(app, os.getpid(), f"{node}/{given}")
        if spec.may_change_card:
            card = await asyncio.to_thread(unshared_card, app, spec.share, given)
        return card, sorted(f"{node}/{each}" for each in {given, card})


def _figures(rechecking: Rechecking, device: Device) -> dict[str, Any]:
    forms = [form_name(each.precision, device.is_gpu) for each in rechecking.forms]
    return rechecking.model_dump(exclude={"margins"}) | {"forms": forms, "margin": rechecking.margins[0]}
