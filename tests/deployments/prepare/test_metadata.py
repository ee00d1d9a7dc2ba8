"""What Hugging Face's and timm's files say of resizing and of scores. Pillow does each step in turn."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.deployments.prepare.test_readouts import colour
from tests.support import models
from tests.support.images import encoded, pixels, png
from tests.support.inprocess import Loaded

pytestmark = pytest.mark.usefixtures("no_scale")

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CROPS = HALVES | {"do_center_crop": True, "crop_size": {"height": 16, "width": 16}}
TIMM = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "bicubic"}
PHOTO = Image.fromarray(pixels(1, 50, 90))


@pytest.mark.parametrize(
    ("about", "size", "resample", "corner"),
    [
        (HALVES | {"size": {"height": 16, "width": 16}, "resample": 0}, (16, 16), 0, (0, 0)),
        (CROPS | {"size": {"shortest_edge": 16}, "resample": 3}, (28, 16), 3, (6, 0)),
        (CROPS | {"size": {"shortest_edge": 20}, "resample": 2}, (36, 20), 2, (10, 2)),
        (CROPS | {"size": {"height": 20, "width": 20}, "resample": 3}, (20, 20), 3, (2, 2)),
        (HALVES | {"size": 16, "crop_pct": 0.875, "resample": 3}, (32, 18), 3, (8, 1)),
        (HALVES | {"size": 16, "resample": None}, (16, 16), 2, (0, 0)),
        ({"pretrained_cfg": TIMM | {"crop_pct": 0.9}}, (30, 17), 3, (7, 0)),
    ],
    ids=["stretch", "clip", "shorter side", "both sides", "fraction", "no filter", "timm"],
)
def test_the_crop_and_the_filter(tmp_path, about, size, resample, corner):
    models.write(models.echo(tmp_path, [None, 16, 16, 3]) / "preprocessor_config.json", json.dumps(about))
    expected = PHOTO.resize(size, resample).crop((*corner, corner[0] + 16, corner[1] + 16))
    np.testing.assert_allclose(
        Loaded(tmp_path).raw(encoded(PHOTO)), np.asarray(expected) / 127.5 - 1, atol=0.01
    )


def test_mobilevit_flips_its_colours_and_ignores_its_mean(tmp_path):
    about = HALVES | {"do_flip_channels": True}
    models.write(models.echo(tmp_path, [None, 16, 16, 3]) / "preprocessor_config.json", json.dumps(about))
    np.testing.assert_allclose(Loaded(tmp_path).raw(png(1)), pixels(1)[..., ::-1] / 255, atol=1e-6)


@pytest.mark.parametrize(
    "problem", ["single_label_classification", "multi_label_classification", "regression"]
)
def test_how_the_scores_are_read(tmp_path, problem):
    models.export(tmp_path, lambda x: {"logits": colour(x)}, "image: {scale: 0..1}", x=[None, 16, 16, 3])
    models.write(
        tmp_path / "config.json", json.dumps({"id2label": dict(enumerate("abc")), "problem_type": problem})
    )
    prediction, logits = Loaded(tmp_path).predict(png(1)), pixels(1).mean(axis=(0, 1)) / 255
    if problem == "regression":
        np.testing.assert_allclose(prediction["outputs"]["logits"], logits, atol=1e-5)
        return
    chances = np.exp(logits) / (1 + np.exp(logits) if problem.startswith("multi") else np.exp(logits).sum())
    scores = {each["label"]: each["score"] for each in prediction["classes"]}
    assert scores == pytest.approx(dict(zip("abc", chances, strict=True)), abs=1e-5)
