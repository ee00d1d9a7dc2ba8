"""The Serve deployment that runs one version of a model."""

import asyncio
import logging
import os
import time
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from deployments.contract.errors import LoadError
from deployments.contract.replica import ReplicaSpec, mark_reason
from deployments.contract.request import Item
from deployments.contract.table import SUPERVISOR_DEPLOYMENT
from deployments.engines.base import EngineBroken
from deployments.machine import hardware
from deployments.machine.cards import as_reported, card_memory
from deployments.machine.devices import Device
from deployments.model import startup
from deployments.model.batching import Batcher
from deployments.model.runner import Outcome
from deployments.ray_compat import internals
from deployments.ray_compat.autoscaling import BACKLOG
from deployments.ray_compat.spreading import card_without_sibling
from deployments.snapshots.cache import Cache
from deployments.snapshots.fetch import fetch_snapshot

logger = logging.getLogger("ray.serve")  # whose file Ray's dashboard shows

_BACKLOG_FRESH_SECONDS = 2
_LEASE_RETRY_SECONDS = 1


class Model:
    async def __init__(self, spec: ReplicaSpec) -> None:  # type: ignore[misc]
        internals.keep_replica_port_on_node_address()
        self._spec = spec
        self._backlogs: dict[str, tuple[int, float]] = {}
        self._open_calls = 0
        app, cache = serve.get_replica_context().app_name, Cache()
        try:
            self._pin = cache.pin(spec.snapshot)
            supervisor = internals.new_handle(SUPERVISOR_DEPLOYMENT, spec.owner)
            card, reserved = await self._take_card(app, supervisor)
            await fetch_snapshot(cache, spec.snapshot, supervisor)
            await supervisor.shutdown_async()
            device = (
                Device.gpu(card, spec.share, card_memory(card) or spec.card_bytes) if card else Device.cpu()
            )
            device = replace(device, cores=min(device.cores, spec.threads or device.cores))
            snapshot = cache.snapshot(spec.snapshot)
            device, warning = await asyncio.to_thread(startup.take_device, snapshot, device)
            started = await asyncio.to_thread(
                startup.start, snapshot, device, spec.max_batch, spec.max_pixels
            )
        except LoadError as error:
            raise RuntimeError(mark_reason(error.message)) from None
        self._batcher = Batcher(started.runner, device.cores, started.batches_at_once, spec.wait_seconds)
        self._about = {
            "node": ray.get_runtime_context().get_node_id(),
            "address": ray.util.get_node_ip_address(),
            "cores": hardware.usable_cores(),
            "pid": os.getpid(),
            "gpu": card and as_reported(card),
            "reserved": reserved,
            "gpu_share": spec.share or None,
            "gpu_memory_limit_mb": device.memory_limit_mb,
            "device": "gpu" if device.is_gpu else "cpu",
            "engine": started.choice.engine,
            "engine_reason": started.choice.reason,
            "precision": started.choice.precision,
            "warning": warning,
        }
        place = f"GPU {card}" if device.is_gpu else "the CPU"
        logger.info("%s serves on %s with %s: %s", app, place, started.choice.engine, started.choice.reason)

    async def run(self, items: list[Item], router: str, backlog: int) -> list[Outcome]:
        self._backlogs[router] = backlog, time.monotonic()
        self._open_calls += 1
        try:
            return await self._batcher.run(items)
        except EngineBroken:
            # Only a new process gets a working card again. Routers then send its requests elsewhere.
            logger.exception("The engine is broken, so this replica ends.")
            logging.shutdown()
            os._exit(1)
        finally:
            self._open_calls -= 1

    async def check_health(self) -> None:
        if problem := await self._batcher.problem(self._spec.hang_seconds):
            raise RuntimeError(problem)

    async def record_replica_metadata(self) -> dict[str, Any]:
        return self._about

    async def record_autoscaling_stats(self) -> dict[str, float]:
        # While a slow batch runs no call brings news, and the last figure still holds.
        if not self._open_calls:
            since = time.monotonic() - _BACKLOG_FRESH_SECONDS
            self._backlogs = {key: each for key, each in self._backlogs.items() if each[1] > since}
        return {BACKLOG: sum(rows for rows, _ in self._backlogs.values())}

    async def _take_card(self, app: str, supervisor: Any) -> tuple[str | None, list[str]]:
        """Its card, and on a joined cluster those on which Ray holds a share for it."""
        spec, node = self._spec, ray.get_runtime_context().get_node_id()
        if not spec.share:
            return None, []
        if spec.embedded:
            while not (leased := await supervisor.lease_card.remote(app, os.getpid())):
                await asyncio.sleep(_LEASE_RETRY_SECONDS)
            return leased, []
        card = given = str(ray.get_gpu_ids()[0])
        await supervisor.lease_card.remote(app, os.getpid(), f"{node}/{given}")
        if spec.leaves_siblings:
            card = await asyncio.to_thread(card_without_sibling, app, spec.share, given)
        return card, sorted(f"{node}/{each}" for each in {given, card})
