"""One calibration: what the model, its author's code, its settings and some photos say of its recipe."""

import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.findings import Finding, Hints, agreed, said
from deployments.contract.manifest import Readout, Recipe
from deployments.contract.question import in_words
from deployments.contract.source import Source, SourceFile
from deployments.evaluation.truth import Classes
from deployments.machine.store import is_bucket, is_within, open_store
from deployments.prepare import companions
from deployments.prepare.scaling.options import (
    SCALE_KEYS,
    RecipeCandidate,
    applied,
    distinct,
    scale_of,
    usual_scales,
)
from deployments.sources.code import CodeReader
from deployments.sources.finder import Finder
from serve_app import offline
from serve_app.calibration.measuring import LEAST_PHOTOS, Measurer, as_classifier, read_classes
from serve_app.calibration.outcome import Calibration
from serve_app.calibration.ruling import standing
from serve_app.calibration.sample import Sample

# The image settings that calibration replaces.
REPLACED = (*SCALE_KEYS, "color", "invert")

_MOST_FOR_BATCH_NORM = 32
# Pillow's, Keras's `load_img`, TensorFlow's and OpenCV's default, and two that shrink well.
_FILTERS = ("bilinear", "nearest", "tf-bilinear", "bicubic", "opencv-area")

Progress = Callable[[list[RecipeCandidate]], Iterable[RecipeCandidate]]


def with_image_settings(source: Source, values: dict[str, Any], **others: Any) -> Source:
    """Returns the source with these image settings, and no examples, which a wrong recipe would fail."""
    image = source.settings.image.model_copy(update=values)
    exact = {"precision": "full"} if source.settings.rechecks else {}
    settings = source.settings.model_copy(update={"image": image, "examples": {}} | exact | others)
    return replace(source, settings=settings)


def calibrate(
    source: Source,
    code: Path | None,
    sample: Sample | None,
    limit: int,
    progress: Progress,
) -> Calibration:
    if sample and len(sample.names) < LEAST_PHOTOS:
        found = f"{sample.photos.name} has {len(sample.names)} photos."
        raise LoadError(f"{found} Give a few dozen, like those the model learned from.")
    photos = list(sample.files(sample.names, _MOST_FOR_BATCH_NORM).values()) if sample else []
    findings = _findings(source, code)
    bare = with_image_settings(source, dict.fromkeys(("preset", *SCALE_KEYS)))
    bare = replace(bare, files=bare.files | _as_companions(source, photos), hints=Hints(findings=findings))
    with offline.prepared(bare) as snapshot:
        endpoint, recipe = snapshot.manifest.default, snapshot.manifest.default.recipe
        if recipe is None or recipe.feed != "pixels":
            why = f"its preprocessing comes from {recipe.origin}" if recipe else "it takes no images"
            raise LoadError(f"There is nothing to calibrate for {source.tag}: {why}.")
        left, origin = (
            (list(endpoint.candidates), None) if endpoint.candidates else ([_whole(recipe)], recipe.origin)
        )
        result = Calibration(recipe, bare.hints.about(recipe), left, origin, recipe.evidence or "")
        if not source.settings.image.filter and recipe.resize != "none":
            given = source.settings.image.model_dump(exclude_none=True)
            result.resizing = {
                key: getattr(recipe, key) for key in agreed(result.findings, "resize") if key not in given
            }
        _weigh_settings(result, source)
        classifier = None if source.settings.output.kind == "raw" else as_classifier(snapshot)
        # A list of another length names no classes, and might hold anything.
        count = classifier[1].count if classifier else 0
        result.findings = [
            each
            for each in result.findings
            if each.topic != "labels" or len(each.settings["labels"]) == count
        ]
        if classifier:
            _note_output(result, source, endpoint.readout, classifier[1])
        truth = read_classes(sample, classifier[1], result.notes) if classifier and sample else {}
        files = sample.files(list(truth) or sample.names, limit) if sample else {}
        result.photos = list(files.values())
        if classifier and truth:
            by_file = {file: truth[name] for name, file in files.items()}
            measurer = Measurer(snapshot, classifier[0], by_file, result.notes)
            _rule_out(result, measurer, progress)
            _name_by_folders(result, measurer, *classifier)
        elif sample and sample.has_table and not classifier:
            result.notes.append("The model is no classifier, so the labels are not used.")
    return result


def _findings(source: Source, code: Path | None) -> tuple[Finding, ...]:
    """Reads the code in the model's folder, and all that `code` holds."""
    found: tuple[Finding, ...] = ()
    try:
        if not (code and all(is_within(each, str(code)) for each in source.code)):
            reader = CodeReader(store := open_store(source.store), Finder(store))
            found += reader.findings(
                posixpath.dirname(source.settings_file), list(map(store.entry, source.code)), source
            )
        if code:
            reader = CodeReader(store := open_store(str(code)), finder := Finder(store))
            root = store.root if code.is_dir() else posixpath.dirname(store.root)
            files = reader.files(
                finder.entries(root) if code.is_dir() else [store.entry(store.root)], everywhere=True
            )
            if not files:
                raise LoadError(f"{code} has no .py or .ipynb file. Name the code that trained the model.")
            found += reader.findings(root, files, source)
    except OSError as error:
        raise LoadError(f"{error.filename} can't be read: {error.strerror}. Mend it, or remove it.") from None
    return found


def _as_companions(source: Source, photos: list[Path]) -> dict[str, SourceFile]:
    """Lays some photos beside a local model, for its batch norm to be compared with."""
    found = {}
    for at, photo in enumerate([] if is_bucket(source.store) else photos):
        with suppress(OSError), photo.open("rb"):
            entry = open_store(source.store).entry(str(photo.absolute()))
            found[f"{companions.FOLDER}/calibrate-{at}.jpg"] = SourceFile(entry.path, entry.stamp)
    return found


def _whole(recipe: Recipe) -> RecipeCandidate:
    order = {"color": "bgr"} if recipe.color == "bgr" else {}
    return scale_of(recipe) | order | ({"invert": True} if recipe.invert else {})


def _weigh_settings(result: Calibration, source: Source) -> None:
    """Lets the scale in the settings stand, unless the other evidence is against it."""
    if not source.settings.image.states_scale:
        return
    with suppress(LoadError), offline.prepared(with_image_settings(source, {})) as snapshot:
        endpoint = snapshot.manifest.default
        assert endpoint.recipe
        stated = [_whole(endpoint.recipe) | each for each in endpoint.candidates or [{}]]
        if not any(result.are_same(a, b) for a in stated for b in result.left):
            result.evidence += f" The settings give `{in_words(stated[0])}`, but the other evidence does not."
            result.left, result.origin = [*result.left, *stated], None
        elif not result.origin:
            result.left, result.origin = stated, None if endpoint.candidates else "the settings"
            result.evidence = endpoint.recipe.evidence or ""


def _note_output(result: Calibration, source: Source, readout: Readout, classes: Classes) -> None:
    if readout.kind == "classes":
        result.output = {"kind": "classes"} | (
            {} if readout.activation == "none" else {"activation": readout.activation}
        )
        names = {"labels": list(readout.labels.values())}
        if names in said(result.findings, "labels", "training") and not source.settings.output.labels:
            result.output |= names
    result.unnamed_classes = 0 if readout.labels else classes.count


def _rule_out(result: Calibration, measurer: Measurer, progress: Progress) -> None:
    def twin(candidate: RecipeCandidate) -> RecipeCandidate:
        recipe = applied(candidate, result.recipe)
        if recipe.channels != 3:
            return candidate | {"invert": not recipe.invert}
        reversed_values = {key: candidate[key][::-1] for key in candidate.keys() & {"mean", "std"}}
        return candidate | reversed_values | {"color": recipe.color[::-1]}

    usual = distinct([*result.left, *usual_scales(result.recipe)], result.are_same)
    tried = distinct([*usual, *map(twin, usual)], result.are_same)
    result.scores = list(map(measurer.measure, progress(tried)))
    kept = standing(result.scores)
    # What was known stands unless it is clearly worse. So do RGB and plain brightness, by convention.
    known = result.left if result.origin or result.lacks_only_color else []
    left = next(filter(None, ([each for each in group if each in kept] for group in (known, usual, kept))))
    if left != result.left or not result.origin:
        result.left, result.origin = left, "the labelled photos" if len(left) == 1 else None
        tie = f"{result.evidence} On the photos, {len(left)} recipes do about as well."
        result.evidence = "" if result.origin else tie
    if result.recipe.resize != "none":
        names = dict.fromkeys([result.recipe.filter, *_FILTERS])
        result.filters = [measurer.measure(left[0] | {"filter": name}) for name in names]
        if result.origin and result.filters[0].candidate not in standing(result.filters):
            best = max(result.filters, key=lambda each: each.accuracy)
            result.resizing["filter"] = best.candidate["filter"]


def _name_by_folders(result: Calibration, measurer: Measurer, readout: Readout, classes: Classes) -> None:
    """Takes the folders' names for the classes, if the model gives most photos of each its class."""
    right = max(result.scores, key=lambda each: each.accuracy).right
    if not all(right[measurer.truth == each].mean() > 0.5 for each in set(measurer.truth)):
        if result.unnamed_classes:
            result.notes.append(
                "The model misses most photos of some class, so the folders don't name its classes."
            )
    elif len(set(measurer.truth)) == classes.count:
        result.output = result.output or {"kind": "classes", "activation": readout.activation}
        if result.unnamed_classes and classes.labels:
            result.output["labels"], result.unnamed_classes = list(classes.labels.values()), 0
