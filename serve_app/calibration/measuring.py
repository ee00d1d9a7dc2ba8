"""Runs a classifier on labelled photos under any recipe."""

import math
from pathlib import Path

import numpy as np

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.manifest import Readout, Recipe
from deployments.evaluation.truth import Classes, UnknownFolders, read_truth
from deployments.images.decode import decode
from deployments.images.resize import fit
from deployments.machine.libraries import quietly
from deployments.outputs import dequantized, row_of
from deployments.outputs.classes import class_scores
from deployments.prepare.formats import find_format
from deployments.prepare.readouts.evidence import is_vector
from deployments.prepare.scaling.meter import Meter
from deployments.prepare.scaling.options import RecipeCandidate, applied
from deployments.snapshots.snapshot import Snapshot
from serve_app.calibration.ruling import RecipeScore
from serve_app.calibration.sample import Sample

LEAST_PHOTOS = 4
_MOST_PIXELS = 1024


def as_classifier(snapshot: Snapshot) -> tuple[Readout, Classes] | None:
    """Returns how to read a model as a classifier, if it may be one. A lone raw vector counts as logits."""
    manifest, readout = snapshot.manifest, snapshot.manifest.default.readout
    outputs = next(each for each in snapshot.probes() if each.signature == manifest.default_signature).outputs
    row = dequantized(row_of(outputs, manifest.default.signature, 0), manifest.default.signature)
    (name, values), *others = row.items()
    if readout.kind == "raw" and not others and is_vector(values):
        readout = Readout(kind="classes", tensor=name, activation="softmax" if values.size > 1 else "sigmoid")
    return (
        (readout, Classes(readout.labels, max(2, row[readout.tensor].size)))
        if readout.kind == "classes"
        else None
    )


def read_classes(sample: Sample, classes: Classes, notes: list[str]) -> dict[str, int]:
    """Returns each labelled photo's class. `classes` takes the folders' names if it has none."""
    labelled, photos = sample.photos, sample.names
    try:
        label_of = read_truth(labelled, classes)
    except UnknownFolders:
        label_of = read_truth(labelled, classes, strict=False)
    found = {photo: classes.find(label_of(photo) or "") for photo in photos}
    truth = {photo: index for photo, index in found.items() if index is not None}
    if len(truth) < LEAST_PHOTOS:
        if truth or any("/" in photo for photo in photos):
            notes.append(
                "Too few photos are labelled with one of the model's classes, so labels are not used."
            )
        return {}
    if len(truth) < len(photos):
        notes.append(f"{len(photos) - len(truth)} photos have no label and are left out.")
    return dict(sorted(truth.items()))


class Measurer:
    def __init__(
        self, snapshot: Snapshot, readout: Readout, truth: dict[Path, int], notes: list[str]
    ) -> None:
        endpoint = snapshot.manifest.default
        assert endpoint.recipe is not None
        self._recipe, self._readout, self._notes = endpoint.recipe, readout, notes
        with quietly():
            model = find_format(snapshot.manifest.opened_by).open(snapshot.model_folder)
            self._meter = Meter(model, model.facts(endpoint.signature), endpoint)
        self._pixels = self._load(list(truth), self._recipe)
        if len(self._pixels) < LEAST_PHOTOS:
            raise LoadError(f"Only {len(self._pixels)} labelled photos can be read. {notes[-1]}")
        self.truth = np.array([truth[each] for each in self._pixels])

    def measure(self, candidate: RecipeCandidate) -> RecipeScore:
        recipe = applied(candidate, self._recipe)
        pixels = self._load(list(self._pixels), recipe) if "filter" in candidate else self._pixels
        table = np.nan_to_num(
            [class_scores(self._meter.outputs(each, recipe), self._readout) for each in pixels.values()]
        )
        table = np.hstack([1 - table, table]) if table.shape[1] == 1 else table
        return RecipeScore(candidate, table.argmax(axis=1) == self.truth)

    def _load(self, photos: list[Path], recipe: Recipe) -> dict[Path, np.ndarray]:
        pixels = {}
        for photo in photos:
            try:
                decoded = decode(photo.read_bytes(), recipe, math.inf)
                if recipe.resize == "none" and max(decoded.size) > _MOST_PIXELS:
                    decoded.image.thumbnail((_MOST_PIXELS, _MOST_PIXELS))  # or they would fill memory
                    decoded.size = decoded.image.size
                pixels[photo] = fit(decoded, recipe, math.inf)[0]
            except (TagserveError, OSError) as error:
                self._notes.append(f"{photo} is left out. {error}")
        return pixels
