"""What a model's file alone shows of its scale, on small models trained here."""

import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from benchmarks import harness
from deployments.contract.settings import Settings
from deployments.images.scale import RANGES
from deployments.machine.libraries import tensorflow
from deployments.prepare.build import build_snapshot
from deployments.prepare.scaling.options import scale_of
from serve_app.bulk.files import find_files

_SCALES = ("0..255", "0..1", "-1..1")
_PICTURES = 2400
_CLASSES = 6


def _digit(kind: int, side: int, random: np.random.Generator, photos: list[Image.Image]) -> Image.Image:
    """Light on black, as MNIST's."""
    canvas = Image.new("RGB", (2 * side, 2 * side))
    font, ink = ImageFont.load_default(side * random.uniform(1.1, 1.9)), tuple(random.integers(170, 256, 3))
    centre = tuple(side * random.uniform(0.85, 1.15, 2))
    ImageDraw.Draw(canvas).text(
        centre, str(kind), ink, font, anchor="mm", stroke_width=int(random.integers(3))
    )
    return canvas.rotate(random.uniform(-18, 18), Image.Resampling.BILINEAR).reduce(2)


def _patch(photo: Image.Image, side: int, random: np.random.Generator) -> Image.Image:
    size = min(photo.size) * random.uniform(0.4, 0.9)
    left, top = (random.uniform(0, each - size) for each in photo.size)
    patch = photo.resize((side, side), Image.Resampling.BILINEAR, (left, top, left + size, top + size))
    return ImageOps.mirror(patch) if random.random() < 0.5 else patch


def _shape(kind: int, side: int, random: np.random.Generator, photos: list[Image.Image]) -> Image.Image:
    """Of any colour, on a photo."""
    canvas = _patch(photos[random.integers(len(photos))], 2 * side, random)
    circle = (*(side * random.uniform(0.8, 1.2, 2)), side * random.uniform(0.55, 0.8))
    colour, turn = tuple(random.integers(0, 256, 3)), [0, 60, 0, 45, 0, 0][kind]
    ImageDraw.Draw(canvas).regular_polygon(circle, [3, 3, 4, 4, 5, 30][kind], turn, colour)
    return canvas.reduce(2)


def _scene(kind: int, side: int, random: np.random.Generator, photos: list[Image.Image]) -> Image.Image:
    """A part of one of a few photos that belong to this class."""
    own = photos[kind::_CLASSES][:4]
    return _patch(own[random.integers(len(own))], side, random)


def _train(
    pixels: np.ndarray, kinds: np.ndarray, scale: str, batch_norm: bool, seed: int, rate: float = 2e-3
) -> tuple[Any, float]:
    import keras

    keras.utils.set_random_seed(seed)
    random, layers = np.random.default_rng(seed), keras.layers
    model = keras.Sequential([keras.Input(pixels.shape[1:])])
    stride = int(random.integers(1, 3))
    for filters, strides in ((8 * stride, stride), (16, 1), (32, 1))[: 4 - stride]:
        model.add(layers.Conv2D(filters, 3, strides, padding=str(random.choice(["same", "valid"]))))
        if batch_norm:
            model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D())
    for layer in (layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(_CLASSES, "softmax")):
        model.add(layer)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    low, high = RANGES[scale]
    history = model.fit(pixels * np.float32((high - low) / 255) + low, kinds, epochs=5, verbose=0)
    accuracy = history.history["accuracy"][-1]
    if accuracy < 2 / _CLASSES and rate > 1e-4:  # nobody would publish one that has learned nothing
        return _train(pixels, kinds, scale, batch_norm, seed, rate / 4)
    return model, accuracy


def trained_models(photos: list[Image.Image], folder: Path, seed: int) -> list[tuple[Path, str, float]]:
    """The folder, the scale and the accuracy of each."""
    made = []
    for draw, mode in itertools.product((_digit, _shape, _scene), ("L", "RGB")):
        random = np.random.default_rng(seed := seed + 1)
        kinds, side = random.integers(0, _CLASSES, _PICTURES), int(random.choice([28, 32]))
        pictures = [draw(kind, side, random, photos).convert(mode) for kind in kinds]
        pixels = np.stack(pictures).reshape(_PICTURES, side, side, -1)
        for scale, batch_norm in itertools.product(_SCALES, (True, False)):
            name = " ".join([draw.__name__[1:], mode, "batch norm" if batch_norm else "plain", scale])
            model, accuracy = _train(pixels, kinds, scale, batch_norm, seed := seed + 1)
            (folder / name / "model").mkdir(parents=True)
            model.save(folder / name / "model/model.keras")
            made.append((folder / name, scale, accuracy))
    return made


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    files = [Path(each.path) for each in find_files([arguments.photos])] if arguments.photos else []
    if len(files) < 4 * _CLASSES:
        sys.exit(f"This needs --photos with at least {4 * _CLASSES} photos, to make pictures to train on.")
    np.random.default_rng(arguments.seed).shuffle(files)
    photos = [ImageOps.contain(Image.open(file).convert("RGB"), (160, 160)) for file in files[:200]]
    tensorflow()
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for staged, scale, accuracy in trained_models(photos, Path(scratch), arguments.seed):
            endpoint = build_snapshot(staged, Settings(), staged / "snapshot").manifest.default
            is_left = {"scale": scale} in (endpoint.candidates or [scale_of(endpoint.recipe)])
            outcomes.append((("WRONG", "known"), ("ruled out", "asks"))[bool(endpoint.candidates)][is_left])
            print(f"{staged.name:32}{accuracy:5.0%}  {outcomes[-1]}")
    print(dict(Counter(outcomes)))
    return harness.verdict("known and wrong", outcomes.count("WRONG"), at_most=0)


if __name__ == "__main__":
    sys.exit(not main())
