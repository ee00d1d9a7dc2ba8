"""Servers that many tests share. `zoo` has a model of every kind, for tests that only ask it things."""

import shutil
from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf
import tf_keras

from tests.support import models
from tests.support.data import DATA
from tests.support.guarded import guarded_server
from tests.support.inprocess import prepare_all
from tests.support.servers import Server

REAL_SETTINGS = {
    "age": "image: {color: bgr, scale: 0..255}",
    "emotion": "image: {scale: -1..1}\noutput: {labels: [angry, disgust, fear, happy, sad, surprise, neutral]}",
    "mnist": "image: {scale: 0..1}",
    "fsrcnn": "image: {scale: 0..1}\noutput: {kind: image}",
    "mtcnn": """
        image: {color: bgr, scale: 0..255}
        graph: {constants: {min_size: 40, thresholds: [0.6, 0.7, 0.7], factor: 0.709}}
        output: {kind: boxes}
        """,
}


@pytest.fixture(scope="session")
def zoo_models(tmp_path_factory, demo_models):
    folder = tmp_path_factory.mktemp("zoo")
    shutil.copytree(demo_models, folder, dirs_exist_ok=True)
    made = SimpleNamespace(folder=folder)
    made.shapes = models.classifier(1)
    models.save(
        made.shapes, folder / "shapes.keras", "image: {scale: -1..1}\noutput: {labels: [a, b, c, '<d>']}"
    )
    made.exported = models.classifier(2, keras)
    made.exported.export(folder / "exported/7", verbose=False)
    models.write(folder / "exported/model.yaml", "engine: tensorflow\nversions: {labels: {stable: 7}}")
    made.old = models.classifier(3, tf_keras)
    models.save(made.old, folder / "old.h5")
    made.faces = models.frozen_embedding(folder / "faces.pb")
    models.trained_ocr(folder / "reader.keras")
    models.ocr_checkpoint(folder / "checkpoint")
    models.jpeg_saved_model(folder / "jpegs/1")
    models.plain_tensors(folder / "plain/3")
    models.save(made.shapes, folder / "patient.keras", "batch: {max_size: 3, wait_ms: 10000}")
    models.export(
        folder / "planes",
        lambda x: {"y": tf.reduce_mean(x, [2, 3])},
        "image: {scale: 0..255, fast_decode: true}",
        x=[None, 3, 16, 16],
    )
    models.export(
        folder / models.MASK_TAG,
        lambda x: {"y": tf.nn.softmax(x)},
        "image: {scale: 0..1}",
        x=[None, 20, 20, 3],
    )
    (folder / "broken.keras").write_bytes(b"not a model")
    if DATA.is_dir():
        for name, settings in REAL_SETTINGS.items():
            shutil.copytree(DATA / "models" / name, folder / name, copy_function=shutil.copyfile)
            (folder / name).chmod(0o755)
            models.write(folder / name / "model.yaml", settings)
    prepare_all(folder)
    return made


@pytest.fixture(scope="session")
def zoo(zoo_models):
    with Server(zoo_models.folder, "--max-body-mb", 64) as server:
        yield server


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, numbered):
    with guarded_server(tmp_path_factory.mktemp("guarded"), numbered) as server:
        yield server
