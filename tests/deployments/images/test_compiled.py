"""The compiled kernels give Pillow's pixels, or are not used."""

import numpy as np
import pytest
from PIL import Image

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Recipe
from deployments.images import compiled, resize
from deployments.images.decode import decode
from deployments.images.scale import to_input
from tests.support.images import encoded, pixels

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


def outcome(work, *arguments):
    try:
        fitted, frame = work(*arguments)
    except TagserveError as error:
        return error.message
    return fitted.tobytes(), frame


def by_pillow(data, recipe, max_pixels):
    return resize.fit(decode(data, recipe, max_pixels), recipe, max_pixels)


@pytest.mark.parametrize("fitting", ["stretch", "crop", "pad"])
def test_a_jpeg_s_shorter_way_ends_as_pillow_s_does_whatever_the_file(monkeypatch, fitting):
    photo, turned = Image.fromarray(pixels(0, 91, 130)), Image.Exif()
    turned[0x0112] = 6
    plain = [encoded(photo, "JPEG", subsampling=kind, progressive=on) for kind in (0, 1, 2) for on in (0, 1)]
    others = [encoded(photo.convert(mode), "JPEG") for mode in ("L", "CMYK")]
    others += [encoded(photo, "JPEG", **how) for how in ({"exif": turned}, {"keep_rgb": True})]
    others += [
        encoded(photo, "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
        encoded(photo.resize((200, 200)), "JPEG"),
    ]
    others += [plain[0][:cut] for cut in (3, 200, 5000, -2)] + [plain[1][:-900], plain[0] + b"more"]
    others += [plain[0][:at] + b"\xff\xd3" + plain[0][at:] for at in (20, 3000)]
    exif = b"\xff\xe1" + (len(turned.tobytes()) + 2).to_bytes(2) + turned.tobytes()
    for before in (b"\xff\xfe\0\4\xff\xda", b"\xff\xff", b"\xff\xfe\0\2" * 70):  # which might hide it
        others.append(plain[0][:20] + before + exif + plain[0][20:])
    cases = [(data, PHOTOS.model_copy(update={"resize": fitting}), 30_000) for data in plain + others]
    expected = [outcome(by_pillow, *case) for case in cases]
    compiled.load_for(PHOTOS)
    assert [outcome(resize.decode_and_fit, *case) for case in cases] == expected
    monkeypatch.delattr(resize, "decode")
    assert [outcome(resize.decode_and_fit, *case) for case in cases[: len(plain)]] == expected[: len(plain)]


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_scaling_is_numpy_s_to_the_bit(color):
    recipe = PHOTOS.model_copy(update={"mean": (0.4, 0.5, 0.6), "std": (0.21, 0.22, 0.23), "color": color})
    expected = to_input(batch := np.stack([pixels(0), pixels(1)]), recipe)
    compiled.load_for(recipe)
    np.testing.assert_array_equal(to_input(batch, recipe), expected, strict=True)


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
