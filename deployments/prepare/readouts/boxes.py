"""How a detector's outputs are read."""

import math
import re
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError
from deployments.contract.settings import Activation, BoxLayout, BoxUnits, Kind, OutputSettings
from deployments.outputs.boxes import LARGEST_FRACTION, coordinates
from deployments.prepare.labels import Labels
from deployments.prepare.readouts.evidence import OutputSample, first_is_channels, pick

_BACKGROUND = re.compile(r"(?i)_*(background|bg)_*|\?\?\?")
# A detector that has done its own suppression returns fewer.
_FEWEST_ANCHORS = 500
_USUAL_NMS = 0.45


def yolo_layout(evidence: OutputSample) -> BoxLayout | None:
    """Recognises YOLO's output: version 8 has a column for each cell of three grids, and 5 three rows."""
    values = next(iter(evidence.row.values()))
    cells = sum(math.prod(math.ceil(side / stride) for side in evidence.size) for stride in (8, 16, 32))
    if values.ndim != 2 or min(values.shape) < 5:
        return None
    if values.shape[0] == 3 * cells and _are_chances(values[:, 4:]):
        return "yolov5"
    return (
        "yolov8" if values.shape[1] == cells and _are_chances(values[4:]) and len(evidence.row) == 1 else None
    )


def has_anchors(evidence: OutputSample) -> bool:
    """Whether the two outputs are the corners of very many boxes and the chances of their classes."""
    tables = sorted(evidence.row.values(), key=lambda each: not _are_corners(each))
    if len(tables) != 2 or not _are_corners(tables[0]):
        return False
    return (
        len(tables[0]) >= _FEWEST_ANCHORS
        and tables[1].shape[:1] == tables[0].shape[:1]
        and _are_chances(tables[1])
    )


def _are_corners(values: np.ndarray) -> bool:
    return values.ndim == 2 and values.shape[1] == 4 and bool((values[:, 2:] > values[:, :2]).all())


def _are_chances(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _units(evidence: OutputSample, name: str, layout: BoxLayout | None) -> BoxUnits:
    """Decides the boxes' units once for the model, since one image's boxes may all lie near the corner."""
    if name == "detection_boxes" or not evidence.recipe or evidence.recipe.feed == "hook":
        return "fraction"  # as in the Object Detection API; the other two kinds' boxes are not read
    values = np.concatenate([[], *(coordinates(each, layout).ravel() for each in evidence.samples(name))])
    if (values := values[values > 0]).size:  # the rest are padding
        reach = np.quantile(values, 0.99, method="higher")  # of thousands of anchors, a few are wild
        if not LARGEST_FRACTION / 2 < reach <= LARGEST_FRACTION:
            return "pixels" if reach > LARGEST_FRACTION else "fraction"
    raise LoadError(
        f"The model's answers to sample pictures don't show the units of the boxes in {name!r}. Set "
        "`output: {box_units: pixels}` if they are pixels of its input, or `output: {box_units: fraction}` "
        "if they run from 0 to 1."
    )


def plan_boxes(
    evidence: OutputSample, settings: OutputSettings, labels: Labels, kind: Kind
) -> dict[str, Any]:
    row = evidence.row
    if settings.layout == "db":
        name = pick(
            evidence, settings, kind, lambda name: row[name].squeeze().ndim == 2 and row[name].ndim < 4
        )
        # Some exports hide their sigmoid behind other steps, and logits would leave this range.
        usual: Activation = "none" if all(map(_are_chances, evidence.samples(name))) else "sigmoid"
        activation = evidence.still_to_apply(name, settings.activation, usual)
        first = first_is_channels(row[name].shape)
        return {"tensor": name, "layout": "db", "activation": activation, "channels_first": first}
    if layout := settings.layout or yolo_layout(evidence):
        axis = 1 if layout == "yolov5" else 0
        name = pick(
            evidence, settings, kind, lambda name: row[name].ndim == 2 and row[name].shape[axis] > 4 + axis
        )
        if labels and len(labels) > (classes := row[name].shape[axis] - 4 - axis):
            raise LoadError(
                f"There are {len(labels)} labels, but the model has {classes} classes. Give one per class."
            )
        return {
            "tensor": name,
            "layout": layout,
            "box_format": settings.box_format or "cxcywh",
            "box_units": settings.box_units or _units(evidence, name, layout),
            "nms": settings.nms or _USUAL_NMS,
        }
    name = pick(
        evidence,
        settings,
        kind,
        lambda name: row[name].shape[-1:] == (4,),
        lambda name: name == "detection_boxes",
        lambda name: "box" in name.lower(),
        lambda name: _are_corners(row[name]),
    )
    rows = row[name].shape[:-1]
    alike = [other for other in row if other != name and row[other].shape[: len(rows)] == rows]

    def beside(*words: str) -> str | None:
        return min(
            (other for other in alike if any(word in other.lower() for word in words)), key=len, default=None
        )

    nms = settings.nms or (_USUAL_NMS if has_anchors(evidence) else None)
    scores = (
        settings.scores or beside("score", "prob", "conf") or (alike[0] if nms and len(alike) == 1 else None)
    )
    if nms and not scores:
        raise LoadError("output.nms needs the boxes' scores. Name their output under `output.scores`.")
    if settings.landmarks and (
        settings.landmarks not in alike or math.prod(row[settings.landmarks].shape[len(rows) :]) % 2
    ):
        raise LoadError(
            f"output.landmarks: {settings.landmarks!r} holds no points for each box. Name another."
        )
    named_background = bool(_BACKGROUND.fullmatch(labels.get(0, "")))
    if named_background and evidence.classes_skip_background:
        labels = {number - 1: label for number, label in labels.items() if number}
    is_softmax = scores is not None and "softmax" in (evidence.activation(scores), settings.activation)
    # PyTorch's detectors, which take their channels first, put x first; TensorFlow's put y first.
    x_first = nms and evidence.recipe and evidence.recipe.layout == "chw"
    box_format = settings.box_format or ("xyxy" if x_first else "yxyx")
    return {
        "tensor": name,
        "labels": labels,
        "scores": scores,
        "classes": settings.classes or beside("classes", "class_id", "label"),
        "count": "num_detections" if "num_detections" in row else None,
        "box_format": box_format,
        "box_units": settings.box_units or _units(evidence, name, None),
        "activation": evidence.still_to_apply(scores, settings.activation, "none") if scores else "none",
        "nms": nms,
        "has_background": named_background or (is_softmax and has_anchors(evidence) and not labels),
        "landmarks": settings.landmarks,
        "landmark_format": settings.landmark_format or ("yxyx" if box_format == "yxyx" else "xyxy"),
    }
