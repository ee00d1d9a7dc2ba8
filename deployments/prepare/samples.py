"""Made-up inputs for probing and warming a model."""

import io

import numpy as np
from PIL import Image as Pillow

from deployments.contract.signature import Signature, Tensors

_UNKNOWN_SIDE = 8


def sample_image(seed: int, height: int, width: int) -> bytes:
    """A JPEG of blotches and grain. Seeds differ in brightness and contrast too, so that a model
    which lets one row affect another shows it."""
    random = np.random.default_rng(seed)
    cells = 3 + 4 * (seed % 3)
    coarse = Pillow.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Pillow.Resampling.BICUBIC))
    gain, offset = [(1.0, 0), (0.5, 0), (0.6, 100)][seed % 3]
    pixels = smooth * gain + offset + random.normal(0, 12, smooth.shape)
    buffer = io.BytesIO()
    Pillow.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def sample_tensors(seed: int, signature: Signature) -> Tensors | None:
    """One row for each input; None when nothing sensible can be made up."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, spec in signature.required.items():
        if spec.dtype == "string" or spec.shape is None:
            return None
        shape = [side or (_UNKNOWN_SIDE if axis else 1) for axis, side in enumerate(spec.shape)]
        floats = spec.numpy_dtype.kind == "f"
        values = random.uniform(0, 1 + seed, shape) if floats else random.integers(0, 2, shape)
        tensors[name] = np.asarray(values).astype(spec.numpy_dtype)
    return tensors
