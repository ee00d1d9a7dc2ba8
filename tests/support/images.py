import io

import numpy as np
from PIL import Image


def pixels(seed, height=16, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, form="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, form, **options)
    return buffer.getvalue()


def png(seed, height=16, width=16):
    return encoded(pixels(seed, height, width))


def opened(data):
    return Image.open(io.BytesIO(data))


def turned(upright, form):
    """Stored on its side, with the EXIF tag that sets it upright."""
    (exif := Image.Exif())[0x0112] = 6
    return encoded(np.rot90(upright), form, exif=exif, **{"lossless": True} if form == "WEBP" else {})
