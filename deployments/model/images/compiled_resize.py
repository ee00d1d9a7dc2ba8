"""Resizes photos with our compiled kernels, which give Pillow's pixels in a quarter of its time."""

import logging
import os
from collections.abc import Callable

import numpy as np
from PIL import Image as Pillow

from deployments.contract.manifest import Recipe
from deployments.model.cache import default_folder

logger = logging.getLogger(__name__)

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""
Kernel = Callable[[np.ndarray, Box, int, int, bool], np.ndarray]

_FILTERS = ("bilinear", "bicubic")
# Numba costs a replica half a second and 40 MB, which thumbnails would not repay.
_LEAST_SIDE = 64

_kernel: Kernel | None = None


def load_for(recipe: Recipe) -> None:
    """Until this is called with a recipe that gains by it, Pillow does all the resizing."""
    global _kernel
    resizes = recipe.feed == "pixels" and recipe.resize != "none" and recipe.filter in _FILTERS
    large = max(side or 0 for side in recipe.size) >= _LEAST_SIDE
    if _kernel or not (resizes and large and recipe.channels == 3):
        return
    os.environ.setdefault("NUMBA_CACHE_DIR", str(default_folder() / "kernels"))
    try:
        from deployments.model.images.kernels import resize as kernel

        if _agrees_with_pillow(kernel):
            _kernel = kernel
        else:
            logger.warning("This version of Pillow resizes in its own way, so it does the resizing.")
    except Exception:
        logger.exception("The resizing kernels can't be compiled, so Pillow does the resizing.")


def resize(image: Pillow.Image, box: Box, size: tuple[int, int], name: str) -> np.ndarray:
    if _kernel and name in _FILTERS and image.mode == "RGB" and min(image.size) >= _LEAST_SIDE:
        return _with_kernel(_kernel, image, box, size, name)
    return _with_pillow(image, box, size, name)


def _with_pillow(image: Pillow.Image, box: Box, size: tuple[int, int], name: str) -> np.ndarray:
    return np.asarray(image.resize(size, Pillow.Resampling[name.upper()], box))


def _with_kernel(
    kernel: Kernel, image: Pillow.Image, box: Box, size: tuple[int, int], name: str
) -> np.ndarray:
    # Pillow keeps four bytes for each pixel. This copies them once, where `tobytes` would twice.
    pixels = np.empty((image.height, image.width), np.uint32)
    mapped = Pillow.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
    mapped.im.paste(image.im, (0, 0, *image.size))
    left, top, right, bottom = map(float, box)
    return kernel(pixels, (left, top, right, bottom), *size, name == "bicubic")


def _agrees_with_pillow(kernel: Kernel) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (150, 150, 3), np.uint8)
    return all(
        np.array_equal(_with_kernel(kernel, *case), _with_pillow(*case))
        for image in map(Pillow.fromarray, (noise[:70], noise[:, :70]))
        for case in ((image, (0.3, 1.6, image.width, image.height), (64, 80), name) for name in _FILTERS)
    )
