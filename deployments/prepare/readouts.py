"""Works out how a signature's outputs are read, and checks the settings against them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Readout, Recipe
from deployments.contract.settings import Activation, Kind, OutputSettings
from deployments.contract.signature import Tensors
from deployments.outputs.classes import activate
from deployments.prepare.formats.base import LastStep
from deployments.prepare.labels import Labels, read_labels


@dataclass(frozen=True)
class Evidence:
    """What probing showed of a signature's outputs."""

    row: Tensors
    """The outputs for one input, without their batch axis."""
    last_steps: dict[str, LastStep | None]
    recipe: Recipe | None
    ctc_classes: int | None = None
    """The number of classes, blank included, where the graph decodes CTC itself."""

    def activation(self, name: str) -> Activation:
        """The one that the model has already applied."""
        values, step = self.row[name], self.last_steps[name]
        if step in ("softmax", "sigmoid"):
            return step
        by_hand = step == "division" and values.size > 1 and values.min() >= 0
        return "softmax" if by_hand and np.allclose(values.sum(axis=-1), 1, atol=1e-4) else "none"


def plan_readout(evidence: Evidence, settings: OutputSettings, folder: Path) -> Readout:
    """`folder` holds the files that the settings name."""
    for key in ("tensor", "scores", "classes"):
        if (name := getattr(settings, key)) and name not in evidence.row:
            names = listing(evidence.row)
            raise LoadError(f"output.{key}: the model has no output {name!r}. It has: {names}.")
    kind = settings.kind or _infer_kind(evidence, settings)
    if kind == "raw":
        return Readout()
    labels = _labels(settings, folder, sparse=kind == "boxes")
    plan = {"classes": _classes, "text": _text, "boxes": _boxes, "mask": _planes, "image": _planes}
    common: dict[str, Any] = {"kind": kind, "labels": labels, "threshold": settings.threshold}
    return Readout(**common | plan[kind](evidence, settings, labels, kind))


def _infer_kind(evidence: Evidence, settings: OutputSettings) -> Kind:
    row = evidence.row
    if settings.alphabet:
        return "text"
    if "detection_boxes" in row or settings.box_format or settings.box_units:
        return "boxes"
    names = [settings.tensor] if settings.tensor else [n for n in row if row[n].dtype.kind == "f"]
    vectors = [name for name in names if _is_vector(row[name])]
    if vectors and (settings.labels or settings.activation in ("softmax", "sigmoid")):
        return "classes"
    ended = [name for name in names if evidence.activation(name) != "none"]
    if len(ended) != 1:
        return "raw"
    # With several heads, reading one as classes would hide the others. Its own logits are no loss.
    scores, activation = row[ended[0]], evidence.activation(ended[0])
    for other in (row[name] for name in names if name not in ended):
        if other.shape != scores.shape or not np.allclose(activate(other, activation), scores, atol=1e-5):
            return "raw"
    if ended[0] in vectors:
        return "classes"
    return "mask" if activation == "softmax" and scores.ndim == 3 and min(scores.shape[:2]) >= 8 else "raw"


def _is_vector(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and values.size == max(values.shape, default=1)


def _labels(settings: OutputSettings, folder: Path, sparse: bool) -> Labels:
    labels = settings.labels
    if isinstance(labels, str):
        return read_labels((folder / labels).read_bytes(), Path(labels).name, sparse)
    return dict(enumerate(labels)) if isinstance(labels, list) else labels or {}


def _pick(evidence: Evidence, settings: OutputSettings, kind: Kind, *tests: Callable[[str], bool]) -> str:
    """The output that passes the first test; the later tests only break ties."""
    names = [name for name in ([settings.tensor] if settings.tensor else evidence.row) if tests[0](name)]
    for test in tests[1:]:
        names = [name for name in names if test(name)] or names
    if len(names) == 1:
        return names[0]
    found = listing(f"{name!r} {list(values.shape)}" for name, values in evidence.row.items())
    if names:
        raise LoadError(f"Several outputs could hold the {kind}: {found}. Set `output.tensor`.")
    raise LoadError(f"No output has the shape of {kind}: {found}. Correct `output.kind` or `tensor`.")


def _classes(evidence: Evidence, settings: OutputSettings, labels: Labels, kind: Kind) -> dict[str, Any]:
    row = evidence.row
    name = _pick(
        evidence,
        settings,
        kind,
        lambda name: _is_vector(row[name]) or (row[name].dtype == np.uint8 and row[name].ndim == 1),
        lambda name: max(row[name].size, 2) == len(labels),
        lambda name: evidence.activation(name) != "none",
    )
    count = row[name].size
    if count == 1 and len(labels) == 1:
        labels = {0: f"not {labels[min(labels)]}", 1: labels[min(labels)]}
    _check_count(labels, max(count, 2), settings)
    if evidence.activation(name) != "none" or row[name].dtype.kind != "f":
        activation: Activation = "none"  # applying it again would flatten every score
    else:
        activation = settings.activation or ("sigmoid" if count == 1 else "softmax")
    return {"tensor": name, "activation": activation, "labels": labels}


def _check_count(labels: Labels, classes: int, settings: OutputSettings) -> None:
    where = Path(settings.labels).name if isinstance(settings.labels, str) else "output.labels"
    if labels and len(labels) != classes:
        hint = " Some models have a background class first." if len(labels) + 1 == classes else ""
        raise LoadError(
            f"{where} has {len(labels)} labels (from {labels[min(labels)]!r} to "
            f"{labels[max(labels)]!r}), but the model has {classes} classes. "
            f"Give one per class, in the model's order.{hint}"
        )
    if labels and sorted(labels) != list(range(classes)):
        raise LoadError(f"{where} numbers its labels {min(labels)} to {max(labels)}. Number from 0.")


def _text(evidence: Evidence, settings: OutputSettings, labels: Labels, kind: Kind) -> dict[str, Any]:
    row = evidence.row
    name = _pick(
        evidence,
        settings,
        kind,
        lambda name: row[name].dtype.kind in "iO" or (row[name].dtype.kind == "f" and row[name].ndim >= 2),
        lambda name: row[name].dtype.kind != "f",
    )
    if row[name].dtype == object:
        return {"tensor": name}
    alphabet = list(settings.alphabet or [labels[index] for index in sorted(labels)])
    if not alphabet:
        raise LoadError("A text model needs `output.alphabet`: its characters, in training order.")
    classes = row[name].shape[-1] if row[name].dtype.kind == "f" else evidence.ctc_classes
    if classes is None and settings.blank is None:
        return {"tensor": name, "alphabet": alphabet}
    classes = classes or len(alphabet) + 1
    blank = -1 if settings.blank is None else settings.blank
    if not -classes <= blank < classes:
        raise LoadError(f"output.blank is {blank}, but the model has only {classes} classes.")
    if len(alphabet) == classes - 1:
        alphabet.insert(blank % classes, "")
    elif len(alphabet) == classes and settings.blank is not None:
        alphabet[blank] = ""
    else:
        raise LoadError(
            f"output.alphabet has {len(alphabet)} characters, but the model has {classes} classes. "
            f"Give {classes - 1}, or give {classes} and say which is the blank with `output.blank`."
        )
    return {"tensor": name, "alphabet": alphabet, "labels": {}}


def _boxes(evidence: Evidence, settings: OutputSettings, labels: Labels, kind: Kind) -> dict[str, Any]:
    row = evidence.row
    name = _pick(
        evidence,
        settings,
        kind,
        lambda name: row[name].shape[-1:] == (4,),
        lambda name: name == "detection_boxes",
        lambda name: "box" in name.lower(),
    )

    def beside(*words: str) -> str | None:
        rows = row[name].shape[:-1]
        alike = [other for other in row if other != name and row[other].shape[: len(rows)] == rows]
        named = [other for other in alike if any(word in other.lower() for word in words)]
        return min(named, key=len, default=None)

    return {
        "tensor": name,
        "scores": settings.scores or beside("score", "prob", "conf"),
        "classes": settings.classes or beside("classes", "class_id", "label"),
        "count": "num_detections" if "num_detections" in row else None,
        "box_format": settings.box_format or "yxyx",
        "box_units": settings.box_units or ("fraction" if name == "detection_boxes" else None),
        "activation": settings.activation or "none",
    }


def _planes(evidence: Evidence, settings: OutputSettings, labels: Labels, kind: Kind) -> dict[str, Any]:
    row = evidence.row

    def first_is_channels(shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 and shape[0] < min(shape[1:])

    name = _pick(
        evidence,
        settings,
        kind,
        lambda name: row[name].ndim in (2, 3) and row[name].dtype != object,
        lambda name: not first_is_channels(row[name].shape),
    )
    shape, recipe = row[name].shape, evidence.recipe
    first = first_is_channels(shape)
    channels = 1 if len(shape) == 2 else shape[0 if first else 2]
    values: dict[str, Any] = {"tensor": name, "channels_first": first}
    if kind == "mask":
        if row[name].dtype.kind == "f":
            _check_count(labels, max(channels, 2), settings)
        done = evidence.activation(name) != "none"
        return values | {"activation": "none" if done else settings.activation or "sigmoid"}
    if channels not in (1, 3, 4):
        raise LoadError(f"{name!r} has {channels} channels, so it is no image. Try `kind: mask`.")
    by_step = {"sigmoid": "0..1", "tanh": "-1..1"}.get(evidence.last_steps[name] or "")
    by_type = "0..255" if row[name].dtype.kind != "f" else None
    like_input = recipe.scale if recipe and recipe.scale != "raw" else "0..255"
    return values | {"scale": settings.scale or by_type or by_step or like_input}
