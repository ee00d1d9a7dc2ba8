"""The work that every peer does for the demo ResNet: the same as tagserve's."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

_MEAN = np.float32([0.485, 0.456, 0.406]) * 255
_STD = np.float32([0.229, 0.224, 0.225]) * 255


def preprocess(data: bytes) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    return (np.asarray(ImageOps.fit(image, (224, 224), Image.Resampling.BICUBIC), np.float32) - _MEAN) / _STD


def reply(scores: np.ndarray) -> dict[str, Any]:
    best = [{"index": int(index), "score": float(scores[index])} for index in np.argsort(-scores)[:5]]
    return {"predictions": [{"classes": best}]}
