"""Made-up inputs for probing and warming a model."""

import io

import numpy as np
from PIL import Image as Pillow

from deployments.contract.manifest import Endpoint
from deployments.contract.signature import Tensors, TensorSpec

OPEN_SIDE = 8


def sample_image(seed: int, height: int, width: int) -> bytes:
    """Makes a JPEG of blotches and grain. Seeds differ in brightness and contrast too, so that a model
    which lets one row affect another shows it.
    """
    random = np.random.default_rng(seed)
    cells = 3 + 4 * (seed % 3)
    coarse = Pillow.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Pillow.Resampling.BICUBIC))
    gain, offset = [(1.0, 0), (0.5, 0), (0.6, 100)][seed % 3]
    pixels = smooth * gain + offset + random.normal(0, 12, smooth.shape)
    buffer = io.BytesIO()
    Pillow.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def sample_tensors(seed: int, specs: dict[str, TensorSpec], open_side: int = OPEN_SIDE) -> Tensors:
    """Makes one row for each input, whose rank must be known."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, spec in specs.items():
        shape = [side or (open_side if axis else 1) for axis, side in enumerate(spec.shape or ())]
        if spec.dtype == "string":
            tensors[name] = np.full(shape, str(seed).encode(), object)
            continue
        floats = spec.numpy_dtype.kind == "f"
        values = random.uniform(0, 1 + seed, shape) if floats else random.integers(0, 2, shape)
        tensors[name] = np.asarray(values).astype(spec.numpy_dtype)
    return tensors


def sample_extra_inputs(seed: int, endpoint: Endpoint) -> Tensors:
    """Makes a row for each input that callers send beside an image."""
    names = endpoint.recipe.others if endpoint.recipe else ()
    return sample_tensors(seed, {name: endpoint.signature.inputs[name] for name in names})
