"""Turns pixels into a model's numbers: colour order, scale and layout."""

from functools import lru_cache
from typing import Any

import numpy as np

from deployments.contract.manifest import Recipe

RANGES = {"0..255": (0, 255), "0..1": (0, 1), "-1..1": (-1, 1), "raw": (0, 255)}
AXES = {"hwc": (0, 1, 2, 3), "flat": (0, 1, 2, 3), "chw": (0, 3, 1, 2), "whc": (0, 2, 1, 3)}


def gain_and_offset(recipe: Recipe, dtype: type = np.float32) -> tuple[np.ndarray, np.ndarray]:
    """Folds inverting, scaling, normalising and quantizing into one `pixel * gain + offset` per channel."""
    low, high = RANGES[recipe.scale]
    if recipe.invert:
        low, high = high, low
    mean, std = (np.broadcast_to(part, recipe.channels) for part in (recipe.mean, recipe.std))
    step, zero = recipe.quantization or (1, 0)
    gain, offset = (high - low) / 255 / std / step, (low - mean) / std / step + zero
    return gain.astype(dtype), offset.astype(dtype)


def to_input(pixels: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Turns RGB pixels, as [rows, height, width, channels], into the tensor that the model takes."""
    if recipe.color == "bgr":
        pixels = pixels[..., ::-1]
    rows, height, width, channels = pixels.shape
    # Whole lines at a time: NumPy is several times slower when it broadcasts over three channels.
    divisor, offset = _per_line(recipe, width)
    values: Any = pixels.reshape(rows * height, width * channels).astype(np.float32)
    values /= divisor  # as `x / 255` rounds: a quantized model's boxes move by pixels on the last bit
    values += offset
    if np.dtype(recipe.dtype).kind in "iu":
        limits = np.iinfo(recipe.dtype)
        values = np.clip(np.rint(values), limits.min, limits.max)
    shaped = values.reshape(pixels.shape).transpose(AXES[recipe.layout])
    if recipe.layout == "flat":
        shaped = shaped.reshape(rows, -1)
    elif not recipe.channel_axis:
        shaped = shaped.squeeze(1 if recipe.layout == "chw" else 3)
    return np.ascontiguousarray(shaped if recipe.batch_axis else shaped[0], recipe.dtype)


@lru_cache(maxsize=16)
def _per_line(recipe: Recipe, width: int) -> tuple[np.ndarray, np.ndarray]:
    gain, offset = gain_and_offset(recipe, np.float64)
    return np.tile(np.float32(1 / gain), width), np.tile(np.float32(offset), width)
