"""int8 for classifiers, with close calls run again in float32."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Manifest, Readout
from deployments.contract.signature import Tensors
from deployments.contract.source import CALIBRATION
from deployments.engines.base import Engine, Executor, Unsuitable
from deployments.engines.compare import best_seconds
from deployments.images.feeds import feed_image
from deployments.machine.devices import Device
from deployments.snapshots.hooks import Hooks, import_module
from deployments.snapshots.snapshot import Candidate, Rechecking, Snapshot

# A margin that holds for n photos misses the next with a chance of at most 1 in n + 1.
_LEAST_SET_ASIDE = 100
_LEAST_TO_TUNE, _MOST_TO_TUNE = 30, 100
LEAST_PHOTOS = _LEAST_TO_TUNE + _LEAST_SET_ASIDE
_LEAST_SPEEDUP = 1.1
# The margin covers this part of int8's errors on the closer half of the calls, changed or not. Its errors
# on clear calls can be much larger, and seldom change the class.
_COVERED = 0.9
_TIMING_SECONDS = 1.5


class RecheckingExecutor(Executor):
    """Runs rows at int8, and close calls again in float32.

    Each row is judged by its own scores, so no answer depends on its batch.
    """

    def __init__(self, quick: Executor, exact: Executor, manifest: Manifest, margin: float) -> None:
        self._quick, self._exact, self._margin = quick, exact, margin
        self._signature, self._readout = manifest.default_signature, manifest.default.readout
        self._lock, self._rechecked = threading.Lock(), 0

    def takes_pixels(self, signature: str) -> bool:
        return self._exact.takes_pixels(signature)

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        if signature != self._signature:
            return self._exact.run(signature, inputs, pixels)
        name = self._readout.tensor
        scores = self._quick.run(signature, inputs, pixels)[name]
        if (close := np.flatnonzero(~(_gaps(log_scores(scores, self._readout)) >= self._margin))).size:
            again = {key: each[close] for key, each in inputs.items()}
            scores[close] = self._exact.run(signature, again, pixels)[name]
            with self._lock:
                self._rechecked += close.size
        return {name: scores}

    def take_rechecked(self) -> int:
        with self._lock:
            count, self._rechecked = self._rechecked, 0
        return count

    def exercise(self, run: Callable[[int], None], max_rows: int) -> None:
        margin, self._margin = self._margin, math.inf  # so that every row goes through both
        try:
            self._quick.exercise(run, max_rows)
            self._exact.exercise(run, max_rows)
        finally:
            self._margin = margin


def with_int8(
    engine: Engine, snapshot: Snapshot, device: Device, exact: Candidate, folder: Path
) -> Candidate:
    """Builds a candidate that pairs int8 with `exact`. Raises `Unsuitable` where float32 is better."""
    manifest, readout = snapshot.manifest, snapshot.manifest.default.readout
    inputs = _calibration_inputs(snapshot)
    count = min(len(inputs) // 4, len(inputs) - _LEAST_SET_ASIDE, _MOST_TO_TUNE)
    order = np.random.default_rng(0).permutation(len(inputs))
    quick = engine.quantize(snapshot, exact, [inputs[at] for at in order[:count]], folder)
    executors = [engine.load(snapshot, device, each, folder) for each in (quick, exact)]

    def scores(executor: Executor) -> np.ndarray:
        rows = [executor.run(manifest.default_signature, inputs[at])[readout.tensor] for at in order[count:]]
        return log_scores(np.concatenate(rows), readout)

    margin, agreement, rechecked = choose_margin(*map(scores, executors))
    seconds, exact_seconds = best_seconds(executors, snapshot, device.cores, _TIMING_SECONDS)
    if (speedup := exact_seconds / (seconds + rechecked * exact_seconds)) < _LEAST_SPEEDUP:
        raise Unsuitable(
            f"with {rechecked:.0%} of the photos rechecked, it has {speedup:.2f} times the speed on this CPU"
        )
    figures = Rechecking(
        margin=margin, agreement=agreement, rechecked=rechecked, speedup=speedup, photos=len(inputs) - count
    )
    return quick.model_copy(
        update={"int8": figures, "options": {"quick": quick.options, "exact": exact.options}}
    )


def load_rechecking(
    engine: Engine, snapshot: Snapshot, device: Device, both: Candidate, folder: Path
) -> Executor:
    assert both.int8
    quick = Candidate(engine=both.engine, precision="int8", options=both.options["quick"])
    exact = Candidate(engine=both.engine, options=both.options["exact"])
    executors = [engine.load(snapshot, device, each, folder) for each in (quick, exact)]
    return RecheckingExecutor(executors[0], executors[1], snapshot.manifest, both.int8.margin)


def choose_margin(quick: np.ndarray, exact: np.ndarray) -> tuple[float, float, float]:
    """Returns the margin, the agreement and the part that is rechecked, from each photo's log scores.

    The margin is wide enough to recheck every photo whose class changed. So that the agreement is
    fair, it judges each photo by the margin that the other photos would have given.
    """
    if np.isnan([quick, exact]).any():
        raise Unsuitable("some of its scores are not numbers")
    best_two = np.argsort(-quick, axis=1, kind="stable")[:, :2]
    gaps = _gaps(quick)
    errors = abs(gaps + np.diff(np.take_along_axis(exact, best_two, axis=1))[:, 0])
    usual = float(np.quantile(errors[gaps <= np.median(gaps)], _COVERED))
    *_, second, widest = np.sort([usual, usual, *gaps[best_two[:, 0] != exact.argmax(axis=1)]])
    margin = float(np.nextafter(widest, math.inf))
    return margin, 1 - int(widest > second) / len(gaps), float(np.mean(gaps < margin))


def log_scores(outputs: np.ndarray, readout: Readout) -> np.ndarray:
    """Returns log scores, up to a constant per row. One sigmoid makes two classes, tied at its threshold."""
    values = outputs.reshape(len(outputs), -1).astype(np.float64)
    if readout.activation == "softmax":
        return values
    chances = np.exp(-np.logaddexp(0, -values)) if readout.activation == "sigmoid" else values
    if values.shape[1] == 1:
        cut = 0.5 if readout.threshold is None else readout.threshold
        chances = np.hstack([(1 - chances) * cut, chances * (1 - cut)])
    return np.asarray(np.log(chances.clip(1e-30)))


def _gaps(logarithms: np.ndarray) -> np.ndarray:
    return np.asarray(np.diff(np.partition(logarithms, -2, axis=1)[:, -2:])[:, 0])


def _calibration_inputs(snapshot: Snapshot) -> list[Tensors]:
    manifest = snapshot.manifest
    signature, recipe = manifest.default.signature, manifest.default.recipe
    if recipe is None or manifest.default.readout.kind != "classes" or len(signature.outputs) > 1:
        raise Unsuitable("its answers can be checked only for a classifier of images with one output")
    if manifest.default.candidates:
        raise Unsuitable("it is tuned on photos, and their preprocessing is unknown")
    (shape,) = (each.shape or () for each in signature.outputs.values())
    if manifest.default.readout.threshold is not None and set(shape[1:]) - {1}:
        raise Unsuitable("only the top class is checked, and not which classes pass its `threshold`")
    if (
        len(signature.inputs) > 1
        or not signature.batchable
        or (None in recipe.size and recipe.feed == "pixels")
    ):
        raise Unsuitable("it needs a model that takes batches of images of one size, and no other input")
    user = Hooks.of(import_module(snapshot.folder / manifest.module) if manifest.module else None)
    inputs = {}
    for file in sorted((snapshot.folder / CALIBRATION).glob("*")):
        with suppress(TagserveError):
            data = file.read_bytes()  # keyed by content, or a photo could be tuned on and its copy set aside
            inputs[hash(data)] = feed_image(data, signature, recipe, user, math.inf).inputs
    if len(inputs) < LEAST_PHOTOS:
        raise Unsuitable(
            f"`calibration` has {len(inputs)} different photos that can be read, and it takes {LEAST_PHOTOS}"
        )
    return list(inputs.values())
