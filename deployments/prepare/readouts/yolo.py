"""How YOLO's outputs are read: one table of boxes, and for masks the prototypes that they are mixed from."""

import math
from contextlib import suppress

import numpy as np

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Readout
from deployments.contract.settings import BoxLayout, OutputSettings
from deployments.outputs.detections import as_points, class_numbers, values_per_point
from deployments.prepare.labels.classes import Classes
from deployments.prepare.labels.source import LabelSource
from deployments.prepare.readouts.check import check_readout, probed_boxes, probed_classes
from deployments.prepare.readouts.evidence import Misreading, OutputSample
from deployments.prepare.readouts.units import shown_units, unknown_units

LAYOUTS: tuple[BoxLayout, ...] = ("end2end", "yolov8", "yolov5")
USUAL_NMS = 0.45
# The values of each box before its classes' scores. `end2end` has a score and a class number in their place.
_LEADING = {"yolov8": 4, "yolov5": 5, "end2end": 6}
_USUAL_ROWS = 300  # of an end-to-end export
_MEDIAN = 0.5  # its boxes cover the picture, and some reach far beyond it


def yolo_layout(evidence: OutputSample) -> BoxLayout | None:
    """Recognises a layout by its shape: v8 has a column for each cell of three grids, and v5 three rows."""
    cells = sum(math.prod(math.ceil(side / stride) for side in evidence.size) for stride in (8, 16, 32))
    table, *others = [each for each in evidence.row.values() if each.ndim == 2] or [np.empty((0, 0))]
    if others or min(table.shape) < 5:
        return None
    prototypes, _, planes = _prototypes(evidence)
    has_nothing_else = len(evidence.row) == (2 if prototypes else 1)
    if has_nothing_else and table.shape == (_USUAL_ROWS, _LEADING["end2end"] + planes):
        with suppress(ValueError):
            class_numbers(table[table[:, 4] > 0, 5], None)
            return "end2end"
    return "yolov5" if len(table) == 3 * cells else "yolov8" if table.shape[1] == cells else None


def plan_yolo(evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> Readout:
    layout = settings.layout or _fitting_layout(evidence, settings, source)
    readout = _in_layout(layout, evidence, settings, source)
    check_readout(readout, evidence)  # before its units and labels are judged by what it reads
    boxes = probed_boxes(readout, evidence)
    units = settings.box_units or shown_units([each.coordinates for each in boxes], _MEDIAN)
    # With NMS inside, it may find nothing in our photos. The exports for TensorFlow give fractions.
    if not units and evidence.stated.is_yolo and evidence.recipe:
        units = "pixels" if evidence.recipe.layout == "chw" else "fraction"
    if not units:
        raise unknown_units(readout.tensor)
    # Some TFLite exports give their boxes as fractions, and their landmarks in pixels.
    points = [
        as_points(each.extras, readout.landmark_format)[..., :2]
        for each in boxes
        if readout.landmarks and each.extras is not None
    ]
    labels = source.fitted(Classes(readout.class_count, probed_classes(boxes).max(initial=0), has_gaps=True))
    return readout.model_copy(
        update={"box_units": units, "landmark_units": shown_units(points, _MEDIAN), "labels": labels}
    )


def _fitting_layout(evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> BoxLayout:
    """Tries each layout, since the metadata of many exports does not say which they have."""
    for layout in LAYOUTS if evidence.stated.is_yolo or settings.task else ():
        with suppress(LoadError):
            check_readout(_in_layout(layout, evidence, settings, source), evidence)
            return layout
    return yolo_layout(evidence) or "yolov8"


def _in_layout(
    layout: BoxLayout, evidence: OutputSample, settings: OutputSettings, source: LabelSource
) -> Readout:
    row = evidence.row
    shapes = listing(f"{name!r} {list(values.shape)}" for name, values in row.items())
    tables = [name for name in ([settings.tensor] if settings.tensor else row) if row[name].ndim == 2]
    if len(tables) != 1:
        raise Misreading(layout, f"that is one table of boxes, and they are {shapes}")
    prototypes, first, planes = _prototypes(evidence)
    task = settings.task or ("segment" if prototypes else "detect")
    if task == "segment" and not prototypes:
        raise Misreading(layout, f"`task: segment` needs prototypes for its masks, and they are {shapes}")
    boxes, values = row[tables[0]].shape[:: -1 if layout == "yolov8" else 1]
    if (shown := yolo_layout(evidence)) not in (None, layout):
        raise Misreading(layout, f"{shapes} is laid out as `{shown}`")
    if boxes < values and layout not in ("end2end", shown):
        raise Misreading(layout, f"{shapes} would be {boxes} boxes with {values} values each")
    left, count = values - _LEADING[layout], len(evidence.stated.names) or None
    if task == "pose" and layout != "end2end" and not (count := count or len(source.read(Classes()))):
        raise LoadError("`task: pose` needs `output.labels`, to tell the classes' scores from the landmarks.")
    extras = {"detect": 0, "obb": 1, "segment": planes}.get(task)
    if layout != "end2end":
        count = count or max(1, left - (extras or 0))
        left -= count
    landmark_format = settings.landmark_format or "xyv"
    if left != extras and (task != "pose" or left <= 0 or left % values_per_point(landmark_format)):
        of_classes = f" with {count} classes" if evidence.stated.names else ""
        raise Misreading(layout, f"{values} values for each box don't fit `task: {task}`{of_classes}")
    return Readout(
        kind="boxes",
        tensor=tables[0],
        layout=layout,
        task=task,
        class_count=count,
        box_format=settings.box_format or ("xyxy" if layout == "end2end" and task != "obb" else "cxcywh"),
        nms=settings.nms or (None if layout == "end2end" else USUAL_NMS),
        prototypes=prototypes if task == "segment" else None,
        channels_first=first,
        landmarks=tables[0] if task == "pose" else None,
        landmark_format=landmark_format,
    )


def _prototypes(evidence: OutputSample) -> tuple[str | None, bool, int]:
    """Returns the output with planes of the picture's proportions, whether they come first, and how many."""
    usual = evidence.recipe is not None and evidence.recipe.layout == "chw"
    for name, values in evidence.row.items():
        for first in (usual, not usual) if values.ndim == 3 else ():
            planes, height, width = values.shape if first else values.transpose(2, 0, 1).shape
            if height * evidence.size[1] == width * evidence.size[0]:
                return name, first, planes
    return None, False, 0
