"""Times executors against one another."""

import time

from deployments.contract.tensors import join_rows
from deployments.engines.base import Executor
from deployments.snapshots.snapshot import Snapshot


def best_seconds(executors: list[Executor], snapshot: Snapshot, rows: int, budget: float) -> list[float]:
    """Each one's best of several alternating calls, which is the figure that other work disturbs least."""
    name = snapshot.manifest.default_signature
    row = next(probe.inputs for probe in snapshot.probes() if probe.signature == name)
    inputs = join_rows([row] * rows) if snapshot.manifest.default.signature.batchable else row

    def timed(executor: Executor) -> float:
        start = time.perf_counter()
        executor.run(name, inputs)
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 30 and sum(map(sum, rounds[1:])) < budget):
        rounds.append(list(map(timed, executors)))
    return [min(times) for times in zip(*rounds, strict=True)]
