"""A detector's outputs as one row for each box, whatever their layout."""

from dataclasses import dataclass

import numpy as np

from deployments.contract.manifest import Readout
from deployments.contract.signature import Tensors
from deployments.outputs.classes import activate, finite

# Quantized numbers miss their true values by a step or two.
_LEEWAY_OF_A_CHANCE = 0.02
_LEEWAY_OF_A_CLASS = 0.2


@dataclass(frozen=True)
class Detections:
    coordinates: np.ndarray
    """[boxes, 4], in the readout's `box_format` and `box_units`."""
    scores: np.ndarray | None = None
    """[boxes, classes], or [boxes, 1] for one score each."""
    classes: np.ndarray | None = None
    extras: np.ndarray | None = None
    """[boxes, values]: each box's landmarks, its angle, or the weights of its mask's prototypes."""

    def only(self, rows: np.ndarray) -> "Detections":
        others = (None if each is None else each[rows] for each in (self.scores, self.classes, self.extras))
        return Detections(self.coordinates[rows], *others)


def detections(outputs: Tensors, readout: Readout) -> Detections:
    values = outputs[readout.tensor]
    if readout.layout == "end2end":
        return Detections(values[:, :4], values[:, 4:5], values[:, 5], values[:, 6:])
    if readout.layout == "yolov5":  # the chance of an object, then those of the classes if it is one
        end = 5 + (readout.class_count or 0)
        return Detections(values[:, :4], values[:, 4:5] * values[:, 5:end], None, values[:, end:])
    if readout.layout == "yolov8":
        end = 4 + (readout.class_count or 0)
        return Detections(values[:4].T, values[4:end].T, None, values[end:].T)
    boxes = values.reshape(-1, 4)
    used = slice(int(finite(outputs[readout.count]).item()) if readout.count else None)
    if not len(boxes):
        return Detections(boxes)

    def table(name: str) -> np.ndarray:
        return outputs[name].reshape(len(boxes), -1)[used]

    return Detections(
        boxes[used],
        activate(table(readout.scores), readout.activation) if readout.scores else None,
        outputs[readout.classes].reshape(-1)[used] if readout.classes else None,
        table(readout.landmarks) if readout.landmarks else None,
    )


def as_corners(coordinates: np.ndarray, box_format: str) -> np.ndarray:
    """Returns the boxes as [boxes, (top left, bottom right), (x, y)]."""
    first, second = coordinates[:, :2].astype(np.float64), coordinates[:, 2:].astype(np.float64)
    pairs = {
        "xyxy": (first, second),
        "yxyx": (first[:, ::-1], second[:, ::-1]),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }
    return np.stack(pairs[box_format], axis=1)


def values_per_point(landmark_format: str | None) -> int:
    return 3 if landmark_format == "xyv" else 2


def as_points(extras: np.ndarray, landmark_format: str) -> np.ndarray:
    """Returns landmarks as [boxes, points, (x, y)], with a third value where each has a score."""
    if landmark_format in ("xxyy", "yyxx"):
        points = extras.reshape(len(extras), 2, extras.shape[1] // 2).transpose(0, 2, 1)
    else:
        width = values_per_point(landmark_format)
        points = extras.reshape(len(extras), extras.shape[1] // width, width)
    return (points[..., ::-1] if landmark_format.startswith("y") else points).astype(np.float64)


def check_chances(scores: np.ndarray) -> None:
    """Raises `ValueError` unless the scores run from 0 to 1. NaN passes, as it has its own error."""
    known = scores[np.isfinite(scores)]
    if known.size and (known.min() < -_LEEWAY_OF_A_CHANCE or known.max() > 1 + _LEEWAY_OF_A_CHANCE):
        raise ValueError(f"its scores run from {known.min():.3g} to {known.max():.3g}, and not from 0 to 1")


def class_numbers(values: np.ndarray, count: int | None) -> np.ndarray:
    """Returns values as class numbers. Raises `ValueError` for one that is not whole, or out of range."""
    numbers = np.rint(values)
    wrong = (abs(values - numbers) > _LEEWAY_OF_A_CLASS) | (numbers < 0) | (numbers >= (count or np.inf))
    if wrong.any():
        allowed = f"from 0 to {count - 1}" if count else "of 0 or more"
        raise ValueError(f"it gives the class {values[wrong][0]:.4g}, which is no whole number {allowed}")
    return np.asarray(numbers, int)
