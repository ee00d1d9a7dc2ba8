"""Puts boxes of text in the order in which a person reads them."""

import numpy as np

from deployments.contract.request import Box
from deployments.pipeline.regions import corners_of


def in_lines(boxes: list[Box]) -> list[list[Box]]:
    """Sorts boxes into lines, top to bottom and left to right, on a page that may be askew."""
    if not boxes:
        return []
    corners = np.nan_to_num([corners_of(box) for box in boxes])
    across, heights = corners[:, 1] - corners[:, 0], np.linalg.norm(corners[:, 3] - corners[:, 0], axis=1)
    # A short box is always upright, and so says nothing of the page.
    angles = np.arctan2(across[:, 1], across[:, 0])[np.linalg.norm(across, axis=1) >= 3 * heights]
    skew = np.median(angles) if angles.size else 0
    x, y = (corners.mean(axis=1) @ [[np.cos(skew), -np.sin(skew)], [np.sin(skew), np.cos(skew)]]).T
    lines: list[list[int]] = []
    for at in np.argsort(y, kind="stable"):
        if lines and y[at] - y[lines[-1]].mean() < min(heights[at], heights[lines[-1]].max()) / 2:
            lines[-1].append(at)
        else:
            lines.append([at])
    return [[boxes[at] for at in sorted(line, key=lambda at: x[at])] for line in lines]
