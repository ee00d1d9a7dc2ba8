"""Times executors against each other, on a machine that may be busy with other work."""

import math
import time
from dataclasses import dataclass

import numpy as np

from deployments.contract.signature import Tensors
from deployments.engines.base import Executor
from deployments.engines.compare import probe_batch
from deployments.machine.devices import Device
from deployments.snapshots.snapshot import Snapshot

_TURN_SECONDS, _MOST_SECONDS = 0.02, 10
_LEAST_ROUNDS = 5
# What a call costs around the engine, beside which smaller differences don't matter.
_CALL_SECONDS = 0.0005
_STANDARD_ERRORS = 3
_HARMLESS_LOSS = 1.05


@dataclass(frozen=True)
class Timing:
    winner: int
    seconds: np.ndarray
    """Each executor's time for a call."""
    is_clear: bool
    """Whether the noise is too small to hide a better option."""


def time_in_turns(
    executors: list[Executor], options: np.ndarray, snapshot: Snapshot, device: Device, rows: int
) -> Timing:
    """Finds the cheapest option. Each is a row of `options`, with a weight for each executor's time."""
    name, inputs = snapshot.manifest.default_signature, probe_batch(snapshot, rows)
    rounds, deadline = [], time.monotonic() + _MOST_SECONDS
    while True:
        rounds.append([seconds_a_call(each, name, inputs, device) for each in executors])
        if len(rounds) >= _LEAST_ROUNDS:
            timing = judge(np.array(rounds), options)
            if timing.is_clear or time.monotonic() > deadline:
                return timing


def judge(rounds: np.ndarray, options: np.ndarray) -> Timing:
    """Compares the options within each round, so that a drift in the machine's speed cancels."""
    costs = np.log((rounds + _CALL_SECONDS) @ options.T)
    winner = int(costs.mean(axis=0).argmin())
    leads = costs - costs[:, [winner]]
    least = leads.mean(axis=0) - _STANDARD_ERRORS * leads.std(axis=0, ddof=1) / math.sqrt(len(rounds))
    return Timing(winner, np.median(rounds, axis=0), bool(least.min() > -math.log(_HARMLESS_LOSS)))


def seconds_a_call(executor: Executor, signature: str, inputs: Tensors, device: Device) -> float:
    """Times a warm executor. On a CPU that is this process's CPU time, which waiting does not add to."""
    clock = time.perf_counter if device.is_gpu else time.process_time
    start, until, calls = clock(), time.monotonic() + _TURN_SECONDS, 0
    while not calls or time.monotonic() < until:
        executor.run(signature, inputs)
        calls += 1
    return (clock() - start) / calls
