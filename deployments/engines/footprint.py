"""Measures the memory that a model of open size takes, for each element of its input."""

import math

import numpy as np

from deployments.contract.signature import Signature
from deployments.engines.base import Executor
from deployments.machine import memory
from deployments.snapshots.snapshot import Snapshot

# Enough for what grows with the input to outweigh what does not.
_ELEMENTS, _FEWEST_ELEMENTS = 1_000_000, 50_000
# Attention takes memory by the square of a sequence's length.
_LONGEST_SIDE = 2048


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
