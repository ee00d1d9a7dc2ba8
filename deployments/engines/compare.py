"""Compares executors: whether their answers are the same, and how fast they are."""

import numpy as np

from deployments.contract.manifest import Endpoint
from deployments.contract.settings import Precision
from deployments.contract.signature import Tensors
from deployments.contract.tensors import in_parts, join_rows
from deployments.engines.base import Executor
from deployments.snapshots.snapshot import Snapshot

# As fractions of an output's largest value.
_TOLERANCES: dict[Precision, float] = {"full": 1e-4, "reduced": 0.15}
# A card sums in another order than the CPU that made the probes.
_LEAST_ON_A_CARD = 1e-3
# A near tie can also decide which of two overlapping boxes is kept, or which is the last in a list.
_MOST_RESULTS_REPLACED = 0.1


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
        if not np.allclose(have, want, rtol=0, atol=_allowed(want, tolerance), equal_nan=True):
            worst = float(np.nan_to_num(np.abs(have - want), nan=np.inf).max())
            return f"{name!r} is off by {worst:.2g} on values of up to {_largest(want):.2g}"
    return None


def probe_difference(
    executor: Executor, snapshot: Snapshot, precision: Precision, on_gpu: bool
) -> str | None:
    """Runs every probe, and returns how an answer differs from the stored one, or None if all agree."""
    tolerance, found = tolerance_for(precision, on_gpu), None
    for probe in snapshot.probes():
        got = executor.run(probe.signature, probe.inputs)
        endpoint = snapshot.manifest.endpoints[probe.signature]
        how = difference(got, probe.outputs, tolerance)
        if how and not (on_gpu and agree_but_for_ties(got, probe.outputs, endpoint, tolerance)):
            found = found or how
    return found


def agree_but_for_ties(got: Tensors, expected: Tensors, endpoint: Endpoint, tolerance: float) -> bool:
    """Whether outputs differ only as near ties make a model's ranked results differ."""
    signature, count = endpoint.signature, endpoint.readout.count
    if not signature.ranked or any(
        got[n].shape != want.shape or not want.size for n, want in expected.items()
    ):
        return False
    if count and np.allclose(got[count], expected[count], rtol=_MOST_RESULTS_REPLACED):
        got = got | {count: expected[count]}
    rows = (in_parts(each, 1) if signature.batchable else [each] for each in (got, expected))
    return all(_lists_agree(have, want, tolerance) for have, want in zip(*rows, strict=True))


def _lists_agree(got: Tensors, expected: Tensors, tolerance: float) -> bool:
    """Compares one image's outputs. Those of one length are the columns of one list of results."""
    lengths = {name: next((side for side in want.shape if side > 1), 1) for name, want in expected.items()}
    differing = {lengths[name] for name, want in expected.items() if difference(got, {name: want}, tolerance)}
    for length in differing:
        allowed = {
            name: _allowed(want, tolerance) for name, want in expected.items() if lengths[name] == length
        }
        have, want = (
            np.hstack([each[name].reshape(length, -1) / allowed[name] for name in allowed])
            for each in (got, expected)
        )
        # While both are sorted by one score, only results that tie in it can have changed places.
        is_sorted = (_falls(have) & _falls(want)).any()
        if not (
            is_sorted and np.isfinite(have).all() and _mostly_among(have, want) and _mostly_among(want, have)
        ):
            return False
    return True


def _falls(columns: np.ndarray) -> np.ndarray:
    return np.asarray((np.diff(columns, axis=0) <= 0).all(axis=0) & (columns[0] > columns[-1]))


def _mostly_among(rows: np.ndarray, others: np.ndarray) -> bool:
    """Whether nearly every row is within 1 of one of the others."""
    lost = sum(not (abs(others - row) <= 1).all(axis=1).any() for row in rows)
    return lost <= _MOST_RESULTS_REPLACED * len(np.unique(rows, axis=0))  # so that padding counts once


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _allowed(want: np.ndarray, tolerance: float) -> float:
    """Returns by how much a value may miss."""
    if want.dtype.kind != "f":
        return 0.5
    return max(tolerance, 10 * float(np.finfo(want.dtype).eps)) * _largest(want) + 1e-7


def probe_batch(snapshot: Snapshot, rows: int) -> Tensors:
    """Returns inputs for the default signature, with that many rows if it takes batches."""
    manifest = snapshot.manifest
    row = next(probe.inputs for probe in snapshot.probes() if probe.signature == manifest.default_signature)
    return join_rows([row] * rows) if manifest.default.signature.batchable else row
