"""How a detector's outputs are read."""

import math

import numpy as np

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Readout
from deployments.contract.settings import Activation, OutputSettings
from deployments.outputs.detections import values_per_point
from deployments.prepare.labels.classes import Classes, is_background
from deployments.prepare.labels.source import LabelSource
from deployments.prepare.readouts.check import check_readout, probed_boxes, probed_classes
from deployments.prepare.readouts.evidence import OutputSample, first_is_channels, pick
from deployments.prepare.readouts.units import shown_units, unknown_units
from deployments.prepare.readouts.yolo import USUAL_NMS, plan_yolo, yolo_layout

# A detector that has done its own suppression returns fewer.
_FEWEST_ANCHORS = 500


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


def plan_boxes(evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> Readout:
    if settings.layout == "db":
        return _plan_lines(evidence, settings)
    is_yolo = settings.task or evidence.stated.is_yolo or yolo_layout(evidence)
    if settings.layout or (is_yolo and not settings.scores):
        return plan_yolo(evidence, settings, source)
    readout = _in_outputs(evidence, settings)
    check_readout(readout, evidence)  # before its units and labels are judged by what it reads
    units = settings.box_units
    if readout.tensor == "detection_boxes" or not evidence.recipe or evidence.recipe.feed == "hook":
        units = units or "fraction"  # as in the Object Detection API; the other two kinds' boxes are not read
    if not (units := units or shown_units(evidence.samples(readout.tensor))):
        raise unknown_units(readout.tensor)
    labels = source.fitted(classes := _classes(readout, evidence))
    if labels:
        has_background = 0 not in labels or is_background(labels[0])
    else:
        activations = (evidence.activation(readout.scores), settings.activation) if readout.scores else ()
        has_background = "softmax" in activations and has_anchors(evidence)
    found = {"labels": labels, "class_count": classes.count, "has_background": has_background}
    return readout.model_copy(update=found | {"box_units": units})


def _classes(readout: Readout, evidence: OutputSample) -> Classes:
    boxes = probed_boxes(readout, evidence)
    seen = probed_classes(boxes)
    highest = seen.max(initial=0)
    if evidence.detected_classes:
        return Classes(evidence.detected_classes, highest, "class", has_gaps=True)
    if (readout.classes or "").startswith("detection_classes") and 0 not in seen:
        return Classes(_count_with_background(evidence, readout), highest, "background", has_gaps=True)
    columns = max((each.scores.shape[1] for each in boxes if each.scores is not None), default=1)
    return Classes(columns if columns > 1 else None, highest, "either", has_gaps=True)


def _count_with_background(evidence: OutputSample, readout: Readout) -> int | None:
    """Counts the classes of the Object Detection API, which scores the background only in some models.

    The column in which each box's own score stands shows whether this one does.
    """
    table, shifts = "detection_multiclass_scores", set()
    if not (table in evidence.row and readout.scores and readout.classes):
        return None
    for row in evidence.rows:
        scores, classes = row[readout.scores], row[readout.classes]
        rows, columns = np.nonzero((row[table] == scores[:, None]) & (scores[:, None] > 0))
        shifts |= {int(each) for each in classes[rows] - columns} & {0, 1}
    return evidence.row[table].shape[-1] + shifts.pop() if len(shifts) == 1 else None


def _plan_lines(evidence: OutputSample, settings: OutputSettings) -> Readout:
    row = evidence.row
    name = pick(
        evidence, settings, "boxes", lambda name: row[name].squeeze().ndim == 2 and row[name].ndim < 4
    )
    # Some exports hide their sigmoid behind other steps, and logits would leave this range.
    usual: Activation = "none" if all(map(_are_chances, evidence.samples(name))) else "sigmoid"
    activation = evidence.still_to_apply(name, settings.activation, usual)
    first = first_is_channels(row[name].shape)
    return Readout(kind="boxes", tensor=name, layout="db", activation=activation, channels_first=first)


def _in_outputs(evidence: OutputSample, settings: OutputSettings) -> Readout:
    """Plans for a detector whose coordinates, scores and classes are outputs of their own."""
    row = evidence.row
    name = pick(
        evidence,
        settings,
        "boxes",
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

    nms = settings.nms or (USUAL_NMS if has_anchors(evidence) else None)
    scores = (
        settings.scores or beside("score", "prob", "conf") or (alike[0] if nms and len(alike) == 1 else None)
    )
    if nms and not scores:
        raise LoadError("output.nms needs the boxes' scores. Name their output under `output.scores`.")
    if settings.landmarks and (
        settings.landmarks not in alike
        or math.prod(row[settings.landmarks].shape[len(rows) :]) % values_per_point(settings.landmark_format)
    ):
        raise LoadError(
            f"output.landmarks: {settings.landmarks!r} holds no points for each box. Name another."
        )
    # PyTorch's detectors, which take their channels first, put x first; TensorFlow's put y first.
    x_first = nms and evidence.recipe and evidence.recipe.layout == "chw"
    box_format = settings.box_format or ("xyxy" if x_first else "yxyx")
    return Readout(
        kind="boxes",
        tensor=name,
        scores=scores,
        classes=settings.classes or beside("classes", "class_id", "label"),
        count="num_detections" if "num_detections" in row else None,
        box_format=box_format,
        activation=evidence.still_to_apply(scores, settings.activation, "none") if scores else "none",
        any_scores=settings.activation == "none",
        nms=nms,
        landmarks=settings.landmarks,
        landmark_format=settings.landmark_format or ("yxyx" if box_format == "yxyx" else "xyxy"),
    )
