"""Detections as boxes in the pixels of the upright original."""

from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout
from deployments.contract.signature import Tensors
from deployments.images.resize import Frame
from deployments.outputs.box_masks import mixed_mask
from deployments.outputs.classes import finite, shortest
from deployments.outputs.detections import as_corners, as_points, check_chances, class_numbers, detections
from deployments.outputs.lines import box_around

# Fractions may overshoot 1, but not by this much.
LARGEST_FRACTION = 4.0
_MOST_TO_COMPARE = 3000
_MOST_MASKS = 300


def read_boxes(outputs: Tensors, readout: Readout, frame: Frame) -> list[dict[str, Any]]:
    """Reads a detector's boxes. Only the rows that are read must be finite, since the rest may be padding."""
    found = detections(outputs, readout)
    rows, scores, classes = np.arange(len(found.coordinates)), None, None
    if (table := found.scores) is not None:
        first = int(readout.has_background and table.shape[1] > 1)
        best = finite(table[:, first:].max(axis=1))
        rows = rows[best >= (0.5 if readout.threshold is None else readout.threshold)]
        rows = rows[np.argsort(-best[rows], kind="stable")][: _MOST_TO_COMPARE if readout.nms else None]
        scores = best[rows]
        if not readout.any_scores:  # the probes may have shown no box
            check_chances(scores)
        if table.shape[1] > 1 or readout.layout:
            classes = table[rows, first:].argmax(axis=1) + first
    if found.classes is not None:
        classes = class_numbers(finite(found.classes[rows]), readout.class_count)
    coordinates = finite(found.coordinates[rows])
    reach = coordinates[:, : 2 if readout.box_format == "cxcywh" else 4].max(initial=0)  # a size may be wild
    if readout.box_units == "fraction" and reach > LARGEST_FRACTION:
        message = f"The boxes are taken to be fractions, but this input's reach {reach:.3g}."
        raise TagserveError("model_error", f"{message} Set `output: {{box_units: pixels}}`.")
    corners = as_corners(coordinates, readout.box_format) * _unit(readout.box_units, frame)
    extras = np.empty((len(rows), 0)) if found.extras is None else finite(found.extras[rows])
    if readout.task == "obb":
        corners = _turned(corners, extras[:, 0])
    kept = _without_overlaps(corners, classes, readout.nms) if readout.nms else range(len(rows))

    boxes, places = [], frame.to_original(corners, clip=readout.task != "obb")
    for at in kept[: _MOST_MASKS if readout.prototypes else None]:
        if readout.task == "obb":
            box = box_around(places[at], frame.original)
        else:
            box = dict(zip(("x1", "y1", "x2", "y2"), places[at].round(2).ravel().tolist(), strict=True))
        if scores is not None:
            box["score"] = shortest(scores[at])
        if classes is not None:
            box |= {"index": (index := int(classes[at])), "label": readout.labels.get(index, str(index))}
        if readout.landmarks:
            box |= _landmarks(extras[at], readout, frame)
        if readout.prototypes:
            planes = outputs[readout.prototypes]
            box["mask"] = mixed_mask(
                box, extras[at], planes if readout.channels_first else planes.transpose(2, 0, 1), frame
            )
        boxes.append(box)
    return boxes


def _unit(units: str, frame: Frame) -> tuple[int, int]:
    return frame.target if units == "fraction" else (1, 1)


def _landmarks(values: np.ndarray, readout: Readout, frame: Frame) -> dict[str, Any]:
    (points,) = as_points(values[None], readout.landmark_format)
    fed = points[:, :2] * _unit(readout.landmark_units or readout.box_units, frame)
    scores = {"landmark_scores": points[:, 2].round(4).tolist()} if points.shape[1] > 2 else {}
    return {"landmarks": frame.to_original(fed).round(2).tolist()} | scores


def _turned(corners: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Turns boxes about their centres, and returns their four corners, clockwise from the top left."""
    quarters = np.rint(angles / (np.pi / 2))
    sides = corners[:, 1] - corners[:, 0]
    sides = np.where(quarters[:, None] % 2, sides[:, ::-1], sides)
    tilts = angles - quarters * (np.pi / 2)
    axes = np.array([[np.cos(tilts), np.sin(tilts)], [-np.sin(tilts), np.cos(tilts)]]).transpose(2, 0, 1)
    upright = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]]) * sides[:, None]
    return np.asarray(upright @ axes + corners.mean(axis=1, keepdims=True))


def _without_overlaps(corners: np.ndarray, classes: np.ndarray | None, limit: float) -> list[int]:
    """Drops each box whose intersection over union with an earlier one of its class is above the limit."""
    low, high, is_turned = corners.min(axis=1), corners.max(axis=1), corners.shape[1] == 4
    sides = np.linalg.norm(corners[:, [1, 3]] - corners[:, [0]], axis=2) if is_turned else high - low
    kept, areas, rest = [], sides.prod(axis=1), np.arange(len(corners))
    while len(rest):
        best, rest = rest[0], rest[1:]
        kept.append(best)
        shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(axis=1)
        if classes is not None:
            shared[classes[rest] != classes[best]] = 0
        for at in np.flatnonzero(shared) if is_turned else ():
            shared[at] = _shared_area(corners[best], corners[rest[at]])
        rest = rest[shared <= limit * (areas[best] + areas[rest] - shared)]
    return kept


def _shared_area(one: np.ndarray, other: np.ndarray) -> float:
    import cv2

    return float(cv2.intersectConvexConvex(one.astype(np.float32), other.astype(np.float32))[0])
