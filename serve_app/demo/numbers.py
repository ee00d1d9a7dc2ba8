"""A pipeline that finds the digits on a page, and has `digits` name each."""

from typing import Any

import keras
import numpy as np
from PIL import Image

from serve_app.demo.digits import SIDE, draw_digit

INK_SETTINGS = """\
image: {scale: 0..1, invert: true}
output: {layout: db}
"""

STEPS = """\
steps:
  - model: ink
  - crop
  - model: digits
    top_k: 1
"""


def build_ink() -> Any:
    """Builds a text detector that needs no training: it finds text wherever there is ink nearby."""
    head = keras.layers.Conv2D(1, 1, activation="sigmoid")
    layers = [keras.Input((None, None, 1), name="image"), keras.layers.MaxPooling2D(3, 1, "same"), head]
    model = keras.Sequential(layers)
    head.set_weights([np.full((1, 1, 1, 1), 20), np.array([-8])])
    return model


def draw_page(rows: list[str], seed: int = 0) -> Image.Image:
    random, step = np.random.default_rng(seed), 3 * SIDE
    page = Image.new("L", (step * max(map(len, rows)), step * len(rows)), 255)
    for y, row in enumerate(rows):
        for x, digit in enumerate(row):
            drawn = draw_digit(int(digit), random).resize((2 * SIDE, 2 * SIDE), Image.Resampling.BICUBIC)
            page.paste(drawn, (x * step + SIDE // 2, y * step + SIDE // 2))
    return page
