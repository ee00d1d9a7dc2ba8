"""The scale of a model's pixels is known from evidence, or else unknown."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

from deployments.contract.question import with_questions
from deployments.images.scale import RANGES
from deployments.prepare.scaling import evidence
from serve_app import offline
from serve_app.demo.digits import draw_digit
from tests.support import downloads, models
from tests.support.data import ROOT
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded, snapshot_of
from tests.support.training_code import GENERATOR, OPENCV

pytestmark = pytest.mark.usefixtures("no_scale")

_CAT = Image.open(ROOT / "serve_app/demo/cat.jpg")
PHOTOS = np.stack([_CAT.rotate(angle).resize((32, 32)) for angle in range(0, 360, 45)])


@pytest.fixture(autouse=True)
def same_weights():
    keras.utils.set_random_seed(0)


def scaled(values, scale):
    low, high = RANGES[scale]
    return np.float32(values) * (high - low) / 255 + low


def with_statistics(model, fed):
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(fed, training=True)
    return model


def normed(*first):
    return models.classifier(
        shape=(32, 32, 3), first=[*first, keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization()]
    )


@pytest.mark.parametrize("scale", ["0..255", "0..1", "-1..1"])
def test_a_batch_norm_gives_the_scale_away(tmp_path, scale):
    loaded = Loaded(models.save(with_statistics(normed(), scaled(PHOTOS, scale)), tmp_path / "m.keras"))
    assert (loaded.recipe.scale, loaded.recipe.mean, loaded.recipe.origin) == (
        scale,
        (0,),
        "its first batch norm",
    )
    assert loaded.manifest.answers_photos and "`bilinear`" in " ".join(loaded.manifest.notes)


def test_a_batch_norm_that_rules_nothing_out_still_gives_its_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_FAR", np.inf)
    loaded = Loaded(models.save(with_statistics(normed(), scaled(PHOTOS, "0..1")), tmp_path / "m.keras"))
    assert (loaded.recipe.scale, loaded.recipe.origin) == ("0..1", "its first batch norm")


def test_mnist_s_mean_and_deviation_are_a_candidate(tmp_path):
    random = np.random.default_rng(0)
    digits = 255 - np.stack([draw_digit(each % 10, random) for each in range(40)])[..., None]
    first = [keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization()]
    model = with_statistics(
        models.classifier(shape=(28, 28, 1), first=first), (digits / 255 - 0.1307) / 0.3081
    )
    recipe = Loaded(models.save(model, tmp_path / "m.keras")).recipe
    assert (recipe.confidence, recipe.mean, recipe.std) == ("known", (0.1307,), (0.3081,))


def test_a_model_with_its_own_rescaling_whose_author_also_divided_asks(tmp_path):
    model = with_statistics(normed(keras.layers.Rescaling(1 / 255)), scaled(PHOTOS, "0..1"))
    endpoint = Loaded(models.save(model, tmp_path / "m.keras")).manifest.default
    assert endpoint.candidates[0] == {"scale": "0..1"} and "conflicts" in endpoint.recipe.evidence


def test_pictures_in_the_model_s_folder_are_evidence_too(tmp_path):
    night = pixels(0, 8 * 32, 32).reshape(8, 32, 32, 3) // 40
    models.save(with_statistics(normed(), np.float32(night)), tmp_path / "m.keras")
    assert Loaded(tmp_path).recipe.confidence == "unknown"
    for number, each in enumerate(night):
        Image.fromarray(each).save(tmp_path / f"{number}.png")
    assert (Loaded(tmp_path).recipe.scale, Loaded(tmp_path).recipe.confidence) == ("0..255", "known")


def test_neither_a_backbone_s_name_nor_its_batch_norm_is_knowledge_but_the_training_code_is(tmp_path):
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None)
    model = keras.Model(model.input, model.get_layer("conv_pw_1_relu").output)
    models.save(with_statistics(model, scaled(PHOTOS, "-1..1")), tmp_path / "m.keras")
    assert len(Loaded(tmp_path).manifest.default.candidates) == 5
    models.write(tmp_path / "train.py", GENERATOR.replace("16", "32"))
    recipe = Loaded(tmp_path).recipe
    assert (recipe.scale, recipe.filter, recipe.origin) == ("0..1", "nearest", "the training code")


def test_a_model_answers_as_its_training_code_fed_it_and_keeps_none_of_that_code(tmp_path):
    models.save(model := models.classifier(), tmp_path / "m.keras")
    models.write(tmp_path / "train.py", f"KEY = 'SECRET'\n{OPENCV}")
    models.write(tmp_path / "detector.py", GENERATOR.replace("16", "300"))
    loaded = Loaded(tmp_path)
    np.testing.assert_allclose(
        loaded.raw(png(1)), model(pixels(1)[None, ..., ::-1] / 127.5 - 1)[0], atol=1e-5
    )
    kept = (each.read_bytes() for each in loaded.snapshot.folder.rglob("*") if each.is_file())
    assert loaded.manifest.answers_photos and not any(b"SECRET" in each or b"imread" in each for each in kept)
    models.write(tmp_path / "model.yaml", "image: {scale: 0..255, color: rgb}")
    np.testing.assert_allclose(Loaded(tmp_path).raw(png(1)), model(np.float32([pixels(1)]))[0], atol=1e-5)


@pytest.mark.parametrize(
    ("first", "candidates"), [([keras.layers.Rescaling(1 / 255)], 0), ([], 5)], ids=["folded", "plain"]
)
def test_a_rescaling_that_the_tflite_converter_folded_into_a_convolution(tmp_path, first, candidates):
    (tmp_path / "m.tflite").write_bytes(downloads.tflite(models.classifier(first=first)))
    endpoint = Loaded(tmp_path / "m.tflite").manifest.default
    assert len(endpoint.candidates) == candidates and (candidates or endpoint.recipe.scale == "0..255")


@pytest.mark.parametrize(
    ("convolution", "integers", "origin"),
    [
        ("Conv1", None, "Teachable Machine"),
        ("Conv1", tf.uint8, "Teachable Machine"),
        ("conv2d_Conv2D1", None, "unknown"),
    ],
)
def test_teachable_machine_s_later_exports_are_told_from_other_tfjs_models(
    tmp_path, convolution, integers, origin
):
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [
            layers.Conv2D(2, 3, name=convolution, input_shape=(16, 16, 3)),
            layers.Flatten(),
            layers.Dense(5, "relu", name="dense_Dense15"),
            layers.Dense(2, "softmax", name="dense_Dense16"),
        ]
    )
    (tmp_path / "m.tflite").write_bytes(downloads.tflite(model, integers, low=-1))
    recipe = Loaded(tmp_path / "m.tflite").recipe
    assert (recipe.origin, recipe.resize) == (origin, "stretch" if origin == "unknown" else "crop")


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_resnet_s_preprocessing_inside_a_model_is_not_done_twice(tmp_path, library):
    named = [library.layers.Conv2D(2, 1, name=name) for name in ("conv1_conv", "conv2_block1_3_conv")]
    first = [library.applications.resnet50.preprocess_input, *named]
    model = models.classifier(library=library, first=first, activation=None)
    loaded = Loaded(models.save(model, tmp_path / ("m.keras" if library is keras else "m.h5")))
    np.testing.assert_allclose(loaded.raw(png(1)), model(np.float32([pixels(1)]))[0], atol=1e-4)


def test_scores_only_rule_out_and_they_overrule_the_flag(tmp_path, monkeypatch):
    random, layers = np.random.default_rng(0), keras.layers
    digits = random.integers(0, 10, 600)
    images = 255 - np.stack([draw_digit(each, random) for each in digits])[..., None]
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(8, 5, 2, activation="relu"),
            layers.Flatten(),
            layers.Dense(10, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(np.float32(images), digits, epochs=8, verbose=0)
    path = models.save(model, tmp_path / "m.keras")
    assert Loaded(path).manifest.default.candidates == ({"scale": "0..255"},)
    monkeypatch.setenv("TAGSERVE_SCALE", "0..1")
    assert "`--scale 0..1` is not used" in Loaded(path).recipe.evidence
    monkeypatch.setenv("TAGSERVE_SCALE", "0..255")
    assert (Loaded(path).recipe.scale, Loaded(path).recipe.origin) == ("0..255", "--scale")


def test_an_untrained_model_shows_nothing(tmp_path):
    layers = [
        keras.layers.Conv2D(4, 3),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.BatchNormalization(),
    ]
    model = keras.Sequential([keras.Input((16, 16, 3)), *layers, keras.layers.Dense(3, "softmax")])
    assert len(Loaded(models.save(model, tmp_path / "m.keras")).manifest.default.candidates) == 5


@pytest.mark.parametrize(
    ("file", "model", "settings"),
    [("model.keras", "model.keras", "model.yaml"), ("a b/2/m.keras", "'a b/2'", "a b/2/model.yaml")],
)
def test_the_question_names_the_model_and_its_settings_file(tmp_path, file, model, settings):
    models.save(models.classifier(), tmp_path / file)
    ((source,),) = (each.versions.values() for each in offline.scan(str(tmp_path)).values())
    question = with_questions(snapshot_of(source, select=False).manifest, source).default.question
    assert f"`tagserve calibrate {model} --write`" in question and f" in {settings}: " in question


def test_stating_the_scale_keeps_the_colour_order_that_the_metadata_gives(tmp_path):
    downloads.onnx_file(tmp_path / "m.onnx", metadata={"Image.BitmapPixelFormat": "Bgr8"})
    assert Loaded(tmp_path).manifest.default.candidates[0] == {"scale": "0..1"}
    models.write(tmp_path / "model.yaml", "image: {scale: 0..1}")
    np.testing.assert_allclose(
        Loaded(tmp_path).raw(png(1)), downloads.onnx_scores(pixels(1)[..., ::-1] / 255), atol=1e-5
    )
