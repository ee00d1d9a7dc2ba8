"""Resizing: by our compiled kernels once they are loaded, else by Pillow. The pixels are the same."""

import logging
import os
from typing import Any

import numpy as np
from PIL import Image as Pillow

from deployments.contract.manifest import Recipe
from deployments.machine.switches import is_on
from deployments.snapshots.cache import Cache

logger = logging.getLogger(__name__)

CropBox = tuple[float, float, float, float]
"""Left, top, right, bottom."""

_FILTERS = ("bilinear", "bicubic")
# Numba costs a replica half a second and 40 MB, which thumbnails would not repay.
_LEAST_SIDE = 64

_kernels: Any = None


def load_for(recipe: Recipe) -> None:
    """Loads the compiled kernels, unless the recipe would not gain by them."""
    global _kernels
    large = max(side or 0 for side in recipe.size) >= _LEAST_SIDE
    resizes = recipe.feed == "pixels" and recipe.resize != "none" and recipe.filter in _FILTERS
    if _kernels or not (large and resizes and recipe.channels == 3 and is_on("compiled-resize")):
        return
    cache = Cache()
    os.environ.setdefault("NUMBA_CACHE_DIR", str(cache.folder / "kernels"))
    try:
        from deployments.images import kernels

        with cache.building("kernels"):  # the first calls compile, which one replica does for all
            agrees = _agrees_with_pillow(kernels)
        if agrees:
            _kernels = kernels
        else:
            logger.warning("This version of Pillow resizes in its own way, so it does the resizing.")
    except Exception:
        logger.exception("The resizing kernels can't be compiled, so Pillow does the resizing.")


def resize(image: Pillow.Image, box: CropBox, size: tuple[int, int], name: str) -> np.ndarray:
    if _kernels and name in _FILTERS and image.mode == "RGB" and min(image.size) >= _LEAST_SIDE:
        return _with_kernels(_kernels, image, box, size, name)
    return _with_pillow(image, box, size, name)


def _as_rgbx(image: Pillow.Image) -> np.ndarray:
    """Returns Pillow's four bytes for each pixel as a uint32. It copies once, and `tobytes` twice."""
    pixels: Any = np.empty((image.height, image.width), np.uint32)
    mapped = Pillow.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
    mapped.im.paste(image.im, (0, 0, *image.size))
    return np.asarray(pixels)


def _with_kernels(
    kernels: Any, image: Pillow.Image, box: CropBox, size: tuple[int, int], name: str
) -> np.ndarray:
    return np.asarray(kernels.resize(_as_rgbx(image), tuple(map(float, box)), *size, name == "bicubic"))


def _with_pillow(image: Pillow.Image, box: CropBox, size: tuple[int, int], name: str) -> np.ndarray:
    return np.asarray(image.resize(size, Pillow.Resampling[name.upper()], box))


def _agrees_with_pillow(kernels: Any) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (150, 150, 3), np.uint8)
    return all(
        np.array_equal(_with_kernels(kernels, image, *case), _with_pillow(image, *case))
        for image in map(Pillow.fromarray, (noise[:70], noise[:, :70]))
        for case in (((0.3, 1.6, image.width, image.height), (64, 80), name) for name in _FILTERS)
    )
