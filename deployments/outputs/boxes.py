"""Detections as boxes in the pixels of the upright original."""

from typing import Any

import numpy as np

from deployments.contract.manifest import Readout
from deployments.contract.signature import Tensors
from deployments.images.resize import Frame
from deployments.outputs.classes import activate, shortest

# Fractions may overshoot 1 a little; a box in pixels that ends this near the corner is no box.
_LARGEST_FRACTION = 2.0


def read_boxes(outputs: Tensors, readout: Readout, frame: Frame) -> list[dict[str, Any]]:
    values = outputs[readout.tensor].reshape(-1, 4).astype(np.float64)
    if not len(values):
        return []
    corners = _corners(values, readout.box_format)
    in_fractions = np.abs(values).max() <= _LARGEST_FRACTION
    if readout.box_units == "fraction" or (readout.box_units is None and in_fractions):
        corners = corners * frame.target
    rounded = frame.to_original(corners).reshape(-1, 4).round(2)

    scores = indices = None
    order = np.arange(int(outputs[readout.count].item()) if readout.count else len(values))
    if readout.scores:
        table = activate(outputs[readout.scores].reshape(len(values), -1), readout.activation)
        scores = table.max(axis=1)
        indices = table.argmax(axis=1) if table.shape[1] > 1 else None
        order = order[np.argsort(-scores[order], kind="stable")]
        order = order[scores[order] >= (0.5 if readout.threshold is None else readout.threshold)]
    if readout.classes:
        indices = outputs[readout.classes].reshape(-1)

    boxes = []
    for row in order:
        box: dict[str, Any] = dict(zip(("x1", "y1", "x2", "y2"), rounded[row].tolist(), strict=True))
        if scores is not None:
            box["score"] = shortest(scores[row])
        if indices is not None:
            index = int(indices[row])
            box |= {"index": index, "label": readout.labels.get(index, str(index))}
        boxes.append(box)
    return boxes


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
