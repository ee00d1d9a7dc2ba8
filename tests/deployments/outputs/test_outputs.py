"""How outputs become predictions."""

import base64

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.support import models
from tests.support.images import encoded, opened, pixels, png
from tests.support.inprocess import Loaded, refusal


def fixed(folder, settings="", last=tf.identity, **outputs):
    """A model that gives these outputs for every image."""

    def network(x):
        nothing = 0 * tf.reduce_mean(x, [1, 2, 3])
        return {
            name: last(tf.reshape(nothing, [-1] + [1] * np.ndim(value)) + np.float32(value))
            for name, value in outputs.items()
        }

    return models.export(folder, network, settings, x=[None, 20, 20, 3])


def classes(path, **options):
    found = Loaded(path).predict(png(0), **options)["classes"]
    return [(each["index"], each["label"], round(each["score"], 3)) for each in found]


@pytest.mark.parametrize(
    ("settings", "last", "values", "expected"),
    [
        ("", tf.nn.softmax, np.log([1, 7, 2]), [(1, "1", 0.7), (2, "2", 0.2), (0, "0", 0.1)]),
        ("output: {activation: softmax}", tf.nn.softmax, np.log([1, 3]), [(1, "1", 0.75), (0, "0", 0.25)]),
        ("output: {labels: [no, yes]}", tf.identity, np.log([1, 3]), [(1, "yes", 0.75), (0, "no", 0.25)]),
        ("output: {labels: [cat, dog]}", tf.sigmoid, np.log([0.25]), [(0, "cat", 0.8), (1, "dog", 0.2)]),
        ("output: {labels: [cat, dog]}", tf.identity, np.log([4]), [(1, "dog", 0.8), (0, "cat", 0.2)]),
        ("output: {threshold: 0.5}", tf.sigmoid, np.log([3, 0.25, 4]), [(2, "2", 0.8), (0, "0", 0.75)]),
        ("output: {activation: sigmoid}", tf.identity, np.log([3, 4]), [(1, "1", 0.8), (0, "0", 0.75)]),
    ],
    ids=["softmax", "not twice", "logits", "one sigmoid", "one logit", "multi-label", "multi-label logits"],
)
def test_classes(tmp_path, settings, last, values, expected):
    assert classes(fixed(tmp_path, settings, last, y=values)) == expected


@pytest.mark.parametrize("outputs", [{"age": [31.5]}, {"embedding": [0.2, 0.3, 0.5]}])
def test_linear_outputs_are_not_classes(tmp_path, outputs):
    got = Loaded(fixed(tmp_path, **outputs)).predict(png(0))["outputs"]
    assert {name: pytest.approx(value.tolist()) for name, value in got.items()} == outputs


def test_labels_keep_their_order_and_are_counted(tmp_path):
    path = fixed(tmp_path, last=tf.nn.softmax, y=np.log([1, 1, 6, 2]))
    models.write(tmp_path / "labels.txt", "0\n1\n10\n2\n")
    assert classes(path, top_k=2) == [(2, "10", 0.6), (3, "2", 0.2)]
    models.write(tmp_path / "labels.txt", "a\nb\nc\n")
    assert "labels.txt has 3 labels" in (message := refusal(path)) and "4 classes" in message


@pytest.mark.parametrize(
    ("settings", "steps", "text"),
    [
        ("alphabet: '012'", [0, 0, 3, 0, 1, 1, 3, 3, 2], "0012"),
        ("alphabet: 012, blank: 0", [1, 0, 1, 2, 2, 3], "0012"),
        ("alphabet: '-xyz', blank: 0", [1, 0, 3, 3], "xz"),
        ("alphabet: [ch, ß, ' ']", [0, 2, 1], "ch ß"),
    ],
)
def test_ctc_text(tmp_path, settings, steps, text):
    assert Loaded(fixed(tmp_path, f"output: {{{settings}}}", y=np.eye(4)[steps] - 0.5)).predict(png(0)) == {
        "text": text,
        "confidence": pytest.approx(np.e / (np.e + 3)),
    }


@pytest.mark.parametrize("alphabet", ["ab", "abcd"])
def test_an_alphabet_is_checked_against_the_model(tmp_path, alphabet):
    assert "model has 4 classes" in refusal(fixed(tmp_path, f"output: {{alphabet: {alphabet}}}", y=np.eye(4)))


@pytest.mark.parametrize(
    ("settings", "box", "expected"),
    [
        ("output: {kind: boxes}", [0.25, 0.5, 0.75, 1], [100, 25, 200, 75]),
        ("output: {box_format: xyxy}", [10, 5, 20, 15], [100, 25, 200, 75]),
        ("output: {box_format: xywh}", [10, 5, 10, 10], [100, 25, 200, 75]),
        ("output: {box_format: cxcywh}", [0.75, 0.5, 0.5, 0.5], [100, 25, 200, 75]),
        ("output: {box_format: xyxy}\nimage: {resize: crop}", [0, 0, 10, 20], [50, 0, 100, 100]),
        ("output: {box_format: xyxy}\nimage: {resize: pad}", [0, 5, 10, 10], [0, 0, 100, 50]),
    ],
)
def test_boxes_are_in_the_pixels_of_the_upright_original(tmp_path, settings, box, expected):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(pixels(0, 200, 100), "JPEG", exif=exif)
    (got,) = Loaded(fixed(tmp_path, settings, box=[box])).predict(sideways)["boxes"]
    assert list(got.values()) == expected


def test_an_object_detection_export_needs_only_its_label_map(tmp_path):
    path = fixed(
        tmp_path,
        "output: {labels: map.pbtxt}",
        detection_boxes=[[0, 0, 0.5, 0.5], [0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0]],
        detection_scores=[0.75, 0.875, 0.1, 1],
        detection_classes=[17, 1, 1, 1],
        num_detections=3,
    )
    models.write(
        tmp_path / "map.pbtxt",
        "item {\n name: '/m/x'\n id: 1\n display_name: 'person'\n}\nitem { id: 17 name: \"cat\" }",
    )
    boxes = Loaded(path).predict(png(0, 40, 60))["boxes"]
    assert [(box["label"], box["score"], box["x2"], box["y2"]) for box in boxes] == [
        ("person", 0.875, 60, 40),
        ("cat", 0.75, 30, 20),
    ]


@pytest.mark.parametrize("resize", ["stretch", "pad"])
def test_a_mask_lies_over_the_original(tmp_path, resize):
    settings = f"image: {{resize: {resize}, filter: nearest}}"
    path = models.export(tmp_path, lambda x: {"y": tf.nn.softmax(x)}, settings, x=[None, 20, 20, 3])
    numbers = np.kron([[1, 2], [0, 1]], np.ones((20, 40), int))
    mask = Loaded(path).predict(np.eye(3, dtype=np.uint8)[numbers] * 255)["mask"]
    np.testing.assert_array_equal(opened(base64.b64decode(mask)), numbers)


def test_a_binary_mask_uses_its_threshold(tmp_path):
    path = fixed(
        tmp_path, "output: {kind: mask, threshold: 0.7}", tf.sigmoid, y=np.tile([[[0.5]], [[2]]], (10, 20, 1))
    )
    mask = opened(base64.b64decode(Loaded(path).predict(png(0, 20, 20))["mask"]))
    assert np.asarray(mask)[:4, 0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("shape", "image"), [([None, 9, 7, 3], "scale: -1..1, color: bgr"), ([None, 3, 9, 7], "scale: 0..1")]
)
def test_an_image_comes_back_as_png(tmp_path, shape, image):
    got = Loaded(models.echo(tmp_path, shape, f"output: {{kind: image}}\nimage: {{{image}}}")).predict(
        png(4, 9, 7)
    )
    np.testing.assert_array_equal(opened(base64.b64decode(got["image"])), pixels(4, 9, 7))


def test_examples_must_hold(tmp_path):
    path = fixed(tmp_path, "output: {labels: [cat, dog]}\nexamples: {a.png: dog}", y=[0, 1])
    assert "no file 'a.png'" in refusal(path)
    (tmp_path / "a.png").write_bytes(png(0))
    Loaded(path)
    models.write(tmp_path / "model.yaml", "output: {labels: [cat, dog]}\nexamples: {a.png: cat}")
    assert "a.png should give 'cat', but gives 'dog'" in refusal(path)
