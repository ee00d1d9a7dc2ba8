"""What an input of integers shows of its recipe."""

import math
from typing import Any

import numpy as np

from deployments.contract.manifest import Recipe
from deployments.contract.signature import TensorSpec
from deployments.prepare.presets import preset

_UNIFORM_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))
_IMAGENET_RANGES = {"torch": (-2.12, 2.64), "caffe": (-123.7, 151.1)}


def numbers_for_integers(spec: TensorSpec) -> dict[str, Any]:
    """Infers the scale of an integer input. A quantized one's levels span what it was calibrated on."""
    about = {"origin": f"the {spec.dtype} input"}
    if takes_pixels(spec):
        return about | {"scale": "raw" if spec.dtype == "uint16" else "0..255"}
    if name := next((name for name, ends in _IMAGENET_RANGES.items() if _spans(spec, ends)), None):
        return about | preset(name)
    low, high = _range(spec)
    is_signed = spec.numpy_dtype.itemsize == 1 and low < -0.1 * high  # 16 bits always lie evenly around 0
    scale = "0..255" if high > 3 else "-1..1" if is_signed else "0..1"
    return {"scale": scale, "confidence": "unknown"}


def quantization_for(spec: TensorSpec, recipe: Recipe) -> tuple[float, int] | None:
    as_they_are = (recipe.scale, recipe.mean, recipe.std) == ("0..255", (0,), (1,))
    if spec.quantization and as_they_are and takes_pixels(spec):
        return 1, int(np.iinfo(spec.numpy_dtype).min)
    return spec.quantization


def takes_pixels(spec: TensorSpec) -> bool:
    """Whether its integers stand for a pixel's levels, as they are or on one of the usual scales."""
    is_byte = spec.numpy_dtype.itemsize == 1
    return not spec.quantization or (is_byte and any(_spans(spec, ends) for ends in _UNIFORM_RANGES))


def _spans(spec: TensorSpec, ends: tuple[float, float]) -> bool:
    pairs = zip(_range(spec), ends, strict=True)
    return all(math.isclose(*pair, abs_tol=0.02 * (ends[1] - ends[0])) for pair in pairs)


def _range(spec: TensorSpec) -> tuple[float, float]:
    (step, zero), levels = spec.quantization or (1, 0), np.iinfo(spec.numpy_dtype)
    return (levels.min - zero) * step, (levels.max - zero) * step
