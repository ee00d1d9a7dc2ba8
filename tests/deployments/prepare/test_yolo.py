"""YOLO's exports answer with no settings, and a layout that does not fit them is refused."""

import cv2
import numpy as np
import pytest

from deployments.images.decode import decode
from deployments.images.resize import fit
from tests.support import downloads, models, yolo
from tests.support.images import encoded, pixels
from tests.support.inprocess import Loaded, refusal
from tests.support.yolo import edges, scene

pytestmark = pytest.mark.usefixtures("no_scale")

FORMS = ["onnx", "tflite", "saved"]
BOX = (40, 24, 104, 88)
WIDE, TALL = scene(256, 128, BOX), scene(128, 256, BOX)


def only_box(loaded, photo):
    (box,) = loaded.predict(encoded(photo))["boxes"]
    assert (box["label"], box["index"], box["score"]) == ("berry", 1, pytest.approx(0.9))
    return box


@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "end2end"])
@pytest.mark.parametrize("form", FORMS)
def test_a_detector_finds_the_box_on_wide_and_tall_photos(tmp_path, form, layout):
    loaded = Loaded(yolo.write(tmp_path, form, layout))
    for photo in (WIDE, TALL):
        assert edges(only_box(loaded, photo)) == pytest.approx(BOX, abs=0.1)
    assert (loaded.recipe.resize, loaded.recipe.origin) == ("pad", "the model's metadata")
    assert not loaded.said and not loaded.warnings and loaded.manifest.default.readout.labels[2] == "no"


@pytest.mark.parametrize(("size", "inner"), [((75, 200), (64, 24)), ((301, 99), (21, 64))])
def test_a_photo_is_letterboxed_as_opencv_does_it_in_training(tmp_path, size, inner):
    recipe, photo = Loaded(yolo.write(tmp_path, "onnx")).recipe, pixels(1, *size)
    across, down = 64 - inner[0], 64 - inner[1]
    borders = down // 2, down - down // 2, across // 2, across - across // 2
    expected = cv2.copyMakeBorder(cv2.resize(photo, inner), *borders, cv2.BORDER_CONSTANT, value=[114] * 3)
    np.testing.assert_array_equal(fit(decode(encoded(photo), recipe, 1e9), recipe, 1e9)[0], expected)


@pytest.mark.parametrize("layout", ["yolov8", "end2end"])
@pytest.mark.parametrize("form", FORMS)
def test_a_segmenter_gives_each_box_its_mask(tmp_path, form, layout):
    loaded = Loaded(yolo.write(tmp_path, form, layout, "segment"))
    for size in ((256, 128), (128, 256)):
        box = only_box(loaded, photo := scene(*size, BOX, "ellipse"))
        assert yolo.overlap(box, photo) > 0.93  # the box itself has 0.79


@pytest.mark.parametrize("layout", ["yolov8", "end2end"])
@pytest.mark.parametrize("form", FORMS)
def test_a_pose_model_gives_each_box_its_landmarks(tmp_path, form, layout):
    loaded = Loaded(yolo.write(tmp_path, form, layout, "pose"))
    for box in (only_box(loaded, WIDE), only_box(loaded, TALL)):
        np.testing.assert_allclose(box["landmarks"], [[72, 56], [104, 56]], atol=0.1)
        assert box["landmark_scores"] == pytest.approx([0.8, 0.1])


@pytest.mark.parametrize(("form", "layout"), [("onnx", "yolov8"), ("onnx", "end2end"), ("tflite", "yolov8")])
def test_an_oriented_box_has_corners(tmp_path, form, layout):
    box = only_box(Loaded(yolo.write(tmp_path, form, layout, "obb")), scene(256, 128, (80, 48, 160, 80)))
    expected = np.roll(cv2.boxPoints(((120, 64), (80, 32), 30)), -1, axis=0)
    np.testing.assert_allclose(box["corners"], expected, atol=0.1)
    assert edges(box) == pytest.approx([*expected.min(axis=0), *expected.max(axis=0)], abs=0.1)


def test_a_classifier_gets_the_photo_s_centre(tmp_path):
    about = {"task": "classify", "stride": "1", "imgsz": "[16, 16]", "names": str(dict(enumerate("abcd")))}
    loaded, photo = Loaded(downloads.onnx_file(tmp_path / "m.onnx", metadata=about)), pixels(1, 16, 48)
    best, expected = (
        loaded.predict(encoded(photo))["classes"][0],
        downloads.onnx_scores(photo[:, 16:32] / 255),
    )
    assert (best["label"], best["score"]) == (
        "abcd"[expected.argmax()],
        pytest.approx(expected.max(), abs=1e-5),
    )


@pytest.mark.parametrize(
    ("layout", "stated"),
    [("end2end", "yolov8"), ("end2end", "yolov5"), ("yolov8", "end2end"), ("yolov5", "yolov8")],
)
@pytest.mark.parametrize("about", [(), None], ids=["metadata", "none"])
@pytest.mark.parametrize("form", FORMS)
def test_a_stated_layout_that_does_not_fit_fails_and_names_the_one_that_does(
    tmp_path, form, about, layout, stated
):
    settings = f"image: {{scale: 0..1}}\noutput: {{layout: {stated}}}"
    message = refusal(yolo.write(tmp_path, form, layout, settings=settings, about=about))
    assert f"can't be read as `{stated}`" in message and f"`output: {{layout: {layout}}}`" in message


@pytest.mark.parametrize("change", [{"task": "detect"}, {"names": {0: "a"}}])
def test_so_does_metadata_that_does_not_fit(tmp_path, change):
    assert "don't fit `task:" in refusal(yolo.write(tmp_path, "onnx", task="pose", about=change))


def test_with_no_metadata_it_is_still_padded_and_extra_values_are_no_scores(tmp_path):
    settings = f"image: {{scale: 0..1}}\noutput: {{labels: {yolo.NAMES}, layout: yolov8%s}}"
    loaded = Loaded(yolo.write(tmp_path, "onnx", task="segment", settings=settings % "", about=None))
    assert "mask" in only_box(loaded, WIDE) and loaded.recipe.resize == "pad"
    assert "task: pose" in refusal(
        yolo.write(tmp_path, "onnx", task="pose", settings=settings % "", about=None)
    )
    models.write(tmp_path / "model.yaml", settings % ", task: pose")
    assert len(only_box(Loaded(tmp_path), WIDE)["landmarks"]) == 2


@pytest.mark.parametrize("settings", ["image: {resize: stretch}", "output: {kind: raw}", "module: hooks.py"])
def test_it_is_not_padded_for_a_user_who_says_so_or_maps_the_boxes_back_alone(tmp_path, settings):
    models.write(tmp_path / "hooks.py", "def postprocess(outputs): return 1")
    table = Loaded(yolo.write(tmp_path, "onnx", settings=settings)).raw(encoded(WIDE))
    assert table[2:4, 7] == pytest.approx([16, 32], abs=0.1)


def test_labels_may_rename_the_classes_but_not_reorder_or_miscount_them(tmp_path):
    models.write(yolo.write(tmp_path, "onnx") / "labels.txt", "Blatt\nBeere\nnein")
    assert Loaded(tmp_path).predict(encoded(WIDE))["boxes"][0]["label"] == "Beere"
    models.write(tmp_path / "labels.txt", "Berry\nLeaf\nNo")
    assert "names class 0 'Berry', but the model's metadata names it 'leaf'" in refusal(tmp_path)
    models.write(tmp_path / "labels.txt", "leaf\nberry")
    assert "has 2 labels" in refusal(tmp_path)


def test_its_own_names_beat_a_stray_file_unless_they_are_only_numbers(tmp_path):
    models.write(tmp_path / "classes.txt", "x\ny\nz")
    loaded = Loaded(yolo.write(tmp_path, "onnx"))
    assert only_box(loaded, WIDE) and "and not classes.txt" in loaded.said
    numbered = Loaded(yolo.write(tmp_path, "onnx", about={"names": ["class0", "class1", "class2"]}))
    assert numbered.predict(encoded(WIDE))["boxes"][0]["label"] == "y"


@pytest.mark.parametrize("about", [(), None], ids=["metadata", "none"])
@pytest.mark.parametrize(("image", "color"), [("resize: pad", "#727272"), ("background: white", "white")])
def test_the_padding_s_colour(tmp_path, about, image, color):
    folder = yolo.write(tmp_path, "onnx", "end2end", "segment", f"image: {{scale: 0..1, {image}}}", about)
    assert (Loaded(folder).recipe.resize, Loaded(folder).recipe.pad_color) == ("pad", color)
