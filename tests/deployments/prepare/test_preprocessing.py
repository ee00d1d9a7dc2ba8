"""What a model is fed, and where that knowledge comes from."""

import base64

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from deployments.prepare.presets import PRESETS
from tests.support import models
from tests.support.images import encoded, opened, pixels, png
from tests.support.inprocess import Loaded, refusal

RGB = pixels(5, 10, 12)
GRAY = np.asarray(Image.fromarray(RGB).convert("L"))


@pytest.mark.parametrize("select", [False, True], ids=["scaled in the graph", "scaled by numpy"])
@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [
        ([None, 10, 12, 3], "scale: 0..1", RGB / 255),
        ([None, 10, 12, 3], "scale: -1..1, color: bgr", RGB[..., ::-1] / 127.5 - 1),
        ([None, 10, 12, 3], "mean: [0.1, 0.2, 0.3], std: 0.5", (RGB / 255 - [0.1, 0.2, 0.3]) / 0.5),
        ([None, 10, 12, 3], "mean: [100, 110, 120]", RGB - np.float32([100, 110, 120])),
        ([None, 3, 10, 12], "scale: 0..255", RGB.transpose(2, 0, 1)),
        ([None, 10, 12, 1], "scale: 0..1, invert: true", 1 - GRAY[..., None] / 255),
        ([None, 10, 12], "scale: 0..255", GRAY),
        ([None, 12, 10, 1], "scale: 0..255, layout: whc", GRAY.T[..., None]),
        ([None, 120], "scale: 0..255, size: [10, 12]", GRAY.reshape(-1)),
        ([None, 360], "scale: 0..255, size: [10, 12]", RGB.reshape(-1)),
        ([10, 12, 3], "scale: 0..255", RGB),
        ([None, None, None, 3], "scale: 0..255", RGB),
    ],
)
def test_any_image_shaped_input_takes_an_encoded_image(tmp_path, select, shape, settings, expected):
    loaded = Loaded(models.echo(tmp_path, shape, f"image: {{{settings}}}"), select)
    assert loaded.executor.takes_pixels("serving_default") == (shape[0] is None)
    np.testing.assert_allclose(loaded.raw(encoded(RGB)), expected, atol=1e-5)
    assert not loaded.warnings


def test_a_free_width_follows_the_image(tmp_path):
    assert Loaded(models.echo(tmp_path, [None, 8, None, 1])).raw(png(0, 32, 100)).shape == (8, 25, 1)


def test_tensors_are_fed_untouched(tmp_path):
    loaded = Loaded(models.echo(tmp_path, [None, 10, 12, 3], "image: {preset: caffe}"))
    np.testing.assert_array_equal(loaded.raw({"x": RGB[None]}), RGB[None])


def test_with_an_unknown_scale_examples_wait_and_tensors_are_answered(tmp_path, no_scale):
    (tmp_path / "a.png").write_bytes(png(0))
    loaded = Loaded(
        models.save(model := models.classifier(), tmp_path / "m.keras", "examples: {a.png: none}")
    )
    assert not loaded.manifest.answers_photos
    np.testing.assert_allclose(
        loaded.raw({"image": pixels(1)[None]}), model(np.float32([pixels(1)])), atol=1e-5
    )


def test_a_uint8_input_takes_pixels(tmp_path, no_scale):
    loaded = Loaded(models.echo(tmp_path, [None, 10, 12, 3], dtype=tf.uint8))
    np.testing.assert_array_equal(loaded.raw(encoded(RGB)), RGB)
    assert not loaded.warnings


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    ("layers", "scale"),
    [
        (lambda: [keras.layers.Rescaling(1 / 255)], "0..255"),
        (lambda: [keras.layers.Resizing(16, 16), keras.layers.Rescaling(1 / 127.5, -1)], "0..255"),
        (lambda: [keras.layers.Normalization(mean=[120, 115, 100], variance=[3600] * 3)], "0..255"),
        (lambda: [keras.layers.Normalization(mean=[0.4, 0.5, 0.4], variance=[0.05] * 3)], "0..1"),
        (
            lambda: [
                keras.layers.Rescaling(1 / 255),
                keras.layers.Normalization(mean=0.04, variance=0.006, axis=None),
            ],
            "0..255",
        ),
    ],
)
def test_a_model_that_rescales_for_itself_is_not_scaled_twice(tmp_path, exported, layers, scale):
    model = models.classifier(first=layers())
    model.export(tmp_path, verbose=False) if exported else models.save(model, tmp_path / "m.keras")
    loaded = Loaded(tmp_path)
    assert (loaded.recipe.scale, loaded.warnings) == (scale, "")


def test_settings_that_scale_again_get_a_warning(tmp_path):
    model = models.classifier(first=[keras.layers.Rescaling(1 / 255)])
    assert "twice" in Loaded(models.save(model, tmp_path / "m.keras", "image: {scale: 0..1}")).warnings


@pytest.mark.parametrize("family", sorted(PRESETS.keys() & dir(keras.applications)))
def test_presets_do_what_keras_does(tmp_path, family):
    loaded = Loaded(models.echo(tmp_path, [None, 10, 12, 3], f"image: {{preset: {family}}}"))
    expected = getattr(keras.applications, family).preprocess_input(RGB.astype(np.float32))
    np.testing.assert_allclose(loaded.raw(encoded(RGB)), expected, atol=1e-4)


def test_the_teachable_machine_preset_crops_the_centre(tmp_path):
    loaded = Loaded(models.echo(tmp_path, [None, 8, 8, 3], "image: {preset: Teachable Machine}"))
    fitted = ImageOps.fit(Image.fromarray(pixels(1, 31, 50)), (8, 8), Image.Resampling.LANCZOS)
    np.testing.assert_allclose(loaded.raw(png(1, 31, 50)), np.asarray(fitted) / 127.5 - 1, atol=1e-5)


def test_raw_16_bit_values_reach_a_medical_model(tmp_path):
    scan = np.random.default_rng(0).integers(0, 65536, (10, 12), np.uint16)
    loaded = Loaded(models.echo(tmp_path, [None, 10, 12, 1], "image: {scale: raw}"))
    np.testing.assert_array_equal(loaded.raw(encoded(scan))[..., 0], scan)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ("size: [224, 224]", "takes a height and width of [10, 12]"),
        ("color: gray", "3 per pixel"),
        ("mean: [1, 2]", "image.mean has 2 values"),
        ("background: whit", "not a colour"),
        ("preset: resnet5", "Did you mean 'resnet50'"),
    ],
)
def test_settings_that_contradict_the_model_are_refused(tmp_path, settings, says):
    assert says in refusal(models.echo(tmp_path, [None, 10, 12, 3], f"image: {{{settings}}}"))


def test_preprocess_and_postprocess_hooks(tmp_path):
    models.export(tmp_path, lambda a, b: {"y": a * b}, "module: hooks.py", a=[None, 2], b=[None, 1])
    models.write(tmp_path / "factor.py", "FACTOR = 10")
    models.write(
        tmp_path / "hooks.py",
        """
        from factor import FACTOR

        def preprocess(image):
            if image.width == 13:
                raise ValueError("unlucky")
            return {"a": image.size, "b": [FACTOR]}

        def postprocess(outputs):
            return {"area": outputs["y"].prod(), "sides": outputs["y"]}
        """,
    )
    loaded = Loaded(tmp_path)
    assert loaded.predict(encoded(RGB)) == {"area": 12000, "sides": [120, 100]}
    assert (
        loaded.runner.decode(loaded.item(png(0, 5, 13))).message == "hooks.py, line 6: ValueError: unlucky."
    )


def test_a_broken_module_names_its_line(tmp_path):
    models.write(tmp_path / "hooks.py", "x = 1\ndef broken(:\n")
    assert "hooks.py, line 2: SyntaxError" in refusal(models.echo(tmp_path, [None, 2], "module: hooks"))


@pytest.mark.parametrize(
    ("shape", "image", "expected"),
    [
        ([None, 9, 7, 3], "color: bgr, scale: 0..255, mean: [104, 117, 123]", lambda rgb: rgb[..., ::-1]),
        ([None, 3, 9, 7], "scale: -1..1, invert: true", lambda rgb: 255 - rgb),
        ([None, 7, 9, 3], "scale: 0..1, layout: whc, std: [0.2, 0.3, 0.4]", lambda rgb: rgb),
        ([None, 189], "scale: 0..1, layout: flat, size: [9, 7], color: rgb", lambda rgb: rgb),
    ],
)
def test_a_preview_shows_swapped_colours_and_inversion(tmp_path, shape, image, expected):
    loaded = Loaded(models.echo(tmp_path, shape, f"image: {{{image}}}"))
    item = loaded.item(png(4, 9, 7), raw=True)
    item.preview = True
    (prediction,) = loaded.runner.answer(item).predictions
    preview, (fed,) = prediction["preview"], prediction["outputs"].values()
    np.testing.assert_array_equal(opened(base64.b64decode(preview["image"])), expected(pixels(4, 9, 7)))
    np.testing.assert_allclose([preview["min"], preview["max"]], [fed.min(), fed.max()], atol=1e-4)
