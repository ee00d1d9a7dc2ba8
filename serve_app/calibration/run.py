"""One calibration, from a model and a folder of photos to ranked recipes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.manifest import Readout, Recipe
from deployments.contract.signature import Tensors
from deployments.contract.source import Source
from deployments.evaluation.photos import Photos
from deployments.evaluation.truth import Classes, UnknownFolders, read_truth
from deployments.images.decode import decode
from deployments.images.resize import fit
from deployments.machine.libraries import quietly
from deployments.outputs import dequantized, row_of
from deployments.prepare.readouts.evidence import is_vector
from deployments.prepare.scaling.options import RecipeOption, recipe_options
from deployments.snapshots.snapshot import Snapshot
from serve_app import offline
from serve_app.bulk.photos import find_photos
from serve_app.calibration.measuring import Measurer
from serve_app.calibration.ranking import Ranked, RecipeScore, clearly_better, rank

# The image settings that calibration replaces.
REPLACED = ("scale", "mean", "std", "color", "invert")

_LEAST_PHOTOS = 4
_MOST_PIXELS = 1024
# Pillow's, Keras's `load_img`, TensorFlow's and OpenCV's default, and two that shrink well.
_FILTERS = ("bilinear", "nearest", "tf-bilinear", "bicubic", "opencv-area")


@dataclass
class Calibration:
    ranking: list[Ranked]
    photos: list[Path]
    labelled: bool
    has_batch_norm: bool
    notes: list[str] = field(default_factory=list)
    filters: list[RecipeScore] = field(default_factory=list)
    """With labels, the best recipe under each filter. The model's present one comes first."""

    @property
    def recipe(self) -> dict[str, Any]:
        better = clearly_better(self.filters[0], self.filters[1:]) if self.filters else None
        return (better or self.ranking[0]).candidate.settings

    @property
    def conclusive(self) -> bool:
        return not any(each.tied for each in self.ranking)


def with_image_settings(source: Source, values: dict[str, Any], **others: Any) -> Source:
    """Returns the source with these image settings, and no examples, which a wrong recipe would fail."""
    image = source.settings.image.model_copy(
        update={key: list(each) if isinstance(each, tuple) else each for key, each in values.items()}
    )
    exact = {"precision": "full"} if source.settings.precision == "int8" else {}
    settings = source.settings.model_copy(update={"image": image, "examples": {}} | exact | others)
    return replace(source, settings=settings)


def calibrate(
    source: Source,
    model: str,
    folder: Path,
    labels: Path | None,
    limit: int,
    progress: Callable[[list[RecipeOption]], Iterable[RecipeOption]],
) -> Calibration:
    found = list(find_photos([folder]))
    _check_enough(len(found), folder)
    with offline.prepared(with_image_settings(source, dict.fromkeys(REPLACED))) as snapshot:
        recipe = snapshot.manifest.default.recipe
        if recipe is None or recipe.feed != "pixels":
            why = f"its preprocessing comes from {recipe.origin}" if recipe else "it takes no images"
            raise LoadError(f"There is nothing to calibrate for {source.tag}: {why}.")
        notes: list[str] = []
        readout = _as_classifier(snapshot)
        truth = _truth(snapshot, readout, found, folder, labels, notes)
        readout = readout if truth else snapshot.manifest.default.readout
        pixels = _load(_spread(list(truth) or found, limit), recipe, notes)
        _check_enough(len(pixels), folder)
        with quietly():
            measurer = Measurer(snapshot, readout)
        if measurer.trained is None and readout.kind != "classes":
            raise LoadError(
                f"{source.tag} has no batch norm and is no classifier, so photos can't show its "
                "recipe. If its outputs are logits, label the photos. Otherwise take the recipe from "
                "the training code, and set it under `image`."
            )
        classes = [truth[photo] for photo in pixels] if truth else None
        options = progress(list(recipe_options(recipe)))
        measurements = [measurer.measure(each, list(pixels.values()), classes) for each in options]
        ranking = rank(measurements, measurer.trained, bool(truth))
        best, filters = ranking[0].candidate, []
        for name in dict.fromkeys([recipe.filter, *_FILTERS]) if truth and recipe.resize != "none" else ():
            resized = _load(list(pixels), recipe.model_copy(update={"filter": name}), notes)
            option = replace(best, name=name, settings=best.settings | {"filter": name})
            filters.append(measurer.measure(option, list(resized.values()), classes))
    return Calibration(ranking, list(pixels), bool(truth), measurer.trained is not None, notes, filters)


def _as_classifier(snapshot: Snapshot) -> Readout:
    """Returns the readout to use with labelled photos, in which a lone raw vector counts as logits."""
    endpoint = snapshot.manifest.default
    (name, values), *others = _first_row(snapshot).items()
    if endpoint.readout.kind != "raw" or others or not is_vector(values):
        return endpoint.readout
    return Readout(kind="classes", tensor=name, activation="softmax" if values.size > 1 else "sigmoid")


def _first_row(snapshot: Snapshot) -> Tensors:
    manifest = snapshot.manifest
    outputs = next(each for each in snapshot.probes() if each.signature == manifest.default_signature).outputs
    return dequantized(row_of(outputs, manifest.default.signature, 0), manifest.default.signature)


def _check_enough(count: int, folder: Path) -> None:
    if count < _LEAST_PHOTOS:
        raise LoadError(
            f"{folder} has {count} usable photos. Give a few dozen, like those the model learned from."
        )


def _truth(
    snapshot: Snapshot,
    readout: Readout,
    photos: list[Path],
    folder: Path,
    labels: Path | None,
    notes: list[str],
) -> dict[Path, int]:
    if readout.kind != "classes":
        notes += ["The model is no classifier, so the labels are not used."] if labels else []
        return {}
    classes = Classes(readout.labels, max(2, _first_row(snapshot)[readout.tensor].size))
    labelled = Photos(str(folder), str(labels) if labels else None)
    try:
        label_of = read_truth(labelled, classes)
    except UnknownFolders:
        label_of = read_truth(labelled, classes, strict=False)
    found = {photo: classes.find(label_of(photo.relative_to(folder).as_posix()) or "") for photo in photos}
    truth = {photo: index for photo, index in found.items() if index is not None}
    if len(truth) < _LEAST_PHOTOS:
        if truth or any(photo.parent != folder for photo in photos):
            notes.append(
                "Too few photos are labelled with one of the model's classes, so labels are not used."
            )
        return {}
    if len(truth) < len(photos):
        notes.append(f"{len(photos) - len(truth)} photos have no label and are left out.")
    return dict(sorted(truth.items()))


def _spread(photos: list[Path], limit: int) -> list[Path]:
    """Picks at most `limit` photos, evenly, because sorted photos come class by class."""
    return [photos[at * len(photos) // limit] for at in range(limit)] if len(photos) > limit else photos


def _load(photos: list[Path], recipe: Recipe, notes: list[str]) -> dict[Path, np.ndarray]:
    pixels = {}
    for photo in photos:
        try:
            decoded = decode(photo.read_bytes(), recipe, math.inf)
            if recipe.resize == "none" and max(decoded.size) > _MOST_PIXELS:
                decoded.image.thumbnail((_MOST_PIXELS, _MOST_PIXELS))  # or they would fill memory
                decoded.size = decoded.image.size
            pixels[photo] = fit(decoded, recipe, math.inf)[0]
        except (TagserveError, OSError) as error:
            notes.append(f"{photo} is left out. {error}")
    return pixels
