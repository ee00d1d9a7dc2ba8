"""Which kind of answer a model gives, where the settings name none."""

import numpy as np

from deployments.contract.settings import Kind, OutputSettings
from deployments.outputs.classes import activate
from deployments.prepare.readouts.boxes import has_anchors
from deployments.prepare.readouts.evidence import OutputSample, first_is_channels, is_vector
from deployments.prepare.readouts.yolo import yolo_layout

_LEAST_SIDE = 8


def shown_kind(evidence: OutputSample, settings: OutputSettings) -> Kind:
    """Returns the kind that the settings or the model's last activation leave no doubt of, or `raw`."""
    row = evidence.row
    if settings.alphabet:
        return "text"
    if (
        "detection_boxes" in row
        or settings.box_format
        or settings.box_units
        or settings.layout
        or settings.task
        or settings.nms
    ):
        return "boxes"
    names = [settings.tensor] if settings.tensor else [n for n in row if row[n].dtype.kind == "f"]
    vectors = [name for name in names if is_vector(row[name])]
    if vectors and settings.activation in ("softmax", "sigmoid"):
        return "classes"
    vectors = [name for name in vectors if settings.tensor or not evidence.why_no_scores(name)]
    if vectors and settings.labels:
        return "classes"
    ended = [name for name in names if evidence.activation(name) != "none"]
    if len(ended) != 1 or evidence.is_ranked(ended[0]):
        return "raw"
    # With several heads, reading one as classes would hide the others, unless they are just its logits.
    scores, activation = row[ended[0]], evidence.activation(ended[0])
    for other in (row[name] for name in names if name not in ended):
        if other.shape != scores.shape or not np.allclose(activate(other, activation), scores, atol=1e-5):
            return "raw"
    if ended[0] in vectors:
        return "classes"
    return "mask" if activation == "softmax" and scores.ndim == 3 and min(scores.shape[:2]) >= 8 else "raw"


def likely_kind(evidence: OutputSample, settings: OutputSettings) -> Kind:
    """Guesses the kind from the outputs' shapes, for a model whose `shown_kind` is raw."""
    row = {settings.tensor: evidence.row[settings.tensor]} if settings.tensor else evidence.row
    if evidence.recipe is None:
        return "raw"
    if evidence.recipe.feed != "hook" and (yolo_layout(evidence) or has_anchors(evidence)):
        return "boxes"
    if settings.labels and (evidence.ctc_classes or looks_like_text(evidence)):
        return "text"
    (name, values), *others = row.items()
    if others or values.ndim not in (2, 3) or values.dtype == object:
        return "raw"
    shape = (
        (*values.shape[1:], values.shape[0]) if first_is_channels(values.shape) else (*values.shape, 1)[:3]
    )
    height, width, channels = shape
    down, across = height / evidence.size[0], width / evidence.size[1]
    if min(height, width) < _LEAST_SIDE or abs(down / across - 1) > 0.1:
        return "raw"
    op, covers = evidence.last_ops[name], down > 0.9
    if values.dtype.kind != "f":
        return (
            "mask" if channels == 1 and values.dtype != np.uint8 else "image" if channels in (3, 4) else "raw"
        )
    if channels == 1 and down < 1.1 and op == "sigmoid":
        return "mask"
    if (
        channels > 1
        and op not in ("relu", "tanh")
        and (settings.labels or (covers and channels not in (3, 4)))
    ):
        return "mask"
    if channels == 1 and covers and op == "relu" and evidence.recipe.channels > 1 and values.max() < 2:
        return "mask"
    is_image = channels == evidence.recipe.channels or (channels in (1, 3) and op in ("sigmoid", "tanh"))
    return "image" if covers and is_image else "raw"


def looks_like_text(evidence: OutputSample) -> bool:
    """Whether the only output has a row of scores for each step along a line of text."""
    values, *others = evidence.row.values()
    is_table = not others and values.ndim == 2 and values.dtype.kind == "f"
    size = evidence.recipe.size if evidence.recipe else evidence.size
    is_line = None in size or max(evidence.size) >= 2 * min(evidence.size)
    return is_table and is_line and 2 <= len(values) <= max(evidence.size) and values.shape != evidence.size
