"""A caller's image as a person should see it: upright, in plain colours, and under its mask."""

import base64
import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image as Pillow

from deployments.contract.images import from_base64
from deployments.contract.manifest import Readout, Recipe
from deployments.contract.request import Image, Prediction
from deployments.images.decode import Decoded, decode
from deployments.outputs.png import class_color

_LONGEST_SIDE = 1600
MASK_OPACITY = 140
_MOST_IN_LEGEND = 30


def for_display(image: Image, longest_side: int | None = None) -> Decoded:
    half = longest_side and longest_side // 2  # a fast decode keeps twice what it is asked for
    decoded = decode(
        image, Recipe(input="", scale="raw", size=(half, half), fast_decode=bool(half)), math.inf
    )
    if longest_side:
        decoded.image.thumbnail((longest_side, longest_side))
    if decoded.image.mode == "F":  # deep grey states no range
        values = np.nan_to_num(np.asarray(decoded.image))
        levels = (values - values.min()) * (255 / (float(np.ptp(values)) or 1))
        decoded.image = Pillow.fromarray(levels.astype(np.uint8)).convert("RGB")
    return decoded


def lay_mask_over(photo: Pillow.Image, mask: str) -> dict[int, float]:
    """Tints the photo with each class but 0, and returns each class's part of the picture."""
    classes = np.asarray(from_base64(mask).resize(photo.size, Pillow.Resampling.NEAREST))
    counts = np.bincount(classes.reshape(-1))
    colors = np.array([(*class_color(at), MASK_OPACITY * bool(at)) for at in range(len(counts))], np.uint8)
    layer = Pillow.fromarray(colors[classes])
    photo.paste(layer, mask=layer)
    return {int(at): float(counts[at] / classes.size) for at in np.flatnonzero(counts)}


def original(
    image: Image, prediction: Prediction, readout: Readout, longest_side: int = _LONGEST_SIDE
) -> dict[str, Any]:
    """Builds the original for `preview=all`, as an upright JPEG, which every browser shows correctly."""
    decoded = for_display(image, longest_side)
    parts = {}
    if readout.kind == "mask":
        with suppress(KeyError, TypeError, ValueError, OSError):  # a `python` step may have replaced it
            parts = lay_mask_over(decoded.image, prediction["mask"])
    decoded.image.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    legend = [
        {
            "index": index,
            "label": readout.labels.get(index, str(index)),
            "color": "#" + bytes(class_color(index)).hex() if index else None,
            "part": parts[index],
        }
        for index in sorted(parts, key=lambda index: -parts[index])[:_MOST_IN_LEGEND]
    ]
    width, height = decoded.size
    return {
        "image": base64.b64encode(jpeg.getvalue()).decode(),
        "width": width,
        "height": height,
        "legend": legend,
    }
