"""Turns an image as people send it into upright, opaque pixels."""

import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from deployments.contract.errors import TagserveError
from deployments.contract.images import from_pixels, in_plain_mode, refusal_of_url
from deployments.contract.manifest import Recipe
from deployments.contract.request import Image
from deployments.images import tiff

# Pillow knows dozens more, some of which start other programs. MPO opens as JPEG.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"
# MP4 and QuickTime, Matroska and WebM, and AVI.
_VIDEO = re.compile(rb"....ftyp(iso|mp4|qt |M4V|avc|3g)|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)
_ORIENTATION = 0x0112
_STRIP_PIXELS = 2**20
_MOST_PIXELS_TO_CHECK = 50e6

Pillow.MAX_IMAGE_PIXELS = None  # `open_image` applies our own limit, with a useful message


@dataclass(slots=True)
class Decoded:
    image: Pillow.Image
    """The pixels, in mode RGB, RGBA or L; or F for grey with more than 8 bits."""
    size: tuple[int, int]
    """Width and height of the upright original, which a fast decode makes larger than `image`."""


def open_image(data: bytes, max_pixels: float) -> Pillow.Image:
    """Opens an image and checks its size, reading only its header."""
    try:
        image = Pillow.open(io.BytesIO(data), formats=_formats(data))
        if tiff.has_frames(image):
            image.seek(tiff.largest_page(io.BytesIO(data)))
    except Exception:  # each of Pillow's readers fails in its own way
        raise refusal_of_url(data) or TagserveError("bad_image", _what_it_is(data)) from None
    check_pixels(image.size, max_pixels)
    return image


def _what_it_is(data: bytes) -> str:
    if _VIDEO.match(data):
        return "This is a video. Send each frame as an image, or run `tagserve predict` with a new output."
    start = bytes(data[:16])
    shown = f'"{start.decode()}"' if start.isascii() and start.decode().isprintable() else start.hex(" ")
    found = f"{len(data)} bytes that start with {shown}" if data else "empty"
    return f"This is not an image that can be read: it is {found}. Send {_FORMAT_NAMES}."


def check_pixels(size: tuple[int, int], max_pixels: float) -> None:
    if size[0] * size[1] > max_pixels:
        raise TagserveError(
            "too_large",
            f"An image of {size[0]}x{size[1]} is over the limit of {max_pixels / 1e6:g} "
            "megapixels. Send a smaller one, or raise --max-megapixels.",
        )


def opened(source: Image, max_pixels: float) -> Pillow.Image:
    if not isinstance(source, np.ndarray):
        return open_image(source, max_pixels)
    image = from_pixels(source)
    check_pixels(image.size, max_pixels)
    return image


def decode(source: Image | Pillow.Image, recipe: Recipe, max_pixels: float) -> Decoded:
    """Decodes an image, upright and in the recipe's colours. A Pillow image from `opened` is used up."""
    image = source if isinstance(source, Pillow.Image) else opened(source, max_pixels)
    width, height = image.size
    with _blaming_the_file(image):
        if recipe.fast_decode and recipe.resize != "none":
            # Twice the target leaves the resize filter real work, which keeps answers close.
            side = 2 * round(max(side or 0 for side in recipe.size) / recipe.crop_fraction)
            image.draft(None, (side, side))
        drafted = image.size != (width, height)
        _load(image)
        turned = _make_upright(image)
        original = ((height, width) if turned else (width, height)) if drafted else image.size
        if (colored := _in_color(image, recipe)) is not image:
            image.close()  # which frees its pixels, though the caller still holds it
        return Decoded(colored, original)


def upright_pixels(image: Pillow.Image) -> np.ndarray:
    """Decodes and uses up an image from `opened`. The upright pixels keep their transparency and depth."""
    with _blaming_the_file(image), closing(image):
        _load(image)
        _make_upright(image)
        return np.asarray(in_plain_mode(image))


def is_image(data: bytes) -> bool:
    """Whether a file holds a whole picture, even one that the server refuses for its size or its pages."""
    try:
        with _blaming_the_file(image := open_image(data, _MOST_PIXELS_TO_CHECK)), closing(image):
            image.load()
    except TagserveError as error:
        return error.code == "too_large"
    return True


def _load(image: Pillow.Image) -> None:
    file = getattr(image, "fp", None)  # saved first, because loading clears it
    image.load()
    if file and tiff.has_frames(image):
        tiff.refuse_other_pages(image, file)


@contextmanager
def _blaming_the_file(image: Pillow.Image) -> Iterator[None]:
    try:
        yield
    except TagserveError:
        raise
    except Exception as error:
        message = f"The {image.format} image is damaged or cut short ({error}). Send it again."
        raise TagserveError("bad_image", message) from None


def _formats(data: bytes) -> tuple[str, ...]:
    if data[4:8] != b"ftyp":
        return _FORMATS
    import pillow_heif  # only now, since it adds to every cold start

    pillow_heif.register_heif_opener()
    return ("AVIF", "HEIF")


def _make_upright(image: Pillow.Image) -> bool:
    """Applies the EXIF orientation, and tells whether that swapped the sides."""
    if not image.info and image.format != "TIFF":  # only a TIFF keeps its orientation elsewhere
        return False
    try:
        orientation = image.getexif().get(_ORIENTATION, 1)
    except Exception:  # viewers show a photo with broken EXIF as it is stored
        return False
    if orientation != 1:
        # Pillow writes the other tags back after turning, and fails on ones that cameras get wrong.
        exif = image.getexif()
        for tag in [tag for tag in exif if tag != _ORIENTATION]:
            del exif[tag]
        ImageOps.exif_transpose(image, in_place=True)
    return orientation in (5, 6, 7, 8)


def _in_color(image: Pillow.Image, recipe: Recipe) -> Pillow.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return _deep_gray(image, recipe)
    if recipe.color == "rgba":
        return image.convert("RGBA")
    mode = "L" if recipe.color == "gray" else "RGB"
    if image.has_transparency_data:
        return _opaque(image, mode, recipe.background)
    if image.mode == mode:
        return image
    # Not every mode converts to grey directly.
    return (image if image.mode in ("RGB", "L") else image.convert("RGB")).convert(mode)


def _opaque(image: Pillow.Image, mode: str, background: str) -> Pillow.Image:
    """Lays an image over the background, in strips, since all at once would take four copies of it."""
    whole, step = Pillow.new(mode, image.size), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, step):
        strip = image.crop((0, top, image.width, min(top + step, image.height))).convert("RGBA")
        backdrop = Pillow.new("RGBA", strip.size, background)
        whole.paste(Pillow.alpha_composite(backdrop, strip).convert("RGB").convert(mode), (0, top))
    return whole


def _deep_gray(image: Pillow.Image, recipe: Recipe) -> Pillow.Image:
    values = np.asarray(image, np.float32)
    if recipe.scale == "raw":
        return Pillow.fromarray(values)
    if image.mode in ("I", "F"):
        raise TagserveError(
            "bad_image",
            "The image holds signed, 32-bit or floating-point values, whose range it does not "
            "state. Send 8 or 16 bits, or set `image: {scale: raw}` for this model.",
        )
    return Pillow.fromarray(values / np.float32(257))
