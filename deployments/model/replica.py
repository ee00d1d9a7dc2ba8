"""What the replicas of models and of pipelines have in common."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from deployments.contract.errors import LoadError
from deployments.contract.replica import ReplicaSpec, mark_reason
from deployments.contract.settings import RECHECKED
from deployments.contract.table import SUPERVISOR_DEPLOYMENT
from deployments.machine import logs, signals
from deployments.ray_compat import internals
from deployments.ray_compat.autoscaling import BACKLOG
from deployments.snapshots.cache import Cache

_BACKLOG_FRESH_SECONDS = 2
_FINISH_SECONDS = 5


class Replica:
    @contextmanager
    def _starting(self, spec: ReplicaSpec) -> Iterator[tuple[Cache, Any]]:
        """Wraps a replica's constructor: sets the replica up, and yields the cache and the Supervisor."""
        internals.keep_replica_port_on_node_address()
        logs.start(spec.logs, model=spec.tag, version=spec.version)
        self._spec = spec
        self._backlogs: dict[str, tuple[int, float]] = {}
        self._open_calls = 0
        signals.end_on_sigterm(spec.launcher, self._finish_calls)
        signals.unshield_children()
        self._about: dict[str, Any] = {
            "node": ray.get_runtime_context().get_node_id(),
            "address": ray.util.get_node_ip_address(),
            "pid": os.getpid(),
            "device": "cpu",
            "reserved": [],
            **dict.fromkeys(("gpu", "gpu_share", "gpu_memory_limit_mb", "max_batch", "precision", "warning")),
            **dict.fromkeys(RECHECKED),
        }
        try:
            self._pin = (cache := Cache()).pin(spec.snapshot)
            yield cache, internals.new_handle(SUPERVISOR_DEPLOYMENT, spec.owner)
        except LoadError as error:
            raise RuntimeError(mark_reason(error.message)) from None

    @contextmanager
    def _called(self, router: str, backlog: int) -> Iterator[None]:
        self._backlogs[router] = backlog, time.monotonic()
        self._open_calls += 1
        try:
            yield
        finally:
            self._open_calls -= 1

    async def record_replica_metadata(self) -> dict[str, Any]:
        return self._about

    async def record_autoscaling_stats(self) -> dict[str, float]:
        # While a slow batch runs no new call reports a backlog, so the last figures are kept.
        if not self._open_calls:
            since = time.monotonic() - _BACKLOG_FRESH_SECONDS
            self._backlogs = {key: each for key, each in self._backlogs.items() if each[1] > since}
        return {BACKLOG: sum(rows for rows, _ in self._backlogs.values())}

    def _finish_calls(self) -> None:
        """Waits briefly for open calls, since more keep coming. Routers send again what is cut off."""
        until = time.monotonic() + _FINISH_SECONDS
        while self._open_calls and time.monotonic() < until:
            time.sleep(0.01)
