"""The check that every readout must pass: that what it reads from the probes' outputs can be true."""

from contextlib import suppress

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout
from deployments.outputs.classes import activate
from deployments.outputs.detections import Detections, as_corners, check_chances, class_numbers, detections
from deployments.prepare.readouts.evidence import Misreading, OutputSample

# Fewer boxes than this may all happen to be larger than their distance from the corner.
_MANY_BOXES = 100


def check_readout(readout: Readout, evidence: OutputSample) -> None:
    """Raises `Misreading`. The count of labels is checked where they are read, since it decides how."""
    try:
        if readout.kind == "boxes" and readout.layout != "db":
            _check_boxes(readout, probed_boxes(readout, evidence))
        elif readout.kind not in ("raw", "image"):
            for values in evidence.samples(readout.tensor):
                _check_values(readout, values)
    except (ValueError, IndexError) as error:
        raise Misreading(readout.layout or readout.kind, error) from None


def _check_values(readout: Readout, values: np.ndarray) -> None:
    if readout.kind in ("text", "mask") and values.dtype.kind in "iu":
        class_numbers(values[values >= 0], len(readout.alphabet) or None)  # the rest are padding
    elif not (readout.any_scores or (readout.kind == "mask" and readout.activation == "none")):
        check_chances(activate(values.squeeze(), readout.activation))


def probed_boxes(readout: Readout, evidence: OutputSample) -> list[Detections]:
    """Returns each probe's boxes, without the rows that are padding or hold NaN."""
    boxes = []
    for row in evidence.rows:
        with suppress(TagserveError):  # its count is NaN
            values = (found := detections(row, readout)).coordinates
            is_real = np.isfinite(values).all(axis=1) & (values != values[:, :1]).any(axis=1)
            is_scored = found.scores is None or (found.scores != -1).any(axis=1)
            boxes.append(found.only(is_real & is_scored))
    return boxes


def probed_classes(boxes: list[Detections], count: int | None = None) -> np.ndarray:
    """Returns the class numbers that boxes give. A box with no score may have any class, such as -1."""
    numbers = [
        each.classes if each.scores is None else each.classes[each.scores.max(axis=1) > 0]
        for each in boxes
        if each.classes is not None
    ]
    values = np.concatenate([[], *numbers])
    return class_numbers(values[np.isfinite(values)], count)


def _check_boxes(readout: Readout, boxes: list[Detections]) -> None:
    if not readout.any_scores:
        check_chances(
            np.concatenate([[], *(each.scores.ravel() for each in boxes if each.scores is not None)])
        )
    probed_classes(boxes, readout.class_count)
    values = np.unique(np.concatenate([np.empty((0, 4)), *(each.coordinates for each in boxes)]), axis=0)
    corners = as_corners(values, readout.box_format)
    # Not all of them, since a detector's unlikely boxes may be turned inside out.
    if 2 * (corners[:, 1] > corners[:, 0]).all(axis=1).sum() < len(values):
        raise ValueError(f"as `{readout.box_format}`, most of its boxes have no positive width and height")
    if (
        "w" in readout.box_format
        and len(values) >= _MANY_BOXES
        and (values[:, 2:] >= values[:, :2]).mean() > 0.99
    ):
        raise ValueError(f"its boxes hold two corners, and not a size as `{readout.box_format}` does")
