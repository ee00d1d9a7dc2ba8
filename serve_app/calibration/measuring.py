"""Runs a model on photos under a recipe."""

import numpy as np

from deployments.contract.manifest import Readout
from deployments.outputs.classes import class_scores
from deployments.prepare.formats import find_format
from deployments.prepare.scaling.meter import Meter
from deployments.prepare.scaling.options import RecipeOption
from deployments.snapshots.snapshot import Snapshot
from serve_app.calibration.ranking import RecipeScore

_LEAST_PROBABILITY = 1e-9


class Measurer:
    def __init__(self, snapshot: Snapshot, readout: Readout) -> None:
        endpoint = snapshot.manifest.default
        assert endpoint.recipe is not None
        self._recipe = endpoint.recipe
        self._readout = readout
        model = find_format(snapshot.manifest.opened_by).open(snapshot.model_folder)
        self._meter = Meter(model, model.facts(endpoint.signature), endpoint)
        norm = self._meter.batch_norm
        self.trained = (norm.mean, norm.variance) if norm else None

    def measure(self, option: RecipeOption, photos: list[np.ndarray], truth: list[int] | None) -> RecipeScore:
        recipe, readout = option.applied(self._recipe), self._readout
        moments = np.array([self._meter.moments(each, recipe) for each in photos]) if self.trained else None
        if readout.kind != "classes":
            return RecipeScore(option, moments, None)
        table = np.nan_to_num([class_scores(self._meter.outputs(each, recipe), readout) for each in photos])
        table = np.hstack([1 - table, table]) if table.shape[1] == 1 else table
        chosen = table[np.arange(len(table)), truth] if truth else table.max(axis=1)
        accuracy = float((table.argmax(axis=1) == truth).mean()) if truth else None
        return RecipeScore(option, moments, np.log(np.maximum(chosen, _LEAST_PROBABILITY)), accuracy)
