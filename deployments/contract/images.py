"""Images as Python callers hold them."""

import base64
import io
import os
import re
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from deployments.contract.errors import TagserveError

_URL = re.compile(r"""\s*(\w{1,30}=)?["']?[a-zA-Z][a-zA-Z0-9+]{1,15}(://|%3A%2F%2F)""")


@runtime_checkable
class OpenFile(Protocol):
    def read(self) -> bytes: ...


def refusal_of_url(value: object) -> TagserveError | None:
    """Returns the error for a URL in an image's place. To fetch it would let callers reach our network."""
    text = value[:100].decode("latin-1") if isinstance(value, bytes) else value
    if not (isinstance(text, str) and _URL.match(text)):
        return None
    message = "This is a URL, and the server never fetches one. Download the image and send its bytes"
    return TagserveError("bad_image", f"{message}, or give the URL to `tagserve predict`.")


def from_base64(png: str) -> Pillow.Image:
    """Decodes a mask or an image from a prediction."""
    return Pillow.open(io.BytesIO(base64.b64decode(png)))


def from_pixels(pixels: np.ndarray) -> Pillow.Image:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1 if pixels.ndim == 2 else 0
    if pixels.dtype != np.uint8 or channels not in (1, 3, 4) or not pixels.size:
        raise TagserveError(
            "bad_image",
            f"An image array is uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}. "
            "Numbers that are ready for the model go to predict_tensors.",
        )
    return Pillow.fromarray(pixels.reshape(pixels.shape[:2]) if channels == 1 else pixels)


def as_image(value: object) -> bytes | np.ndarray | TagserveError:
    """Checks a Python caller's image. A path is refused, or a caller could read the server's files."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Pillow.Image):
        return encode(value)
    if isinstance(value, OpenFile):
        return _contents(value)
    kinds = "encoded bytes, an open file, a PIL image or uint8 pixels"
    advice = " Send a file's contents rather than its name." * isinstance(value, str | os.PathLike)
    message = f"An image is {kinds}, not {type(value).__name__}.{advice}"
    return refusal_of_url(value) or TagserveError("bad_image", message)


def _contents(file: Any) -> bytes | TagserveError:
    """Reads from the start, as Pillow does, since a buffer that was just written stands at its end."""
    if isinstance(file, io.TextIOBase):
        return TagserveError("bad_image", "The file is open as text. Open it with the mode 'rb'.")
    try:
        with suppress(AttributeError, OSError):  # a pipe or a download can only be read on
            file.seek(0)
        return bytes(file.read())
    except (OSError, ValueError) as error:
        return TagserveError("bad_image", f"The open file can't be read: {str(error).rstrip('.')}.")


def to_send(pixels: np.ndarray) -> bytes | np.ndarray | TagserveError:
    """Returns uint8 pixels as they are, and encodes deeper ones, which only a file can carry."""
    return pixels if pixels.dtype == np.uint8 else encode(Pillow.fromarray(pixels))


def encode(image: Pillow.Image) -> bytes | TagserveError:
    """Encodes an image as uncompressed TIFF, which holds every mode exactly and costs next to nothing."""
    try:
        upright = in_plain_mode(ImageOps.exif_transpose(image))
        upright.info = {}
        buffer = io.BytesIO()
        upright.save(buffer, "TIFF")
    except (OSError, ValueError) as error:
        return TagserveError("bad_image", f"The PIL image can't be read: {error}.")
    return buffer.getvalue()


def in_plain_mode(image: Pillow.Image) -> Pillow.Image:
    """Converts an image to a mode that an array can hold, and loses nothing that a recipe could use."""
    if image.mode in ("I", "F", "RGBA") or image.mode.startswith("I;16"):
        return image
    if image.has_transparency_data:
        return image.convert("RGBA")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
