"""Fits an image to a model's size, pixel for pixel as Pillow, OpenCV or TensorFlow would."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image as Pillow
from PIL import ImageColor

from deployments.contract.manifest import Recipe
from deployments.images import compiled
from deployments.images.compiled import CropBox
from deployments.images.decode import Decoded, check_pixels

_ROUNDINGS: dict[str | None, Callable[[float], float]] = {None: float, "down": math.floor, "nearest": round}


@dataclass(slots=True, frozen=True)
class Frame:
    """Which part of the upright original lies where in the model's input."""

    original: tuple[int, int]
    kept: CropBox
    target: tuple[int, int]
    placed: tuple[int, int, int, int]

    @classmethod
    def whole(cls, size: tuple[int, int]) -> "Frame":
        """Returns the frame of an image that is fed as it is."""
        return cls(size, (0, 0, *size), size, (0, 0, *size))

    def to_original(self, points: np.ndarray, clip: bool = True) -> np.ndarray:
        """Maps [..., (x, y)] from the input's pixels to the original's."""
        kept, placed = np.reshape(self.kept, (2, 2)), np.reshape(self.placed, (2, 2))
        scale = (kept[1] - kept[0]) / (placed[1] - placed[0])
        mapped: np.ndarray = (points - placed[0]) * scale + kept[0]
        return mapped.clip(0, self.original) if clip else mapped

    def to_input(self, points: np.ndarray) -> np.ndarray:
        """Maps [..., (x, y)] from the original's pixels to the input's."""
        kept, placed = np.reshape(self.kept, (2, 2)), np.reshape(self.placed, (2, 2))
        return np.asarray((points - kept[0]) * (placed[1] - placed[0]) / (kept[1] - kept[0]) + placed[0])


@lru_cache(maxsize=256)  # small images, for which this counts, come in few sizes
def plan_frame(original: tuple[int, int], recipe: Recipe) -> Frame:
    width, height = original
    want_height, want_width = (None, None) if recipe.resize == "none" else recipe.size
    if want_width is None:
        want_width = max(1, round(width * want_height / height)) if want_height else width
    if want_height is None:
        want_height = max(1, round(height * want_width / width))
    if (step := recipe.side_multiple) > 1:
        fixed = (None, None) if recipe.resize == "none" else recipe.size
        want_height = fixed[0] or step * max(1, round(want_height / step))
        want_width = fixed[1] or step * max(1, round(want_width / step))
    kept: CropBox = (0, 0, width, height)
    placed = (0, 0, want_width, want_height)
    if recipe.resize in ("crop", "stretch-crop"):
        kept = _centre(original, (want_width, want_height), recipe)
    elif recipe.resize == "pad":
        grow = min(want_width / width, want_height / height)
        inner_width, inner_height = max(1, round(width * grow)), max(1, round(height * grow))
        x, y = (want_width - inner_width) // 2, (want_height - inner_height) // 2
        placed = (x, y, x + inner_width, y + inner_height)
    return Frame(original, kept, (want_width, want_height), placed)


def _centre(original: tuple[int, int], target: tuple[int, int], recipe: Recipe) -> CropBox:
    """Returns the part of the original that a crop keeps."""

    def size(exact: float) -> float:
        return math.floor(exact + 1e-6) if recipe.crop_rounding else exact

    # The picture's size if it were resized first, and then cropped.
    whole = [size(side / recipe.crop_fraction) for side in target]
    if recipe.resize == "crop":
        grow = max(whole[0] / original[0], whole[1] / original[1])
        whole = [size(side * grow) for side in original]
    (left, right), (top, bottom) = (
        (max(0, start * own / resized), min(own, (start + wanted) * own / resized))
        for own, resized, wanted in zip(original, whole, target, strict=True)
        for start in [_ROUNDINGS[recipe.crop_rounding]((resized - wanted) / 2)]
    )
    return left, top, right, bottom


def fit(decoded: Decoded, recipe: Recipe, max_pixels: float) -> tuple[np.ndarray, Frame]:
    """Resizes to RGB [height, width, channels]: uint8, or float32 where rounding would lose detail."""
    size, original = decoded.image.size, decoded.size
    frame = plan_frame(original, recipe)
    check_pixels(frame.target, max_pixels)  # a thin strip, stretched to a height, can be vast
    left, top, right, bottom = frame.placed
    kept, x, y = frame.kept, size[0] / original[0], size[1] / original[1]
    box = (kept[0] * x, kept[1] * y, min(kept[2] * x, size[0]), min(kept[3] * y, size[1]))
    pixels = _resample(decoded.image, box, (right - left, bottom - top), recipe.filter)
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    if pixels.shape[2] < recipe.channels:
        alpha = [np.full_like(pixels, 255)] * (recipe.channels - 3)
        pixels = np.concatenate([pixels] * 3 + alpha, axis=2)
    if frame.placed != (0, 0, *frame.target):
        canvas = np.empty((frame.target[1], frame.target[0], recipe.channels), pixels.dtype)
        mode = {1: "L", 3: "RGB", 4: "RGBA"}[recipe.channels]
        canvas[:] = ImageColor.getcolor(recipe.pad_color, mode)
        canvas[top:bottom, left:right] = pixels
        pixels = canvas
    return pixels, frame


def _resample(image: Pillow.Image, box: CropBox, size: tuple[int, int], name: str) -> np.ndarray:
    if size == image.size and box == (0, 0, *size):
        return np.asarray(image)
    library, _, method = name.partition("-")
    if not method:
        return compiled.resize(image, box, size, name)
    # Only Pillow crops at fractions of a pixel.
    left, top = int(box[0]), int(box[1])
    across, down = max(1, int(box[2] - box[0] + 1e-6)), max(1, int(box[3] - box[1] + 1e-6))
    pixels = np.asarray(image)[top : top + down, left : left + across]
    if library == "opencv":
        return _opencv(pixels, size, method)
    if name == "tf-bilinear":
        # The same arithmetic as TensorFlow's, without the seconds that importing it takes.
        return _opencv(pixels.astype(np.float32), size, "bilinear")
    return _tensorflow(pixels, size, method, legacy=library == "tf1")


def _opencv(pixels: np.ndarray, size: tuple[int, int], method: str) -> np.ndarray:
    import cv2

    cv2.setNumThreads(1)  # images are already decoded side by side
    flag = {"bilinear": "LINEAR", "bicubic": "CUBIC", "lanczos": "LANCZOS4"}.get(method, method)
    return np.asarray(cv2.resize(pixels, size, interpolation=getattr(cv2, f"INTER_{flag.upper()}")))


def _tensorflow(pixels: np.ndarray, size: tuple[int, int], method: str, legacy: bool) -> np.ndarray:
    from deployments.machine.libraries import tensorflow

    tf = tensorflow()
    method, _, antialias = method.partition("-")
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    with tf.device("/CPU:0"):
        if legacy:
            return np.asarray(tf.compat.v1.image.resize(pixels, size[::-1], method))
        return np.asarray(tf.image.resize(pixels, size[::-1], method, antialias=bool(antialias)))
