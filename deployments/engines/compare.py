"""Compares executors: whether their answers are the same, and how fast they are."""

import time

import numpy as np

from deployments.contract.settings import Precision
from deployments.contract.signature import Tensors
from deployments.contract.tensors import join_rows
from deployments.engines.base import Executor
from deployments.snapshots.snapshot import Snapshot

# As fractions of an output's largest value.
_TOLERANCES: dict[Precision, float] = {"full": 1e-4, "reduced": 0.15}
# A card sums in another order than the CPU that made the probes.
_LEAST_ON_A_CARD = 1e-3


def tolerance_for(precision: Precision, on_gpu: bool) -> float:
    return max(_TOLERANCES[precision], _LEAST_ON_A_CARD if on_gpu else 0)


def difference(got: Tensors, expected: Tensors, tolerance: float = _TOLERANCES["full"]) -> str | None:
    """Returns how two sets of outputs differ, or None if they agree."""
    for name, want in expected.items():
        have = got[name]
        if have.shape != want.shape:
            return f"{name!r} has shape {list(have.shape)} instead of {list(want.shape)}"
        if want.dtype.kind != "f":
            # Where arithmetic may differ, so may a few of a mask's pixels on which two classes tie.
            if np.count_nonzero(have != want) > (0.01 * want.size if tolerance > _TOLERANCES["full"] else 0):
                return f"{name!r} has other values"
            continue
        peak = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        allowed = max(tolerance, 10 * float(np.finfo(want.dtype).eps)) * peak + 1e-7
        if not np.allclose(have, want, rtol=0, atol=allowed, equal_nan=True):
            worst = float(np.nan_to_num(np.abs(have - want), nan=np.inf).max())
            return f"{name!r} is off by {worst:.2g} on values of up to {peak:.2g}"
    return None


def best_seconds(executors: list[Executor], snapshot: Snapshot, rows: int, budget: float) -> list[float]:
    """Times executors in alternation, and returns each one's best time, which other work disturbs least."""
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
