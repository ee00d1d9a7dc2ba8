"""Detections as boxes in the pixels of the upright original."""

from typing import Any

import numpy as np

from deployments.contract.manifest import Readout
from deployments.contract.signature import Tensors
from deployments.images.resize import Frame
from deployments.outputs.classes import activate, shortest

# Fractions may overshoot 1 a little; a box in pixels that ends this near the corner is no box.
_LARGEST_FRACTION = 2.0
_MOST_TO_COMPARE = 3000


def read_boxes(outputs: Tensors, readout: Readout, frame: Frame) -> list[dict[str, Any]]:
    values, table = _boxes_and_scores(outputs, readout)
    if not len(values):
        return []
    in_fractions = np.abs(values).max() <= _LARGEST_FRACTION
    is_fraction = readout.box_units == "fraction" or (readout.box_units is None and in_fractions)
    unit = frame.target if is_fraction else (1, 1)
    corners = _corners(values.astype(np.float64), readout.box_format) * unit

    scores = indices = None
    order = np.arange(int(outputs[readout.count].item()) if readout.count else len(values))
    if table is not None:
        first = int(readout.has_background and table.shape[1] > 1)
        scores = table[:, first:].max(axis=1)
        indices = table[:, first:].argmax(axis=1) + first if table.shape[1] > 1 or readout.layout else None
        order = order[scores[order] >= (0.5 if readout.threshold is None else readout.threshold)]
        order = order[np.argsort(-scores[order], kind="stable")]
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
            index = int(indices[row])
            box |= {"index": index, "label": readout.labels.get(index, str(index))}
        if readout.landmarks:
            points = _points(
                outputs[readout.landmarks].reshape(len(values), -1)[row], readout.landmark_format
            )
            box["landmarks"] = frame.to_original(points * unit).round(2).tolist()
        boxes.append(box)
    return boxes


def _boxes_and_scores(outputs: Tensors, readout: Readout) -> tuple[np.ndarray, np.ndarray | None]:
    """[boxes, 4], and [boxes, classes] if there are scores."""
    values = outputs[readout.tensor]
    if readout.layout == "yolov5":  # the chance of an object, then those of the classes if it is one
        return values[:, :4], values[:, 4:5] * values[:, 5:]
    if readout.layout == "yolov8":
        return values[:4].T, values[4:].T
    values = values.reshape(-1, 4)
    if not (readout.scores and len(values)):
        return values, None
    return values, activate(outputs[readout.scores].reshape(len(values), -1), readout.activation)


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
    """[points, (x, y)]"""
    pairs = values.reshape(2, -1).T if landmark_format in ("xxyy", "yyxx") else values.reshape(-1, 2)
    return (pairs[:, ::-1] if landmark_format.startswith("y") else pairs).astype(np.float64)


def _corners(values: np.ndarray, box_format: str) -> np.ndarray:
    """[boxes, (top left, bottom right), (x, y)]"""
    first, second = values[:, :2], values[:, 2:]
    pairs = {
        "xyxy": (first, second),
        "yxyx": (first[:, ::-1], second[:, ::-1]),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }
    return np.stack(pairs[box_format], axis=1)
