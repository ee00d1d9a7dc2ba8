"""A small CNN that learns printed digits in seconds, from images drawn on the spot."""

from typing import Any

import keras
import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 28

SETTINGS = """\
# Dark digits on a light ground; the model sees them light on dark.
image:
  resize: pad
  background: white
  scale: 0..1
  invert: true
output:
  labels: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
examples:
  seven.png: 7
"""


def draw_digit(digit: int, random: np.random.Generator) -> Image.Image:
    canvas = Image.new("L", (2 * SIDE, 2 * SIDE), 255)
    font = ImageFont.load_default(int(random.integers(32, 58)))
    x, y = SIDE + random.uniform(-5, 5, 2)
    stroke = int(random.integers(0, 3))
    ImageDraw.Draw(canvas).text((x, y), str(digit), 0, font, anchor="mm", stroke_width=stroke)
    tilted = canvas.rotate(random.uniform(-18, 18), Image.Resampling.BILINEAR, fillcolor=255)
    return tilted.reduce(2)


def train_digits() -> Any:
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    digits = random.integers(0, 10, 4000)
    images = np.stack([np.asarray(draw_digit(digit, random)) for digit in digits])
    layers = [
        keras.Input((SIDE, SIDE, 1), name="image"),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(1 - images[..., None] / np.float32(255), digits, batch_size=64, epochs=4, verbose=0)
    return model
