"""Pictures to try scales on: the photos that ship with us, drawings, and those in the model's folder."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Recipe
from deployments.images.decode import decode
from deployments.images.resize import fit

PHOTOS = sorted(Path(__file__).with_name("photos").glob("*.jpg"))
_MOST_PIXELS = 50e6


def picture_sets(recipe: Recipe, size: tuple[int, int], own: list[Path]) -> dict[str, list[np.ndarray]]:
    """Returns sets of pictures by their sort, since it is not known which sort a model learned from."""
    recipe = recipe.model_copy(update={"size": size, "resize": "stretch", "filter": "bilinear"})
    sets: dict[str, list[np.ndarray]] = {"photos": [], "its own pictures": []}

    def fitted(image: bytes | np.ndarray) -> np.ndarray:
        return fit(decode(image, recipe, _MOST_PIXELS), recipe, math.inf)[0]

    for path in PHOTOS:
        whole = np.asarray(Pillow.open(path).convert("RGB"))
        down, across = whole.shape[0] // 4, whole.shape[1] // 4
        sets["photos"] += [fitted(whole), fitted(whole[down:-down, -across:across:-1])]
    for path in own:
        with suppress(TagserveError):
            sets["its own pictures"].append(fitted(path.read_bytes()))
    sets["light drawings"] = [fitted(_drawing(letter)) for letter in "2A5k8S"]
    sets["dark drawings"] = [255 - each for each in sets["light drawings"]]
    return {name: pictures for name, pictures in sets.items() if pictures}


def _drawing(letter: str) -> np.ndarray:
    canvas = Pillow.new("L", (112, 112))
    ImageDraw.Draw(canvas).text(
        (56, 56), letter, 255, ImageFont.load_default(96), anchor="mm", stroke_width=2
    )
    return np.asarray(canvas)
