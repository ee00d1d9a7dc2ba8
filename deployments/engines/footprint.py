"""Measures the memory that a model takes, on this machine or on a card."""

import math

import numpy as np

from deployments.contract.manifest import Peak
from deployments.contract.signature import Signature
from deployments.engines.base import Executor
from deployments.engines.compare import probe_batch
from deployments.machine import memory
from deployments.snapshots.snapshot import Snapshot

# Enough for what grows with the input to outweigh what does not.
_ELEMENTS, _FEWEST_ELEMENTS = 1_000_000, 50_000
# Attention takes memory by the square of a sequence's length.
_LONGEST_SIDE = 2048
_ROWS_ON_A_CARD = 4


def open_axes(signature: Signature, name: str) -> list[int]:
    """Returns the axes of a numeric input that have no fixed size, apart from its batch axis."""
    spec = signature.inputs[name]
    sides = enumerate((spec.shape or ()) if spec.dtype != "string" else ())
    return [axis for axis, side in sides if side is None and (axis or not signature.rowwise)]


def bytes_per_element(executor: Executor, snapshot: Snapshot) -> float:
    """Measures the memory for each input element; 0 if the size is fixed or a larger probe fails."""
    name, signature = snapshot.manifest.default_signature, snapshot.manifest.default.signature
    inputs = next((probe.inputs for probe in snapshot.probes() if probe.signature == name), {})
    larger, added = dict(inputs), 0
    for key, array in inputs.items():
        if key in signature.required and array.size and (axes := open_axes(signature, key)):
            times = math.ceil((1 + _ELEMENTS / array.size) ** (1 / len(axes)))
            times = max(1, min(times, _LONGEST_SIDE // max(array.shape[axis] for axis in axes)))
            larger[key] = np.tile(array, [times if axis in axes else 1 for axis in range(array.ndim)])
            added += larger[key].size - array.size
    if added < _FEWEST_ELEMENTS:
        return 0
    try:
        executor.run(name, inputs)  # so that what any first call takes is not counted
        return memory.peak_rise(lambda: executor.run(name, larger)) / added
    except Exception:  # a made-up size proves nothing against the model
        return 0


def peak_on_card(executor: Executor, snapshot: Snapshot) -> Peak | None:
    """Measures the peak of two batch sizes. None if the engine can't tell, or the larger fails."""

    def peak(rows: int) -> int | None:
        inputs = probe_batch(snapshot, rows)
        for _ in range(2):  # the first call tries algorithms in all the memory that it can get
            executor.peak_bytes()
            executor.run(snapshot.manifest.default_signature, inputs)
        return executor.peak_bytes()

    try:
        one, several = peak(1), peak(_ROWS_ON_A_CARD)
    except Exception:  # the estimate then stands
        return None
    if one is None or several is None:
        return None
    row = max(0, several - one) // (_ROWS_ON_A_CARD - 1)
    return Peak(fixed_bytes=max(0, one - row), row_bytes=row)
