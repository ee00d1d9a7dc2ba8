"""Finds the images in tensors that a caller has preprocessed."""

import base64

import numpy as np

from deployments.contract.manifest import Recipe
from deployments.contract.request import Image
from deployments.contract.signature import Tensors
from deployments.images.decode import opened
from deployments.images.scale import AXES, gain_and_offset

# In levels of a pixel. Some resize filters overshoot.
_OVERSHOOT = 40


def image_rows(tensors: Tensors, recipe: Recipe | None) -> list[np.ndarray]:
    """Returns each image's part of the input, or none if the recipe can't be undone."""
    if not recipe or recipe.feed == "hook" or recipe.confidence == "unknown" or recipe.input not in tensors:
        return []
    tensor = tensors[recipe.input]
    return [tensor[at, ...] for at in range(len(tensor))] if recipe.batch_axis else [tensor]


def size_of(row: np.ndarray, recipe: Recipe) -> tuple[int, int]:
    if recipe.feed != "pixels":
        return opened(image_in(row, recipe), np.inf).size
    height, width, _ = _planes(row, recipe).shape
    return width, height


def image_in(row: np.ndarray, recipe: Recipe) -> Image:
    """Undoes the recipe, apart from its resizing. Raises `ValueError` if that gives no picture."""
    if recipe.feed != "pixels":
        data: bytes = row.item()
        return base64.urlsafe_b64decode(data + b"==") if recipe.feed == "base64" else data
    gain, offset = gain_and_offset(recipe)
    levels = (_planes(row, recipe) - offset) / gain
    if not -_OVERSHOOT <= levels.min() <= levels.max() <= 255 + _OVERSHOOT:
        raise ValueError("the tensor is not scaled as the model's images are")
    pixels: np.ndarray = levels.round().clip(0, 255).astype(np.uint8)
    return pixels[..., ::-1] if recipe.color == "bgr" else pixels


def _planes(row: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Returns a view as [height, width, channels]."""
    if recipe.layout == "flat":
        return row.reshape(recipe.size[0] or -1, recipe.size[1] or -1, recipe.channels)
    if not recipe.channel_axis:
        row = np.expand_dims(row, recipe.layout.index("c"))
    return np.asarray(row[None].transpose(np.argsort(AXES[recipe.layout]))[0])
