"""Masks and generated images as base64 PNG."""

import base64
import colorsys
import io

import numpy as np
from PIL import Image as Pillow

from deployments.contract.manifest import Readout
from deployments.images.resize import Frame
from deployments.images.scale import RANGES
from deployments.outputs.classes import activate, finite


def class_color(number: int) -> list[int]:
    """Returns a class's RGB colour. Hues step by the golden ratio, so neighbours never look alike."""
    return [round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.75, min(number, 1))]


# Pixel values are class numbers; the palette only makes them visible.
_PALETTE = bytes(part for number in range(256) for part in class_color(number))


def read_mask(values: np.ndarray, readout: Readout, frame: Frame | None) -> str:
    planes = _channels_last(values, readout)
    if planes.shape[2] > 1:
        finite(planes.max())  # only the largest, since a logit of minus infinity is valid
        classes = planes.argmax(axis=2)
    elif planes.dtype.kind == "f":
        cut = 0.5 if readout.threshold is None else readout.threshold
        classes = finite(activate(planes[..., 0], readout.activation)) > cut
    else:
        classes = planes[..., 0]
    return mask_as_png(classes, frame)


def mask_as_png(classes: np.ndarray, frame: Frame | None = None) -> str:
    small = classes.max() < 256
    mask = Pillow.fromarray(classes.astype(np.uint8 if small else np.uint16, copy=False))
    if frame:
        mask = _over_original(mask, frame)
    if small:
        mask.putpalette(_PALETTE)
    return as_png(mask)


def read_image(values: np.ndarray, readout: Readout, bgr: bool, rounded: Frame | None = None) -> str:
    """Reads an output as a PNG. `rounded` is the frame of an input whose rounded sides are to be undone."""
    planes = _channels_last(values, readout)
    low, high = RANGES[readout.scale]
    levels = (finite(planes).astype(np.float32) - low) * (255 / (high - low))
    image = _as_image(levels[..., ::-1] if bgr and levels.shape[2] == 3 else levels)
    if rounded:
        sides = zip(image.size, rounded.original, rounded.target, strict=True)
        width, height = (max(1, round(side * own / fed)) for side, own, fed in sides)
        image = image.resize((width, height), Pillow.Resampling.BICUBIC)
    return as_png(image)


def levels_as_png(levels: np.ndarray) -> str:
    return as_png(_as_image(levels))


def _as_image(levels: np.ndarray) -> Pillow.Image:
    """Makes an image of [height, width, channels] on a scale of 0 to 255."""
    pixels = np.clip(np.rint(levels), 0, 255).astype(np.uint8)
    return Pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _channels_last(values: np.ndarray, readout: Readout) -> np.ndarray:
    if values.ndim == 2:
        return values[..., None]
    return values.transpose(1, 2, 0) if readout.channels_first else values


def _over_original(mask: Pillow.Image, frame: Frame) -> Pillow.Image:
    """Undoes the padding, cropping and resizing. What the model never saw is class 0."""
    x, y = mask.width / frame.target[0], mask.height / frame.target[1]
    left, top, right, bottom = frame.placed
    seen = (left * x, top * y, min(right * x, mask.width), min(bottom * y, mask.height))
    left, top, right, bottom = (round(edge) for edge in frame.kept)
    size = (max(1, right - left), max(1, bottom - top))
    canvas = Pillow.new(mask.mode, frame.original)
    canvas.paste(mask.resize(size, Pillow.Resampling.NEAREST, seen), (left, top))
    return canvas


def as_png(image: Pillow.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()
