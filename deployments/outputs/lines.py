"""Lines of text as boxes, from the map of chances that a detector of the DB kind gives."""

from typing import Any

import numpy as np

from deployments.contract.manifest import Readout
from deployments.images.resize import Frame
from deployments.outputs.classes import activate, finite, shortest

_IS_TEXT = 0.3
_LEAST_SIDE = 3
# DB learns each line shrunk by its area over its perimeter, times about this.
_GROWTH = 1.6
# The direction of anything shorter, such as one character, can't be told.
_LEAST_LENGTH_TO_TILT = 2
_MOST_LINES = 3000


def read_lines(values: np.ndarray, readout: Readout, frame: Frame) -> list[dict[str, Any]]:
    import cv2

    chances = activate(
        values.reshape(values.shape[1:] if readout.channels_first else values.shape[:2]), readout.activation
    )
    text = (finite(chances) > _IS_TEXT).astype(np.uint8)
    outlines = cv2.findContours(text, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    least, boxes = 0.5 if readout.threshold is None else readout.threshold, []
    for outline in sorted(outlines, key=cv2.contourArea, reverse=True)[:_MOST_LINES]:
        left, top, width, height = cv2.boundingRect(outline)
        inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [outline - (left, top)], 1)
        score = chances[top : top + height, left : left + width][inside > 0].mean()
        corners = rectangle_around(outline[:, 0] + 0.5)  # an outline runs through its pixels' centres
        across, down = corners[1] - corners[0], corners[3] - corners[0]
        sides = np.linalg.norm([across, down], axis=1)
        if score >= least and sides.min() + 1 >= _LEAST_SIDE:
            growth = 0.5 + _GROWTH * (sides + 1).prod() / (2 * (sides + 1).sum())
            corners += (
                growth * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) @ ([across, down] / sides[:, None])
            )
            fed = corners * frame.target / chances.shape[::-1]
            boxes.append(
                box_around(frame.to_original(fed, clip=False), frame.original) | {"score": shortest(score)}
            )
    return sorted(boxes, key=lambda box: -box["score"])


def rectangle_around(points: np.ndarray) -> np.ndarray:
    """Returns a rectangle around the points, clockwise from the top left, tilted by at most 45 degrees."""
    import cv2

    angle = np.radians((cv2.minAreaRect(points.astype(np.float32))[2] + 45) % 90 - 45)
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    width, height = np.ptp(points @ axes.T, axis=0)
    axes = axes if width >= _LEAST_LENGTH_TO_TILT * height else np.eye(2)
    turned = points @ axes.T
    return np.asarray(corners_between(turned.min(axis=0), turned.max(axis=0)) @ axes)


def corners_between(low: Any, high: Any) -> np.ndarray:
    return np.array([low, (high[0], low[1]), high, (low[0], high[1])], float)


def box_around(corners: np.ndarray, size: tuple[int, int]) -> dict[str, Any]:
    """Returns the box around the corners, clipped to a picture of this size. The corners are not clipped."""
    edges = np.clip([corners.min(axis=0), corners.max(axis=0)], 0, size).round(2).ravel().tolist()
    return dict(zip(("x1", "y1", "x2", "y2"), edges, strict=True)) | {"corners": corners.round(2).tolist()}
