"""The mask of one box: a PNG of the pixels that the box touches, with 1 on the object and 0 around it."""

import math
from typing import Any

import numpy as np
from PIL import Image as Pillow

from deployments.contract.images import from_base64
from deployments.contract.request import Box
from deployments.images.resize import Frame
from deployments.outputs.classes import finite
from deployments.outputs.png import as_png, class_color


def bounds(box: Box) -> tuple[int, int, int, int]:
    """Returns the left, top, width and height of a box's mask."""
    left, top = math.floor(box["x1"]), math.floor(box["y1"])
    return left, top, max(1, math.ceil(box["x2"]) - left), max(1, math.ceil(box["y2"]) - top)


def mixed_mask(box: Box, weights: np.ndarray, prototypes: np.ndarray, frame: Frame) -> str:
    """Mixes a mask from [planes, height, width]. Its logits are enlarged, which keeps its edge smooth."""
    logits = Pillow.fromarray(finite(np.tensordot(weights, prototypes, 1).astype(np.float32)))
    left, top, width, height = bounds(box)
    fed = frame.to_input(np.array([[left, top], [left + width, top + height]]))
    seen = (fed * logits.size / frame.target).clip(0, logits.size).ravel().tolist()
    enlarged = logits.resize((width, height), Pillow.Resampling.BILINEAR, tuple(seen))
    return _as_png(np.asarray(enlarged) > 0, box)


def mask_of(box: Box) -> Pillow.Image | None:
    """Returns a box's mask, or None if it has none. A user's function may mean something else by `mask`."""
    try:
        mask = from_base64(box["mask"])
        return mask if mask.size == bounds(box)[2:] and mask.mode == "P" else None
    except (KeyError, TypeError, ValueError, OSError):
        return None


def with_masks_of(box: Box, sources: list[Box], axes: np.ndarray | None = None, origin: Any = (0, 0)) -> Box:
    """Gives a box the union of other boxes' masks, whose points lie at `point @ axes + origin`."""
    left, top, width, height = bounds(box)
    back, parts = np.eye(2) if axes is None else np.linalg.inv(axes), []
    for source in sources:
        if mask := mask_of(source):
            shift = np.subtract((left, top), origin) @ back - bounds(source)[:2]
            matrix = np.column_stack([back.T, shift]).ravel().tolist()
            parts.append(np.asarray(mask.transform((width, height), Pillow.Transform.AFFINE, matrix)))
    return box | {"mask": _as_png(np.logical_or.reduce(parts), sources[0])} if parts else box


def _as_png(inside: np.ndarray, box: Box) -> str:
    mask = Pillow.fromarray(inside.astype(np.uint8))
    mask.putpalette([0, 0, 0, *class_color(box.get("index", 0) + 1)])
    mask.info["transparency"] = 0
    return as_png(mask)
