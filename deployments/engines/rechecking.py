"""Runs a classifier in a quick form, and its close calls again in more exact ones."""

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from deployments.contract.manifest import Manifest
from deployments.contract.signature import Tensors
from deployments.contract.tensors import pad_rows
from deployments.engines.base import Executor, batch_sizes
from deployments.engines.margins import gaps, log_scores


class RecheckingExecutor(Executor):
    """Each row is judged by its own scores, so no answer depends on its batch."""

    def __init__(self, forms: Sequence[Executor], margins: Sequence[float], manifest: Manifest) -> None:
        """`forms` ends with float32, and each of the others has a margin."""
        self._forms, self._exact, self._margins = forms, forms[-1], margins
        self._signature, self._readout = manifest.default_signature, manifest.default.readout
        self.tunes_each_shape = self._exact.tunes_each_shape
        self._lock, self._rechecked = threading.Lock(), 0

    def takes_pixels(self, signature: str) -> bool:
        return self._exact.takes_pixels(signature)

    def peak_bytes(self) -> int | None:
        return self._exact.peak_bytes()  # which is the whole process's

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        if signature != self._signature:
            return self._exact.run(signature, inputs, pixels)
        name = self._readout.tensor
        scores = self._forms[0].run(signature, inputs, pixels)[name]
        close, rechecked = np.arange(len(scores)), 0
        for form, margin in zip(self._forms[1:], self._margins, strict=True):
            close = close[gaps(log_scores(scores[close], self._readout)) < margin]
            if not (count := len(close)):
                break
            again = {key: each[close] for key, each in inputs.items()}
            if self.tunes_each_shape:
                again = pad_rows(again, min(size for size in batch_sizes(len(scores)) if size >= count))
            scores[close] = form.run(signature, again, pixels)[name][:count]
            rechecked = rechecked or count
        with self._lock:
            self._rechecked += rechecked
        return {name: scores}

    def take_rechecked(self) -> int:
        with self._lock:
            count, self._rechecked = self._rechecked, 0
        return count

    def exercise(self, run: Callable[[int], None], max_rows: int) -> None:
        margins, self._margins = self._margins, [math.inf] * len(self._margins)  # every row, every form
        try:
            self._exact.exercise(run, max_rows)
        finally:
            self._margins = margins
