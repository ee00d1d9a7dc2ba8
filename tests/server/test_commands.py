"""`inspect`, `status`, `plan`, `calibrate` and `demo`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from deployments.contract.settings_file import merge_settings, read_settings
from serve_app.demo.digits import draw_digit
from serve_app.launch.cluster import free_port
from tests.support import models
from tests.support.data import DATA, needs_data
from tests.support.images import pixels, png
from tests.support.inprocess import prepare_all
from tests.support.servers import TAGSERVE, end, tagserve, tagserve_process, wait_until


def test_inspect_describes_a_model_and_runs_its_examples(numbered, tmp_path):
    numbered(1, model := tmp_path / "m")
    (model / "a.png").write_bytes(png(0))
    models.write(model / "labels.txt", "no\nyes")
    models.write(model / "model.yaml", "engine: openvino\nexamples: {a.png: 'yes'}")
    prepare_all(tmp_path)
    shown = tagserve("inspect", model).stdout
    facts = (
        "Keras 3 archive",
        f"Keras {keras.__version__}",
        "image: float32 [?, 16, 16, 3]",
        "openvino",
        "1 passed",
    )
    assert all(fact in shown for fact in facts)
    assert json.loads(tagserve("inspect", model, "--json").stdout)["output"]["labels"] == 2

    models.write(model / "model.yaml", "engine: tensorflow\nexamples: {a.png: 'no'}")
    prepare_all(tmp_path)
    result = tagserve("inspect", model, check=False)
    assert result.returncode == 1 and "a.png should give 'no', but gives 'yes'" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["inspect", "nowhere"],
        ["run", "nowhere"],
        ["run", ".", "--http-port", "0"],
        ["status", "--url", "127.0.0.1:1"],
    ],
)
def test_a_mistake_is_one_line(command):
    result = tagserve_process(*command, check=False)
    assert result.returncode == 1 and result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1


def test_status(zoo):
    shown = tagserve("status", "--url", zoo.url).stdout
    assert "exported 7 (stable) ready 100% tensorflow 1 on cpu guessed" in " ".join(shown.split())
    assert "broken v1: broken.keras (11 bytes)" in shown


def test_plan_for_imagined_hardware(numbered, tmp_path):
    numbered(1, tmp_path / "a")
    numbered(2, tmp_path / "b")
    plan = json.loads(tagserve("plan", tmp_path, "--gpus", 4, "--gpu-memory", "16GiB", "--json").stdout)
    assert [each["cards"] for each in plan["models"]] == [[0, 1], [2, 3]] and 0.3 < max(
        plan["gpu_shares"]
    ) < 0.5
    assert re.search(r"(openvino|tensorflow) +1", tagserve("plan", tmp_path, "--gpus", 0).stdout)
    for tag in "ab":
        models.write(tmp_path / tag / "model.yaml", "gpu: 0.6")
    result = tagserve("plan", tmp_path, "--gpus", 1, check=False)
    assert result.returncode == 1 and "in all 1.20" in result.stderr


@needs_data
@pytest.mark.slow
def test_calibrate_finds_the_demo_resnet_s_recipe_from_50_photos(animals, tmp_path):
    (tmp_path / "photos").mkdir()
    for photo in sorted((DATA / "photos").iterdir())[::3][:50]:
        shutil.copyfile(photo, tmp_path / "photos" / photo.name)
    shutil.copyfile(animals / "model.keras", tmp_path / "resnet.keras")
    tagserve("calibrate", tmp_path / "resnet.keras", tmp_path / "photos", "--write", "--no-shortcuts")

    def recipe(path):
        return merge_settings(read_settings(path.read_bytes(), "")).image.model_dump(
            include={"scale", "mean", "std", "color"}
        )

    assert recipe(tmp_path / "resnet.yaml") == recipe(animals / "model.yaml")


@pytest.mark.slow
def test_calibrate_finds_a_scale_from_a_batch_norm_and_takes_rgb_on_a_tie(tmp_path):
    photos = np.stack([Image.fromarray(pixels(seed, 4, 4)).resize((16, 16)) for seed in range(12)])
    (tmp_path / "photos").mkdir()
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(tmp_path / f"photos/{number}.png")
    gray = keras.layers.Conv2D(2, 1, kernel_initializer="ones")  # blind to the order of colours
    model = models.classifier(first=[gray, keras.layers.BatchNormalization(momentum=0.0)])
    model(photos / 127.5 - 1, training=True)
    path = models.save(model, tmp_path / "models/m.keras")
    prepare_all(path.parent)
    result = tagserve(
        "calibrate", path, tmp_path / "photos", "--write", "--json", "--no-shortcuts", check=False
    )
    report = json.loads(result.stdout)
    assert report["image"] == {"scale": "-1..1", "color": "rgb"} and report["conclusive"]
    assert "scale: -1..1" in path.with_suffix(".yaml").read_text()

    path = models.save(models.classifier(), tmp_path / "models/plain.keras")
    prepare_all(path.parent)
    result = tagserve("calibrate", path, tmp_path / "photos", "--write", "--no-shortcuts", check=False)
    assert result.returncode == 1 and "Nothing was written" in result.stderr
    assert not path.with_suffix(".yaml").exists()


def test_calibrate_uses_labels_with_logits_and_finds_the_filter(tmp_path):
    """Its classes are smooth and grainy. Of the filters, only `nearest` keeps all of the grain."""
    for number in range(16):
        (folder := tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        grainy = pixels(number, 128, 128) if number % 2 else np.full((128, 128, 3), 100 + number, np.uint8)
        Image.fromarray(grainy).save(folder / f"{number}.png")

    def logits(x):
        grain = (
            tf.math.reduce_std(x, [1, 2, 3])
            / tf.reduce_max(x, [1, 2, 3])
            * tf.cast(tf.reduce_min(x) >= 0, x.dtype)
        )
        return {"y": tf.stack([0 * grain, 40 * grain - 9], 1)}

    prepare_all(models.export(tmp_path / "models/m", logits, x=[None, 16, 16, 3]).parent)
    arguments = "calibrate", tmp_path / "models/m", tmp_path / "photos", "--json", "--no-shortcuts"
    report = json.loads(tagserve(*arguments).stdout)
    accuracy = {each["name"]: each["accuracy"] for each in report["filters"]}
    assert report["labelled"] and report["image"]["filter"] == "nearest"
    assert (accuracy["nearest"], accuracy["bilinear"]) == (1, 0.5)


@pytest.mark.slow
def test_calibrate_with_a_folder_per_class_finds_that_digits_are_inverted(demo_models, tmp_path):
    random = np.random.default_rng(3)
    for number in range(30):
        (folder := tmp_path / str(number % 10)).mkdir(exist_ok=True)
        draw_digit(number % 10, random).save(folder / f"{number}.png")
    report = json.loads(tagserve("calibrate", demo_models / "digits", tmp_path, "--json").stdout)
    assert report["labelled"] and report["image"]["invert"] and report["candidates"][0]["accuracy"] > 0.9
    assert report["shortcuts"][0]["agreement"] == 1


@pytest.mark.slow
def test_the_demo_runs_offline_and_says_why_animals_is_missing(demo_models, tmp_path):
    shutil.copytree(demo_models / "digits", Path(os.environ["TAGSERVE_CACHE"], "demo/digits"))
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    with (log := tmp_path / "log").open("w") as output:
        demo = subprocess.Popen(
            [*TAGSERVE, "demo", "--http-port", str(free_port())], stdout=output, stderr=output, env=offline
        )
    try:
        wait_until(lambda: "Still serving" in log.read_text() or demo.poll() is not None)
        assert "`animals` is missing, because huggingface.co could not be reached" in log.read_text()
        assert log.read_text().split("digits on seven.png:")[1].split()[1] == "7" and demo.poll() is None
    finally:
        end(demo)
