"""The scale of a model's pixels is found from evidence, and whatever is only assumed is said."""

import keras
import numpy as np
import pytest
import tf_keras
from PIL import Image

from deployments.images.scale import RANGES
from serve_app.demo.digits import draw_digit
from tests.support import models
from tests.support.data import ROOT
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded

_CAT = Image.open(ROOT / "serve_app/demo/cat.jpg")
PHOTOS = np.stack([_CAT.rotate(angle).resize((32, 32)) for angle in range(0, 360, 45)])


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
    assert (
        not loaded.warnings
        and "batch norm" in loaded.said
        and "order of the colours is assumed" in loaded.said
    )
    assert "`bilinear`" in " ".join(loaded.manifest.notes)


def test_a_model_with_its_own_rescaling_whose_author_also_divided(tmp_path):
    model = with_statistics(normed(keras.layers.Rescaling(1 / 255)), scaled(PHOTOS, "0..1"))
    loaded = Loaded(models.save(model, tmp_path / "m.keras"))
    assert loaded.recipe.scale == "0..1" and "batch norm" in loaded.said


def test_pictures_in_the_model_s_folder_are_evidence_too(tmp_path):
    night = pixels(0, 8 * 32, 32).reshape(8, 32, 32, 3) // 40
    models.save(with_statistics(normed(), np.float32(night)), tmp_path / "m.keras")
    assert Loaded(tmp_path).recipe.scale != "0..255"
    for number, each in enumerate(night):
        Image.fromarray(each).save(tmp_path / f"{number}.png")
    assert Loaded(tmp_path).recipe.scale == "0..255"


@pytest.mark.parametrize(
    ("fed", "origin", "said"),
    [("-1..1", "the architecture", "is assumed"), ("0..255", "its first", "is inferred")],
)
def test_a_family_s_recipe_is_an_assumption_that_evidence_can_overturn(tmp_path, fed, origin, said):
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None)
    model = keras.Model(model.input, model.get_layer("conv_pw_1_relu").output)
    loaded = Loaded(models.save(with_statistics(model, scaled(PHOTOS, fed)), tmp_path / "m.keras"))
    assert loaded.recipe.scale == fed and loaded.recipe.origin.startswith(origin)
    assert said in loaded.said and "`image: {scale: -1..1}`" in loaded.said


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_resnet_s_preprocessing_inside_a_model_is_not_done_twice(tmp_path, library):
    named = [library.layers.Conv2D(2, 1, name=name) for name in ("conv1_conv", "conv2_block1_3_conv")]
    first = [library.applications.resnet50.preprocess_input, *named]
    model = models.classifier(library=library, first=first, activation=None)
    loaded = Loaded(models.save(model, tmp_path / ("m.keras" if library is keras else "m.h5")))
    np.testing.assert_allclose(loaded.raw(png(1)), model(np.float32([pixels(1)]))[0], atol=1e-4)


@pytest.mark.parametrize("scale", ["0..255", pytest.param("0..1", marks=pytest.mark.slow)])
def test_without_a_batch_norm_its_scores_tell_and_callers_are_warned(tmp_path, scale):
    keras.utils.set_random_seed(0)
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
    model.fit(scaled(images, scale), digits, epochs=8, verbose=0)
    loaded = Loaded(models.save(model, tmp_path / "m.keras"))
    assert loaded.recipe.scale == scale and "scores" in loaded.warnings


def test_an_untrained_model_shows_nothing_and_keeps_the_guess(tmp_path):
    layers = [
        keras.layers.Conv2D(4, 3),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.BatchNormalization(),
    ]
    model = keras.Sequential([keras.Input((16, 16, 3)), *layers, keras.layers.Dense(3, "softmax")])
    recipe = Loaded(models.save(model, tmp_path / "m.keras")).recipe
    assert (recipe.scale, recipe.origin, recipe.evidence) == ("0..1", "guessed", None)
