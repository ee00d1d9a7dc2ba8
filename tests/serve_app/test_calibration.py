"""`tagserve calibrate`"""

import json
import os
import pty
import shutil
import subprocess
from contextlib import nullcontext

import fsspec
import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml
from PIL import Image

from deployments.contract.settings_file import merge_settings, read_settings
from serve_app import offline
from serve_app.calibration.ruling import RecipeScore, standing
from serve_app.calibration.run import REPLACED
from serve_app.offline.editing import edited
from tests.support import models
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded, snapshot_of
from tests.support.servers import TAGSERVE, tagserve
from tests.support.training_code import GENERATOR, OPENCV, notebook, script


@pytest.fixture(autouse=True)
def prepared_here(monkeypatch, no_scale):
    """Spares a process for each model."""
    monkeypatch.setattr(offline, "prepared", lambda source: nullcontext(snapshot_of(source, select=False)))


def written(folder):
    return yaml.safe_load((folder / "model.yaml").read_text())


def test_only_what_is_clearly_worse_is_ruled_out():
    def score(name, right):
        return RecipeScore({"name": name}, np.arange(100) < right)

    assert standing([score("near", 86), score("best", 92), score("far", 58)]) == [
        {"name": "near"},
        {"name": "best"},
    ]
    assert len(standing([RecipeScore({}, np.ones(4, bool)), RecipeScore({}, np.zeros(4, bool))])) == 2


def test_code_from_elsewhere_settles_it_in_one_command(tmp_path):
    models.save(model := models.classifier(classes=2, activation=None), tmp_path / "m/model.keras")
    cells = OPENCV, ("print(encoder.classes_)", "['cat' 'dog']"), "CategoricalCrossentropy(from_logits=True)"
    models.write(tmp_path / "clone/deep/er/a.ipynb", notebook(*cells))
    models.write(tmp_path / "clone/venv/b.py", GENERATOR)
    shown = tagserve("calibrate", tmp_path / "m", "--code", tmp_path / "clone", "--write").stdout
    assert "deep/er/a.ipynb, cell 1, line 8" in shown and "/ 127.5 - 1" in shown
    assert written(tmp_path / "m") == {
        "image": {"scale": "-1..1", "color": "bgr", "filter": "opencv-bilinear"},
        "output": {"kind": "classes", "activation": "softmax", "labels": ["cat", "dog"]},
    }
    expected = tf.nn.softmax(model(pixels(1)[None, ..., ::-1] / 127.5 - 1))
    assert Loaded(tmp_path / "m").predict(png(1))["classes"][0]["score"] == pytest.approx(
        np.max(expected), abs=1e-5
    )


def test_a_conflict_shows_both_sides_and_with_no_terminal_no_scale_is_written(tmp_path):
    models.save(models.classifier(), tmp_path / "model.keras")
    models.write(tmp_path / "train.py", GENERATOR + "classes = ['a', 'b', 'c', 'd']\nlabels = 'me', 'SECRET'")
    models.write(tmp_path / "app.py", script("model.predict(np.array(Image.open(p)) / 127.5 - 1)"))
    result = tagserve("calibrate", tmp_path, "--write", check=False)
    assert result.returncode == 1 and "still unknown" in result.stderr
    assert all(
        each in result.stdout for each in ("train.py, line 2", "app.py, line 5", "image: {scale: -1..1")
    )
    assert "SECRET" not in result.stdout
    assert written(tmp_path) == {"image": {"filter": "nearest"}, "output": {"kind": "classes"}}


def test_the_settings_stand_unless_the_evidence_is_against_them(tmp_path):
    models.save(models.classifier(), tmp_path / "model.keras", "image: {scale: -1..1}")
    assert json.loads(tagserve("calibrate", tmp_path, "--json").stdout)["origin"] == "the settings"
    models.write(tmp_path / "train.py", GENERATOR)
    assert "The settings give" in tagserve("calibrate", tmp_path, "--write", check=False).stdout
    assert written(tmp_path)["image"]["scale"] == "-1..1"


def test_on_a_terminal_it_asks_about_what_is_left(tmp_path):
    models.save(models.classifier(), tmp_path / "model.keras")
    models.write(tmp_path / "app.py", script("classes = ['a', 'no', 'é', 'd']\nmodel.predict(cv2.imread(p))"))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"?\nwhat\ny\nyes\ny\n")
    asked = subprocess.run(
        [*TAGSERVE, "calibrate", tmp_path, "--write"],
        stdin=terminal,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Did your training code divide the pixels by 255" in asked.stdout, asked.stderr
    assert written(tmp_path) == {
        "image": {"scale": "0..1", "color": "bgr"},
        "output": {"kind": "classes", "labels": ["a", "no", "é", "d"]},
    }


@pytest.mark.parametrize(
    ("least", "known"), [(0.5, True), (-100, False)], ids=["one is best", "several do well"]
)
def test_labelled_photos_rule_out_but_never_pick_among_equals(tmp_path, least, known):
    """Pixels that are too large make this model surer, but no more often right."""
    for number in range(24):
        (folder := tmp_path / "photos" / ("blue", "red")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), ((170, 160, 190), (190, 160, 170))[number % 2]).save(
            folder / f"{number}.png"
        )

    def logits(x):
        red, green, blue = tf.unstack(tf.reduce_mean(x, [1, 2]), axis=1)
        is_at_home = tf.cast((green > least) & (green < 0.7) | (least < 0), x.dtype)
        return {"y": tf.stack([blue, red], 1) * is_at_home[:, None] + [1e-3, 0]}

    model = models.export(tmp_path / "m", logits, x=[None, 16, 16, 3])
    photos = tmp_path / "photos"
    if known:  # which also tries a bucket
        fsspec.filesystem("memory").put(str(photos), str(photos), recursive=True)
        shutil.rmtree(photos)
        photos = f"memory://{photos}"
    result = tagserve("calibrate", model, photos, "--write", "--no-shortcuts", check=False)
    assert result.returncode == (not known) and "ruled out" in result.stdout
    assert written(model).get("image") == ({"scale": "0..1"} if known else None)
    assert written(model)["output"]["labels"] == ["blue", "red"]


def test_unlabelled_photos_are_compared_with_the_batch_norm(tmp_path):
    keras.utils.set_random_seed(0)
    night = pixels(0, 8 * 16, 16).reshape(8, 16, 16, 3) // 40
    (tmp_path / "photos").mkdir()
    for number, photo in enumerate(night):
        Image.fromarray(photo).save(tmp_path / f"photos/{number}.png")
    model = models.classifier(
        first=[keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization(momentum=0.0)]
    )
    model(np.float32(night), training=True)
    models.save(model, tmp_path / "m/model.keras")
    tagserve("calibrate", tmp_path / "m", tmp_path / "photos", "--write", "--no-shortcuts")
    assert written(tmp_path / "m")["image"] == {"scale": "0..255"}


@pytest.mark.parametrize(
    "before",
    [
        "# mine\ngpu: 0.5 # half",
        "# mine\nimage:\ngpu: 0.5 # half\n",
        "# mine\nimage: {scale: 0..255, size: [8, 8], std: 2}\ngpu: 0.5 # half\n",
        "# mine\r\nimage:\r\n    mean:\r\n      - 1\r\n      - 2\r\n    size: [8, 8]\r\n    scale: 0..255\r\ngpu: 0.5 # half\r\n",
    ],
)
def test_writing_a_recipe_keeps_the_rest_of_the_file(before):
    after = edited(before.encode(), "m.yaml", "image", {"scale": "-1..1", "color": "bgr"}, REPLACED)
    image = merge_settings(read_settings(after, "m.yaml")).image.model_dump(exclude_none=True)
    assert image == {"scale": "-1..1", "color": "bgr"} | ({"size": (8, 8)} if "size" in before else {})
    assert b"# mine" in after and b"gpu: 0.5 # half" in after and (b"\r\n" in after) == ("\r\n" in before)
