"""Detections as boxes in the pixels of the upright original."""

from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout
from deployments.contract.settings import BoxLayout
from deployments.contract.signature import Tensors
from deployments.images.resize import Frame
from deployments.outputs.classes import activate, finite, shortest

# Fractions may overshoot 1, but not by this much.
LARGEST_FRACTION = 4.0
_MOST_TO_COMPARE = 3000


def coordinates(values: np.ndarray, layout: BoxLayout | None) -> np.ndarray:
    """Returns the boxes' coordinates as [boxes, 4], from the output that holds them."""
    if layout == "yolov5":
        return values[:, :4]
    return values[:4].T if layout == "yolov8" else values.reshape(-1, 4)


def read_boxes(outputs: Tensors, readout: Readout, frame: Frame) -> list[dict[str, Any]]:
    """Reads a detector's boxes. Only the rows that are read must be finite, since the rest may be padding."""
    values = coordinates(outputs[readout.tensor], readout.layout)
    if not len(values):
        return []
    table = _scores(outputs, readout, len(values))
    unit = frame.target if readout.box_units == "fraction" else (1, 1)
    corners = _corners(values.astype(np.float64), readout.box_format) * unit

    scores = indices = None
    order = np.arange(int(finite(outputs[readout.count]).item()) if readout.count else len(values))
    if table is not None:
        first = int(readout.has_background and table.shape[1] > 1)
        scores = table[:, first:].max(axis=1)
        indices = table[:, first:].argmax(axis=1) + first if table.shape[1] > 1 or readout.layout else None
        order = order[finite(scores[order]) >= (0.5 if readout.threshold is None else readout.threshold)]
        order = order[np.argsort(-scores[order], kind="stable")]
    reach = finite(values[order]).max(initial=0)
    if readout.box_units == "fraction" and reach > LARGEST_FRACTION:
        message = f"The boxes are taken to be fractions, but this input's reach {reach:.3g}."
        raise TagserveError("model_error", f"{message} Set `output: {{box_units: pixels}}`.")
    if readout.classes:
        indices = outputs[readout.classes].reshape(-1)
    if readout.nms:
        order = _without_overlaps(order[:_MOST_TO_COMPARE], corners, indices, readout.nms)

    boxes = []
    for row, edges in zip(order, frame.to_original(corners[order]).reshape(-1, 4).round(2), strict=True):
        box: dict[str, Any] = dict(zip(("x1", "y1", "x2", "y2"), edges.tolist(), strict=True))
        if scores is not None:
            box["score"] = shortest(scores[row])
        if indices is not None:
            index = int(finite(indices[row]))
            box |= {"index": index, "label": readout.labels.get(index, str(index))}
        if readout.landmarks:
            points = _points(
                outputs[readout.landmarks].reshape(len(values), -1)[row], readout.landmark_format
            )
            box["landmarks"] = frame.to_original(finite(points) * unit).round(2).tolist()
        boxes.append(box)
    return boxes


def _scores(outputs: Tensors, readout: Readout, boxes: int) -> np.ndarray | None:
    """Returns the scores as [boxes, classes], if the model gives any."""
    values = outputs[readout.tensor]
    if readout.layout == "yolov5":  # the chance of an object, then those of the classes if it is one
        return np.asarray(values[:, 4:5] * values[:, 5:])
    if readout.layout == "yolov8":
        return values[4:].T
    return (
        activate(outputs[readout.scores].reshape(boxes, -1), readout.activation) if readout.scores else None
    )


def _without_overlaps(
    order: np.ndarray, corners: np.ndarray, classes: np.ndarray | None, limit: float
) -> np.ndarray:
    """Drops each box whose intersection over union with a better one of its class is above the limit."""
    kept = []
    while len(order):
        best, order = order[0], order[1:]
        kept.append(best)
        own, rest = corners[best], corners[order]
        shared = (np.minimum(own[1], rest[:, 1]) - np.maximum(own[0], rest[:, 0])).clip(0).prod(axis=1)
        union = (own[1] - own[0]).prod() + (rest[:, 1] - rest[:, 0]).prod(axis=1) - shared
        alike = True if classes is None else classes[order] == classes[best]
        order = order[~((shared > limit * union) & alike)]
    return np.array(kept, int)


def _points(values: np.ndarray, landmark_format: str) -> np.ndarray:
    """Returns a box's landmarks as [points, (x, y)]."""
    pairs = values.reshape(2, -1).T if landmark_format in ("xxyy", "yyxx") else values.reshape(-1, 2)
    return (pairs[:, ::-1] if landmark_format.startswith("y") else pairs).astype(np.float64)


def _corners(values: np.ndarray, box_format: str) -> np.ndarray:
    """Returns the boxes as [boxes, (top left, bottom right), (x, y)]."""
    first, second = values[:, :2], values[:, 2:]
    pairs = {
        "xyxy": (first, second),
        "yxyx": (first[:, ::-1], second[:, ::-1]),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }
    return np.stack(pairs[box_format], axis=1)
