"""Draws the tensor that a model was fed, so that a person can see a mistake in its preprocessing."""

from typing import Any

import numpy as np

from deployments.contract.manifest import Recipe
from deployments.images.resize import Frame
from deployments.images.scale import AXES, gain_and_offset
from deployments.outputs.png import levels_as_png


def preview(tensor: np.ndarray | None, recipe: Recipe, frame: Frame | None) -> dict[str, Any] | None:
    """Returns a picture of the tensor with its shape and range, or None if the model decodes images."""
    if tensor is None or tensor.dtype.kind not in "fiu" or not tensor.size:
        return None
    values = np.nan_to_num(tensor.astype(np.float32))
    planes = _by_recipe(values, recipe, frame) if frame else _by_shape(values)
    if planes is not None and (not frame or recipe.scale == "raw"):
        planes = (planes - planes.min()) * (255 / (float(np.ptp(planes)) or 1))
    return {
        "image": None if planes is None else levels_as_png(planes),
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.name,
        "min": float(values.min()),
        "max": float(values.max()),
    }


def _by_recipe(values: np.ndarray, recipe: Recipe, frame: Frame) -> np.ndarray:
    """Undoes only the layout and the scale: swapped colours and an inversion stay visible."""
    shape, axes = (1, frame.target[1], frame.target[0], recipe.channels), AXES[recipe.layout]
    planes = values.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))[0]
    gain, offset = gain_and_offset(recipe.model_copy(update={"invert": False}))
    return np.asarray((planes - offset) / gain)


def _by_shape(values: np.ndarray) -> np.ndarray | None:
    """Returns what `preprocess` gave as [height, width, channels], if it looks like an image."""
    values = values.squeeze()
    if values.ndim == 2:
        return values[..., None]
    if values.ndim == 3 and 3 in (values.shape[0], values.shape[2]):
        return values if values.shape[2] == 3 else values.transpose(1, 2, 0)
    return None
