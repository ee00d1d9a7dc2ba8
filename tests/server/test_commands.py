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

from serve_app.demo.digits import draw_digit
from serve_app.launch.cluster import free_port
from tests.support import models
from tests.support.images import pixels, png
from tests.support.inprocess import prepare_all
from tests.support.servers import NO_SCALE, TAGSERVE, end, tagserve, tagserve_process, wait_until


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
    assert "exported 7 (stable) ready 100% tensorflow 1 on cpu the settings" in " ".join(shown.split())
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


def test_inspect_and_status_ask_what_the_server_asks(zoo, zoo_models):
    result = tagserve("inspect", folder := zoo_models.folder / "unscaled", check=False, env=NO_SCALE)
    assert result.returncode == 1 and f"`tagserve calibrate {folder} --write`" in result.stderr
    assert "known from --scale" in tagserve("inspect", folder, "--scale", "-1..1", env=NO_SCALE).stdout
    result = tagserve("status", "unscaled", "--check", "--url", zoo.url, check=False)
    assert result.returncode == 1 and zoo.model("unscaled")["question"] in result.stderr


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

    prepare_all(
        models.export(tmp_path / "models/m", logits, "image: {scale: 0..1}", x=[None, 16, 16, 3]).parent
    )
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
