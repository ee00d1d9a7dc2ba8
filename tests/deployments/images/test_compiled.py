"""The compiled kernels give Pillow's pixels, or are not used."""

import numpy as np
import pytest
from PIL import Image

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Recipe
from deployments.images import compiled

PHOTOS = Recipe(input="x", size=(224, 224))


@pytest.fixture(autouse=True)
def unloaded(monkeypatch):
    monkeypatch.setattr(compiled, "_kernels", None)


def test_any_size_and_crop_is_pillow_s_to_the_bit(monkeypatch):
    compiled.load_for(PHOTOS)
    monkeypatch.delattr(compiled, "_with_pillow")
    chance = np.random.default_rng(0)
    for trial in range(600):
        # Black and white make the most of bicubic's overshoot. The last is in several of Pillow's blocks.
        levels, sides = 2 if trial % 3 else 256, chance.integers(64, 400, 2) if trial < 599 else (2100, 2300)
        image = Image.fromarray(
            chance.integers(0, levels, (*sides, 3), np.uint8) * np.uint8(255 // (levels - 1))
        )
        size = tuple(
            int(chance.choice([1, side, side // 2, *chance.integers(1, 500, 4)])) for side in image.size
        )
        corners = np.sort(chance.uniform(0, image.size, (2, 2)), axis=0).ravel().tolist()
        box = tuple(corners) if trial % 4 > 1 else (0, 0, *image.size)
        name = ("bilinear", "bicubic")[trial % 2]
        expected = image.resize(size, Image.Resampling[name.upper()], box)
        np.testing.assert_array_equal(compiled.resize(image, box, size, name), expected)


def test_they_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("TAGSERVE_DISABLE", "winograd, compiled-resize")
    compiled.load_for(PHOTOS)
    assert compiled._kernels is None
    monkeypatch.setenv("TAGSERVE_DISABLE", "resizing")
    with pytest.raises(TagserveError, match=r"names 'resizing'. It takes any of: winograd, compiled-resize"):
        compiled.load_for(PHOTOS)


@pytest.mark.parametrize(
    "settings",
    [{"size": (28, 28)}, {"color": "gray"}, {"filter": "lanczos"}, {"resize": "none"}, {"feed": "bytes"}],
)
def test_a_model_that_would_not_gain_does_not_load_them(settings):
    compiled.load_for(PHOTOS.model_copy(update=settings))
    assert compiled._kernels is None


@pytest.mark.parametrize("other", [lambda *_: np.zeros((80, 64, 3), np.uint8), lambda *_: 1 / 0])
def test_they_are_left_out_when_pillow_differs_or_they_fail(monkeypatch, caplog, other):
    caplog.set_level("WARNING", compiled.logger.name)
    monkeypatch.setattr(compiled, "_with_pillow", other)
    compiled.load_for(PHOTOS)
    assert compiled._kernels is None and "does the resizing" in caplog.text
