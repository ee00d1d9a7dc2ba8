"""The race's photos: some calibrate int8, and it is judged and timed on the others."""

import io
import shutil
from itertools import product
from pathlib import Path

from PIL import Image, ImageOps

from deployments.engines.calibration import LEAST_PHOTOS

LEAST_FOR_INT8 = LEAST_PHOTOS * 3 // 2

_WINDOWS = [(0, 0, 1, 1), *((x, y, x + 0.8, y + 0.8) for x, y in [*product((0, 0.2), repeat=2), (0.1, 0.1)])]


def set_aside(photos: list[Path], calibration: Path) -> list[Path]:
    """Gives a third of them, and copies the rest into that folder."""
    calibration.mkdir()
    for number, photo in enumerate(photos):
        if number % 3:
            shutil.copyfile(photo, calibration / f"{number:03}{photo.suffix}")
    return photos[::3]


def views(photo: Path) -> list[bytes]:
    """Twelve crops and mirror images, so that one change in a hundred can be seen with few photos."""
    image, made = Image.open(photo).convert("RGB"), []
    for each, window in product((image, ImageOps.mirror(image)), _WINDOWS):
        box = [round(part * side) for part, side in zip(window, 2 * image.size, strict=True)]
        each.crop(box).save(buffer := io.BytesIO(), "JPEG", quality=92)
        made.append(buffer.getvalue())
    return made
