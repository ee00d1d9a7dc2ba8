import io
import math

import cv2
import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw, ImageOps, TiffImagePlugin

from deployments.contract.errors import TagserveError
from deployments.contract.images import encode
from deployments.contract.manifest import Recipe
from deployments.images.decode import decode, open_image, upright_pixels
from deployments.images.resize import fit
from tests.support.data import DATA, needs_data
from tests.support.images import encoded, opened, pixels

SMOOTH = np.asarray(Image.fromarray(pixels(0, 3, 4)).resize((64, 48), Image.Resampling.BICUBIC))


def seen(data, max_pixels=math.inf, **settings):
    recipe = Recipe(input="x", **settings)
    return fit(decode(data, recipe, max_pixels), recipe, max_pixels)[0]


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).mean()


@pytest.mark.parametrize(
    ("form", "mode", "options", "most"),
    [
        *[(form, "RGB", {}, 0) for form in ("PNG", "BMP", "TIFF")],
        *[(form, "RGB", {}, 6) for form in ("JPEG", "WEBP", "AVIF", "HEIF")],
        ("JPEG", "RGB", {"progressive": True}, 6),
        ("JPEG", "CMYK", {}, 6),
        ("PNG", "P", {}, 16),
        ("GIF", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (64, 48))]}, 6),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (64, 48))]}, 6),
    ],
)
def test_formats(form, mode, options, most):
    pillow_heif.register_heif_opener()
    assert distance(seen(encoded(Image.fromarray(SMOOTH).convert(mode), form, **options)), SMOOTH) <= most


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    enumerate(
        [SMOOTH, SMOOTH[:, ::-1], SMOOTH[::-1, ::-1], SMOOTH[::-1], SMOOTH.swapaxes(0, 1), np.rot90(SMOOTH),
         SMOOTH[::-1, ::-1].swapaxes(0, 1), np.rot90(SMOOTH, -1)],
        1,
    ),
)  # fmt: skip
def test_orientation_is_applied_once(form, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(stored, form, exif=exif)
    assert distance(seen(data), SMOOTH) < 6
    assert distance(seen(encode(opened(data))), SMOOTH) < 6  # as the clients send a PIL image
    assert decode(data, Recipe(input="x"), math.inf).size == (64, 48)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("background", "level"), [("white", 255), ("#808080", 128)])
def test_a_drawing_on_transparency_is_laid_on_the_background(mode, background, level):
    drawing = Image.new("RGBA", (2, 1))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert seen(encoded(drawing.convert(mode)), color="gray", background=background).ravel().tolist() == [
        0,
        level,
    ]


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_16_bits_are_scaled_and_not_clipped(form):
    data = encoded(np.array([[0, 257, 32896, 65535]], np.uint16), form)
    assert seen(data)[0].tolist() == [[0] * 3, [1] * 3, [128] * 3, [255] * 3]


@pytest.mark.parametrize("size", [(13, 9), (50, 70)])
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        *[
            (
                name,
                lambda x, h, w, name=name: Image.fromarray(x).resize((w, h), Image.Resampling[name.upper()]),
            )
            for name in ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
        ],
        ("opencv-bilinear", lambda x, h, w: cv2.resize(x, (w, h))),
        ("opencv-nearest", lambda x, h, w: cv2.resize(x, (w, h), interpolation=cv2.INTER_NEAREST)),
        ("opencv-bicubic", lambda x, h, w: cv2.resize(x, (w, h), interpolation=cv2.INTER_CUBIC)),
        ("opencv-area", lambda x, h, w: cv2.resize(x, (w, h), interpolation=cv2.INTER_AREA)),
        ("opencv-lanczos", lambda x, h, w: cv2.resize(x, (w, h), interpolation=cv2.INTER_LANCZOS4)),
        *[
            (f"tf-{name}", lambda x, h, w, name=name: tf.image.resize(x, (h, w), name))
            for name in ("nearest", "bilinear", "bicubic", "area", "lanczos3", "lanczos5")
        ],
        ("tf-bilinear-antialias", lambda x, h, w: tf.image.resize(x, (h, w), antialias=True)),
        ("tf1-bilinear", lambda x, h, w: tf.compat.v1.image.resize_images(x, (h, w))),
    ],
)
def test_filters_reproduce_their_libraries(name, reference, size):
    image = pixels(1, 31, 40)
    np.testing.assert_allclose(seen(image, size=size, filter=name), reference(image, *size), atol=2e-3)


def test_crop_and_pad():
    image = Image.fromarray(pixels(2, 20, 40))
    crop = ImageOps.fit(image, (8, 8), Image.Resampling.BILINEAR)
    pad = ImageOps.pad(image, (8, 8), Image.Resampling.BILINEAR, "red")
    np.testing.assert_array_equal(seen(encoded(image), size=(8, 8), resize="crop"), crop)
    np.testing.assert_array_equal(seen(encoded(image), size=(8, 8), resize="pad", pad_color="red"), pad)
    half = seen(encoded(image), size=(10, 10), resize="crop", crop_fraction=0.5)
    np.testing.assert_array_equal(half, np.asarray(image)[5:15, 15:25])


def test_fast_decode_reads_fewer_pixels_and_keeps_the_frame():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(Image.fromarray(SMOOTH).resize((1600, 1200)), "JPEG", exif=exif)
    decoded = decode(data, Recipe(input="x", size=(64, 64), fast_decode=True), math.inf)
    assert decoded.image.size == (150, 200) and decoded.size == (1200, 1600)
    assert (
        0
        < distance(*(seen(data, size=(64, 64), resize="crop", fast_decode=fast) for fast in (True, False)))
        < 2
    )


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"<html>", "not an image"),
        (b"", "empty"),
        (encoded(SMOOTH, "PPM"), "not an image"),
        (encoded(SMOOTH, "EPS"), "not an image"),
        (encoded(SMOOTH, "JPEG")[:-300], "damaged or cut short"),
        (encoded(SMOOTH)[:-300], "damaged or cut short"),
        (encoded(np.ones((2, 2), np.float32), "TIFF"), "scale: raw"),
        (np.zeros((4, 4, 3), np.float32), "predict_tensors"),
    ],
    ids=range(8),
)
def test_bad_images_say_what_is_wrong(data, says):
    with pytest.raises(TagserveError, match=says) as caught:
        seen(data)
    assert caught.value.code == "bad_image"


def test_pixels_are_counted_before_decoding_and_before_resizing():
    header_only = encoded(Image.new("1", (4000, 4000)))[:60]
    for data, size in ((header_only, (8, 8)), (encoded(pixels(0, 1, 9000)), (32, None))):
        with pytest.raises(TagserveError, match="limit of 1 megapixels"):
            seen(data, 1e6, size=size)


def real(name, **settings):
    return seen(next(DATA.glob(f"images/*/{name}")).read_bytes(), **settings)


@needs_data
@pytest.mark.parametrize(
    ("name", "reference", "most"),
    [
        *[(f"hopper.{suffix}", "hopper.png", 0) for suffix in ("bmp", "tif")],
        *[(f"hopper.{suffix}", "hopper.png", 4.5) for suffix in ("jpg", "gif", "webp", "avif", "heif")],
        *[
            (f"hopper_{n}.jpg", "hopper.png", 4.5)
            for n in ("progressive", "cmyk_adobe0", "display_p3", "mpo_orient6")
        ],
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg", 6),
        ("tiff_16bit_RGB.tiff", "tiff_16bit_RGB_target.png", 0),
    ],
)
def test_real_images_match_their_references(name, reference, most):
    expected = np.asarray(Image.open(DATA / "images/formats" / reference).convert("RGB"))
    assert distance(real(name), expected) <= most


@needs_data
def test_real_orientations():
    first = real("Portrait_1.jpg", size=(180, 120))
    for number in range(1, 9):
        assert real(f"Portrait_{number}.jpg").shape == (1800, 1200, 3)
        assert distance(real(f"Portrait_{number}.jpg", size=(180, 120)), first) < 1
    assert real("rot0mir0.avif").shape == real("rot1mir0.avif").shape == (427, 640, 3)
    assert real("icc_profile_big.jpg").shape == (250, 425, 3)


@needs_data
def test_real_depths_frames_and_transparency():
    gray = np.asarray(Image.open(DATA / "images/formats/hopper.png").convert("L"))[..., None]
    assert all(
        distance(real(name, color="gray"), gray) < 4.5 for name in ("hopper_gray.jpg", "hopper_gray16.png")
    )
    dark = real("16bit.cropped.tif")
    assert (dark.min(), dark.max()) == pytest.approx((291 / 257, 694 / 257))
    for name in (
        "iss634.gif",
        "iss634.webp",
        "sugarshack.mpo",
        "transparent.png",
        "transparent.gif",
        "transparent.webp",
    ):
        layer = np.asarray(Image.open(DATA / "images/formats" / name).convert("RGBA"), float)
        alpha = layer[..., 3:] / 255
        assert distance(real(name), layer[..., :3] * alpha + 255 * (1 - alpha)) < 0.5
    assert set(np.unique(real("canvas_black_on_transparent.png"))) == {0, 255}


def tiff(*frames, marked=()):
    """The frames at the places in `marked` say that they are smaller copies."""
    with TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as writer:
        for at, frame in enumerate(frames):
            frame.save(writer, "TIFF", tiffinfo={254: int(at in marked)})
            writer.newFrame()
        return buffer.getvalue()


def scan(seed, height):
    page, letters = (
        Image.new("L", (400, 560), 255),
        np.random.default_rng(seed).integers(97, 123, (36, 60), np.uint8),
    )
    ImageDraw.Draw(page).text((30, 30), "\n".join(line.tobytes().decode() for line in letters), 0)
    return page.resize((height * 5 // 7, height))


PAGE, OTHER_PAGE = Image.fromarray(SMOOTH), Image.fromarray(SMOOTH[::-1])


@pytest.mark.parametrize(
    "data",
    [
        tiff(PAGE, OTHER_PAGE, PAGE),
        tiff(PAGE, PAGE, PAGE, PAGE.reduce(4), marked=[3]),
        tiff(PAGE, OTHER_PAGE.reduce(2), OTHER_PAGE.reduce(4)),
        tiff(scan(0, 560), scan(1, 280), scan(2, 140)),
    ],
    ids=["alike in size", "with a thumbnail", "ever smaller", "text"],
)
def test_a_tiff_of_several_pages_is_refused_with_their_count(data):
    for read in (seen, lambda data: upright_pixels(open_image(data, math.inf))):
        with pytest.raises(TagserveError, match="has 3 pages"):
            read(data)


@pytest.mark.parametrize(
    "data",
    [
        tiff(PAGE, OTHER_PAGE.reduce(4), marked=[1]),
        tiff(PAGE.reduce(4), PAGE, marked=[0]),
        tiff(PAGE.reduce(4), PAGE),
        tiff(PAGE, PAGE.reduce(2), PAGE.resize((16, 12), Image.Resampling.NEAREST).convert("L")),
    ],
    ids=["marked", "marked first", "unmarked first", "unmarked pyramid"],
)
def test_a_tiff_s_thumbnails_are_no_pages(data):
    np.testing.assert_array_equal(seen(data), SMOOTH)
