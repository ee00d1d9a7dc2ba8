"""Every readout is checked against the model's real outputs, and labels get the model's own numbers."""

import numpy as np
import pytest
import tensorflow as tf

from deployments.contract.errors import LoadError, TagserveError
from tests.deployments.prepare.test_downloads import detector
from tests.deployments.prepare.test_readouts import always, colour, load
from tests.support import models
from tests.support.images import encoded, png
from tests.support.inprocess import Loaded, refusal

ONE = (1, 16, 16, 3)
FOUND = {"boxes": [[3, 3, 9, 9], [8, 9, 12, 14]], "scores": [0.9, 0.6], "classes": [1, 0]}


@pytest.mark.parametrize(
    ("change", "output", "message"),
    [
        ({"scores": [1.6, -3]}, "", "scores run from -3 to 1.6.*`output: {activation: sigmoid}`"),
        ({"classes": [0.5, 1]}, "", "class 0.5, which is no whole number"),
        ({"classes": [-4, 1]}, "", "class -4, which is no whole number of 0 or more"),
        ({"classes": [7, 1]}, "labels: [a, b]", "has 2 labels.*class numbers up to 7"),
        ({"boxes": [[9, 9, 4, 4], [8, 7, 2, 3]]}, "", "no positive width.*`output: {box_format: xywh}` or"),
        ({"scores": [[0.9, 0, 0]] * 2}, "labels: [a, b, c, d, e]", "has 5 labels.*has 3 classes"),
    ],
)
def test_boxes_that_can_t_be_true_fail_the_version(tmp_path, change, output, message):
    with pytest.raises(LoadError, match=message):
        load(tmp_path, always(**FOUND | change), f"output: {{kind: boxes, {output}}}", ONE)


def test_corners_are_not_taken_for_sizes(tmp_path):
    low = np.random.default_rng(0).uniform(0, 12, (200, 2))
    with pytest.raises(LoadError, match=r"two corners.*box_format: xyxy"):
        load(tmp_path, always(boxes=np.hstack([low, low + 2])), "output: {box_format: cxcywh}", ONE)


def test_scores_that_are_no_chances_are_kept_where_the_settings_ask_for_them(tmp_path):
    loaded = load(
        tmp_path, always(**FOUND | {"scores": [90, 60]}), "output: {kind: boxes, activation: none}", ONE
    )
    assert [box["score"] for box in loaded.predict(png(0))["boxes"]] == [90, 60]


def test_a_score_that_no_probe_showed_is_that_image_s_error(tmp_path):
    def function(x):
        is_marked = tf.reduce_all(tf.abs(255 * x - [1, 2, 3]) < 0.1)
        return always(**FOUND)(x) | {"scores": tf.where(is_marked, [[7.0, 0]], [[0.9, 0.6]])}

    loaded = load(tmp_path, function, "output: {kind: boxes}", ONE)
    marked = encoded(np.full(ONE[1:], [1, 2, 3], np.uint8))
    bad, good = loaded.together([loaded.item(marked), loaded.item(png(1))])
    assert isinstance(bad, TagserveError) and bad.code == "model_error" and "not from 0 to 1" in bad.message
    assert len(good.predictions[0]["boxes"]) == 2


def test_a_stated_kind_that_does_not_fit_names_the_one_that_does(tmp_path):
    with pytest.raises(LoadError, match=r"can't be read as `mask`.*`output: {kind: classes}`"):
        load(tmp_path, lambda x: tf.nn.softmax(colour(x)), "output: {kind: mask}")


LABELS = {
    "label_map.pbtxt": "item { id: 1 name: 'cat' }\nitem { id: 2 name: 'dog' }",
    "labels.txt": "cat\ndog",
    "labelmap.txt": "???\ncat\ndog",
    "classes.txt": "1: cat\n2: dog",
    "labels.csv": "id,name\n0,cat\n1,dog",
}


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.parametrize("form", ["tflite", "saved"])
def test_the_object_detection_api_s_second_class_is_the_dog_in_either_export(tmp_path, form, name):
    if form == "tflite":
        (tmp_path / "detect.tflite").write_bytes(detector())
    else:
        found = {"boxes": [[0, 0, 0.5, 0.5]], "scores": [0.8], "classes": [2]}
        models.export(
            tmp_path, always(**{f"detection_{key}": each for key, each in found.items()}), x=list(ONE)
        )
    models.write(tmp_path / name, LABELS[name])
    assert [box["label"] for box in Loaded(tmp_path).predict(png(0))["boxes"]] == ["dog"]


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        ([0, 0.8, 0.1], "cat\ndog", "cat"),
        ([0, 0.8, 0.1], "Hintergrund\ncat\ndog", "cat"),
        ([0.8, 0.1, 0], "none\ncat\ndog", "none"),
        (None, "none\ncat\ndog", "cat"),
    ],
)
def test_its_saved_models_may_or_may_not_score_the_background(tmp_path, scores, labels, expected):
    found = {"boxes": [[0, 0, 0.5, 0.5]], "scores": [0.8], "classes": [1]}
    found |= {"multiclass_scores": [scores]} if scores else {}
    function = always(**{f"detection_{key}": each for key, each in found.items()})
    (box,) = load(tmp_path, function, "", ONE, **{"labels.txt": labels}).predict(png(0))["boxes"]
    assert box["label"] == expected


def test_numbers_in_the_settings_stand_where_the_count_of_classes_is_unknown(tmp_path):
    function = always(detection_boxes=[[0, 0, 0.5, 0.5]], detection_scores=[0.8], detection_classes=[1])
    loaded = load(tmp_path, function, "output: {labels: {0: cat, 1: dog}}", ONE)
    assert loaded.predict(png(0))["boxes"][0]["label"] == "dog"


def test_padding_and_ignored_pixels_pass(tmp_path):
    padded = always(**FOUND | {"scores": [0.9, -1], "classes": [1, -1]})
    assert len(load(tmp_path, padded, "output: {kind: boxes}", ONE).predict(png(0))["boxes"]) == 1
    mask = load(tmp_path, lambda x: tf.where(x[..., 0] > 0.5, 255, 1), "output: {kind: mask, labels: [a, b]}")
    assert list(mask.predict(png(0))) == ["mask"]


def test_labels_that_fit_neither_count_are_refused(tmp_path):
    (tmp_path / "detect.tflite").write_bytes(detector())
    models.write(tmp_path / "labels.txt", "cat\ndog\ncow")
    assert "has 3 labels (from 'cat' to 'cow'), but the model has 2 classes" in refusal(tmp_path)
