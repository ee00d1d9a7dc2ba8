"""Outputs that could pass for something else get the right answer, or none."""

import base64

import keras
import numpy as np
import pytest
import tensorflow as tf

from deployments.contract.errors import TagserveError
from tests.deployments.prepare.test_readouts import always, colour, load
from tests.support import downloads, models
from tests.support.echo import Echo
from tests.support.images import encoded, opened, pixels, png
from tests.support.inprocess import Loaded

NAMES = ["ant", "bee", "cat", "dog"]
LABELLED = f"output: {{labels: {NAMES}}}"
WEIGHTS = np.float32([[0, 2, -4, 9], [5, 0, 1, 3], [0, 1, 6, 4]])
FED = np.float32([pixels(1) / 255])
BLACK = encoded(np.zeros((16, 16, 3), np.uint8))


def logits(x):
    return colour(x) @ WEIGHTS


def by_label(prediction):
    return {each["label"]: each["score"] for each in prediction["classes"]}


def named(scores):
    return pytest.approx(dict(zip(NAMES, np.ravel(scores), strict=True)), abs=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * tf.nn.softmax(logits(x)) + 0.5 * tf.nn.softmax(2 * logits(x)),
        lambda x: tf.concat([tf.nn.softmax(logits(x))] * 2, 1) @ np.float32(np.vstack([np.eye(4) / 2] * 2)),
        lambda x: tf.exp(tf.nn.log_softmax(logits(x))),
        lambda x: tf.reduce_mean([tf.sigmoid(logits(x)), tf.sigmoid(-logits(x) / 2)], 0),
        lambda x: tf.maximum(tf.nn.softmax(logits(x)), tf.nn.softmax(-logits(x))),
        lambda x: keras.activations.hard_sigmoid(logits(x) - 4),
    ],
    ids=["mean", "stacked", "exp", "sigmoids", "maximum", "hard sigmoid"],
)
def test_chances_get_no_second_activation(tmp_path, function):
    assert by_label(load(tmp_path, function, LABELLED).predict(png(1))) == named(function(FED))


def test_nor_do_they_in_keras_or_tflite(tmp_path):
    image = keras.Input((16, 16, 3))
    members = [models.classifier(seed, activation="sigmoid")(image) for seed in (1, 2)]
    model = keras.Model(image, keras.layers.Average()(members))
    (tmp_path / "lite.tflite").write_bytes(downloads.tflite(model))
    for path in (models.save(model, tmp_path / "whole.keras"), tmp_path / "lite.tflite"):
        models.write(path.with_suffix(".yaml"), f"image: {{scale: 0..1}}\n{LABELLED}")
        assert by_label(Loaded(path).predict(png(1))) == named(model(FED))


def test_nor_does_a_mask(tmp_path):
    def blend(x):
        return (tf.sigmoid(x[..., :1] - 0.5) + tf.sigmoid(9 * (x[..., :1] - 0.5))) / 2

    mask = load(tmp_path, blend, "output: {kind: mask}").predict(png(1))["mask"]
    np.testing.assert_array_equal(opened(base64.b64decode(mask)), pixels(1)[..., 0] > 127)


def test_logits_that_happen_to_lie_between_0_and_1_get_theirs(tmp_path):
    def small(x):
        return tf.sigmoid(colour(x)) @ np.float32(abs(WEIGHTS) / 20)

    assert by_label(load(tmp_path, small, LABELLED).predict(png(1))) == named(tf.nn.softmax(small(FED)))


def test_what_is_neither_logits_nor_chances_is_asked_about(tmp_path):
    def percent(x):
        return 100 * tf.nn.softmax(logits(x))

    with pytest.raises(TagserveError, match="activation: none"):
        load(tmp_path, percent, LABELLED)
    stated = load(tmp_path, percent, f"output: {{labels: {NAMES}, activation: none}}")
    assert by_label(stated.predict(png(1)))["dog"] == pytest.approx(percent(FED)[0, 3].numpy(), 1e-4)


@pytest.mark.parametrize(
    "function", [lambda x: 255 * x, lambda x: 2 * x - 1, lambda x: x], ids=["0..255", "-1..1", "0..1"]
)
def test_an_image_s_range_is_the_one_that_its_values_have(tmp_path, function):
    image = load(tmp_path, function, "output: {kind: image}").predict(png(1))["image"]
    np.testing.assert_array_equal(opened(base64.b64decode(image)), pixels(1))


def test_an_image_of_no_usual_range_is_asked_about(tmp_path):
    with pytest.raises(TagserveError, match=r"Set `output\.scale`"):
        load(tmp_path, lambda x: 5 * x - 2, "output: {kind: image}")


def ranked(count=4, classes=lambda index: tf.gather(NAMES, index), before=tf.nn.softmax):
    def function(x):
        scores, index = tf.math.top_k(before(logits(x)), count)
        return {"scores": scores} | ({"classes": classes(index)} if classes else {})

    return function


@pytest.mark.parametrize(
    "function",
    [
        ranked(),
        ranked(classes=tf.identity),
        ranked(classes=lambda index: tf.cast(index, tf.float32)),
        ranked(before=tf.identity),
        lambda x: {"scores": tf.sort(tf.nn.softmax(logits(x))), "classes": tf.argsort(logits(x))},
        lambda x: {"all": tf.nn.softmax(logits(x))} | ranked()(x),
        lambda x: {"all": tf.nn.softmax(logits(x)), "best": tf.math.top_k(logits(x), 4)[1]},
    ],
    ids=["names", "numbers", "floats", "logits", "ascending", "beside unsorted", "only classes sorted"],
)
def test_sorted_scores_get_the_classes_beside_them(tmp_path, function):
    prediction = load(tmp_path, function, LABELLED).predict(png(1))
    assert by_label(prediction) == named(tf.nn.softmax(logits(FED)))
    assert all(NAMES[each["index"]] == each["label"] for each in prediction["classes"])


@pytest.mark.parametrize(
    ("function", "settings", "says"),
    [
        (ranked(classes=None), LABELLED, "sorted"),
        (lambda x: tf.nn.softmax(tf.math.top_k(logits(x), 4)[0]), LABELLED, "sorted"),
        (ranked(classes=None), "output: {kind: classes}", "no output says which class"),
        (ranked(), "output: {kind: classes}", "not in `output.labels`"),
        (ranked(), "output: {labels: [a, b, c, d]}", "not in `output.labels`"),
        (ranked(2, tf.identity), "output: {kind: classes}", "each of the classes"),
        (ranked(3), LABELLED, "only the best 3"),
        (
            lambda x: {
                "score": tf.reduce_max(tf.nn.softmax(colour(x)[:, :2]), 1),
                "class": tf.argmax(colour(x)[:, :2], 1),
            },
            "output: {labels: [no, yes]}",
            "only the best 1",
        ),
    ],
)
def test_sorted_scores_that_can_t_be_placed_are_refused(tmp_path, function, settings, says):
    with pytest.raises(TagserveError, match=says):
        load(tmp_path, function, settings)


def test_with_no_labels_sorted_scores_stay_as_they_are(tmp_path):
    assert load(tmp_path, ranked()).predict(png(1))["outputs"]["classes"][0] == b"dog"


def nan_if_black(x):
    return 0 / tf.reduce_sum(x)


def spoilt(*keys, **arrays):
    return lambda x: {
        key: each + (nan_if_black(x) if key in keys else 0) for key, each in always(**arrays)(x).items()
    }


DETECTED = {"boxes": [[3, 3, 9, 9]], "scores": [0.9], "marks": [[4, 5]]}


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (lambda x: tf.nn.softmax(x + nan_if_black(x)), "{}"),
        (lambda x: tf.sigmoid(x[..., :1] + nan_if_black(x)), "{}"),
        (lambda x: x + nan_if_black(x), "{}"),
        (lambda x: x + 1e-9 / tf.reduce_sum(x), "{kind: image}"),
        (lambda x: tf.sigmoid(x[..., :1] + nan_if_black(x)), "{layout: db}"),
        (lambda x: x[:, 0] + nan_if_black(x), "{alphabet: ab}"),
        *((spoilt(key, **DETECTED), "{kind: boxes, landmarks: marks}") for key in DETECTED),
        (spoilt("y", y=np.tile([[8], [8], [6], [6], [0.9]], 9)), "{layout: yolov8}"),
    ],
    ids=["mask", "binary mask", "image", "infinite", "lines", "text", *DETECTED, "yolo"],
)
def test_an_answer_read_out_of_nan_is_that_image_s_error(tmp_path, function, output):
    loaded = load(tmp_path, function, f"output: {output}", (1, 16, 16, 3))
    bad, good = loaded.together([loaded.item(BLACK), loaded.item(png(1))])
    assert bad.code == "model_error" and "NaN" in bad.message
    assert good.predictions == [loaded.predict(png(1))]
    assert not all(np.isfinite(each).all() for each in loaded.predict(BLACK, raw=True)["outputs"].values())


@pytest.mark.parametrize(
    ("function", "returned"),
    [
        (lambda x: colour(x) + nan_if_black(x), "outputs['y'].argmax()"),
        (lambda x: {"y": colour(x) + nan_if_black(x), "z": colour(x)}, "outputs['y'][0]"),
    ],
)
def test_so_is_a_hook_s(tmp_path, function, returned):
    hook = {"hooks.py": f"def postprocess(outputs): return {returned}"}
    with pytest.raises(TagserveError, match="NaN"):
        load(tmp_path, function, "module: hooks.py", **hook).predict(BLACK)


def test_so_is_triton_s_classification_of_nan():
    tensor = '{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, NaN]}'
    asked = f'{{"inputs": [{tensor}], "outputs": [{{"name": "x", "parameters": {{"classification": 1}}}}]}}'
    status, _, body = Echo().post("/v2/models/float32/infer", asked.encode())
    assert status == 500 and b"no best class" in body


def test_nan_in_rows_that_only_pad_is_not_read(tmp_path):
    padded = always(
        detection_boxes=[[0, 0, 1, 1], [np.nan] * 4], detection_scores=[0.9, np.nan], num_detections=1
    )
    assert len(load(tmp_path, padded, shape=(1, 16, 16, 3)).predict(png(1))["boxes"]) == 1


def test_a_tiny_box_near_the_corner_keeps_its_units(tmp_path):
    def box(x):  # which grows with the picture's brightness
        return {"box": np.float32([[[0, 0, 1, 1]]]) * (1.5 + 12 * tf.reduce_mean(x))}

    (found,) = load(tmp_path, box, "output: {kind: boxes}", (1, 16, 16, 3)).predict(BLACK)["boxes"]
    assert list(found.values()) == [0, 0, 1.5, 1.5]


@pytest.mark.parametrize("box", [[0, 0, 0, 0], [-1, -1, -1, -1], [0, 0, 3, 3]])
def test_units_that_no_probe_shows_are_asked_for(tmp_path, box):
    with pytest.raises(TagserveError, match="box_units: pixels"):
        load(tmp_path, always(box=[box]), "output: {kind: boxes}")
    assert load(tmp_path, always(box=[box]), "output: {box_units: pixels}").predict(png(1))["boxes"]


def test_pixels_from_a_model_that_seemed_to_give_fractions_are_an_error(tmp_path):
    def box(x):
        return {"box": np.float32([[[0, 0, 1, 1]]]) * tf.where(tf.reduce_sum(x) > 0, 1.0, 12.0)}

    with pytest.raises(TagserveError, match="box_units: pixels"):
        load(tmp_path, box, "output: {kind: boxes}", (1, 16, 16, 3)).predict(BLACK)
