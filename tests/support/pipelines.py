"""Models for pipelines, which need no training, and pages that they can read.

A line of "text" is a black bar with a cell of colour for each letter.
"""

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw

from tests.support import models

LETTERS = {"r": "red", "g": "lime", "b": "blue", "c": "cyan", "m": "magenta", "y": "yellow"}
_CELL, _HEIGHT = 10, 16


def write_reader(folder):
    """The pipeline `page`, which finds lines with `lines` and reads each with `letters`."""
    models.export(
        folder / "lines",
        lambda x: {"map": tf.sigmoid(20 * (0.5 - tf.reduce_min(x, 3, keepdims=True)))},
        "image: {scale: 0..1}\noutput: {layout: db}",
        x=[None, None, None, 3],
    )
    palette = np.float32([Image.new("RGB", (1, 1), name).getpixel((0, 0)) for name in LETTERS.values()]) / 255

    def letters(x):
        middle = x[:, _HEIGHT // 2]
        near = 20 * (0.2 - tf.reduce_sum((middle[:, :, None] - palette) ** 2, 3))
        return {"y": tf.nn.softmax(tf.pad(near, [[0, 0], [0, 0], [0, 1]]))}  # the blank scores 0

    settings = f"image: {{scale: 0..1, size: [{_HEIGHT}, any]}}\noutput: {{alphabet: {''.join(LETTERS)}}}"
    models.export(folder / "letters", letters, settings, x=[None, _HEIGHT, None, 3])
    models.write(folder / "page.yaml", "steps: [{model: lines}, crop, {model: letters}]")


def draw_line(text):
    bar = Image.new("RGBA", (_CELL * (2 * len(text) + 1), _HEIGHT), "black")
    for at, letter in enumerate(text):
        left = _CELL * (2 * at + 1)
        ImageDraw.Draw(bar).rectangle((left, 2, left + _CELL - 1, _HEIGHT - 3), LETTERS[letter])
    return bar


def draw_page(lines=22, seed=0):
    """The picture and its text. Every third line is tilted."""
    random = np.random.default_rng(seed)
    page, texts = Image.new("RGB", (420, 70 * lines + 40), "white"), []
    for row in range(lines):
        texts.append("".join(random.choice(list(LETTERS), random.integers(5, 15))))
        bar = draw_line(texts[-1]).rotate(
            (0, 0, 8 * (-1) ** row)[row % 3], Image.Resampling.BICUBIC, expand=True
        )
        page.paste(bar, (40, 70 * row + 50 - bar.height // 2), bar)
    return page, "\n".join(texts)


def cut(image, box, margin=0.0):
    """As the manual says that `crop` does it."""
    across, down = margin * (box["x2"] - box["x1"]), margin * (box["y2"] - box["y1"])
    low = np.floor([box["x1"] - across, box["y1"] - down]).clip(0)
    high = np.ceil([box["x2"] + across, box["y2"] + down]).clip(0, image.size)
    return image.crop((*map(int, low), *map(int, high)))
