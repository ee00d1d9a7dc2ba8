"""Which kind of answer a model gives, and what is said when that is only likely."""

import base64

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from deployments.contract.errors import TagserveError
from tests.support import models
from tests.support.images import encoded, opened, pixels, png
from tests.support.inprocess import Loaded, refusal

SCALE = "image: {scale: 0..1}\n"


def load(folder, function, settings="", shape=(None, 16, 16, 3), **files):
    def named(x):
        return result if isinstance(result := function(x), dict) else {"y": result}

    models.export(folder, named, SCALE + settings, x=list(shape))
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return Loaded(folder)


def always(**arrays):
    return lambda x: {
        name: tf.constant(np.float32(each))[None] + 0 * tf.reduce_sum(x) for name, each in arrays.items()
    }


def picture(prediction, key):
    return np.asarray(opened(base64.b64decode(prediction[key])))


def colour(x):
    return tf.reduce_mean(x, [1, 2])


@pytest.mark.parametrize(
    ("function", "field", "expected"),
    [
        (lambda x: tf.sigmoid(x[..., :1] - 0.5), "mask", pixels(1)[..., 0] > 127),
        (lambda x: tf.argmax(x, -1), "mask", pixels(1).argmax(-1)),
        (lambda x: tf.concat([x, x * 0 - 1], -1), "mask", pixels(1).argmax(-1)),
        (lambda x: tf.nn.relu(x[..., :1]), "mask", pixels(1)[..., 0] > 127),
        (lambda x: 1 - x, "image", 255 - pixels(1)),
    ],
    ids=["sigmoid", "argmax", "logits", "relu", "image"],
)
def test_a_likely_kind_is_answered_alone_and_raw_gives_the_outputs(tmp_path, function, field, expected):
    loaded = load(tmp_path, function)
    prediction = loaded.predict(png(1))
    np.testing.assert_array_equal(picture(prediction, field), expected)
    np.testing.assert_allclose(loaded.raw(png(1)), function(np.float32([pixels(1) / 255]))[0], atol=1e-6)
    assert f"kind: {field}" in loaded.said and not loaded.warnings
    named = load(tmp_path, function, f"output: {{kind: {field}}}")
    assert named.predict(png(1)) == prediction and "kind" not in named.said
    assert list(load(tmp_path, function, "output: {kind: raw}").predict(png(1))) == ["outputs"]


def test_a_map_of_features_is_no_mask(tmp_path):
    assert list(load(tmp_path, lambda x: tf.tile(x[:, ::2, ::2], [1, 1, 1, 4])).predict(png(1))) == [
        "outputs"
    ]


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: tf.nn.relu(colour(x)), "relu"),
        (lambda x: tf.tanh(colour(x)), "tanh"),
        (lambda x: tf.math.l2_normalize(colour(x), -1), "unit length"),
        (lambda x: {"bbox": tf.sigmoid(colour(x))}, "'bbox'"),
    ],
)
def test_labels_that_fit_make_no_classes_of_what_is_something_else(tmp_path, function, why):
    loaded = load(tmp_path, function, **{"labels.txt": "a\nb\nc"})
    assert list(loaded.predict(png(1))) == ["outputs"] and why in loaded.said and "output.kind" in loaded.said
    assert len(load(tmp_path, function, "output: {kind: classes}").predict(png(1))["classes"]) == 3
    models.write(tmp_path / "model.yaml", "output: {labels: [a, b, c]}")  # which asks for classes
    assert why in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class_indices.json", '{"b": 1, "a": 0, "c": 2}'),
        ("classes.txt", "\ufeffa\r\nb\r\nc\r\n"),
        ("voc_labels.txt", "0 a\n1 b\n2 c"),
        ("vocab.txt", "a\nb\nc"),
        ("metadata.json", '{"labels": ["a", "b", "c"]}'),
    ],
)
def test_labels_under_other_names(tmp_path, name, text):
    blue = encoded(np.full((16, 16, 3), [0, 0, 255], np.uint8))
    prediction = load(tmp_path, lambda x: tf.nn.softmax(colour(x)), **{name: text}).predict(blue)
    assert list(prediction) == ["classes"] and prediction["classes"][0]["label"] == "c"
    from_logits = load(tmp_path, colour).predict(blue)
    assert from_logits["classes"][0]["label"] == "c" and list(from_logits) == ["classes"]


@pytest.mark.parametrize("name", ["mailbox", "landmark_logits", "features"])
def test_a_name_that_only_resembles_something_else_keeps_its_classes(tmp_path, name):
    assert list(load(tmp_path, lambda x: {name: tf.sigmoid(colour(x))}).predict(png(1))) == ["classes"]


def test_of_two_labels_files_the_one_that_counts_is_named(tmp_path):
    files = {"classes.txt": "a\nb\nc", "class_indices.json": '{"c": 0, "b": 1, "a": 2}'}
    assert "from class_indices.json, and not classes.txt" in load(tmp_path, colour, **files).said


def test_found_labels_that_do_not_fit_stop_nothing_and_are_named(tmp_path):
    loaded = load(tmp_path, lambda x: tf.nn.softmax(colour(x)), **{"classes.txt": "a\nb"})
    assert len(loaded.predict(png(1))["classes"]) == 3
    assert "classes.txt is not used" in loaded.said and "3 classes" in loaded.said


def test_text_is_known_by_its_vocabulary_and_its_image_is_transposed(tmp_path):
    def reader(x):  # a stripe's brightness is its character's number; white is the blank
        return tf.nn.softmax(-3 * tf.abs(4 * x[:, ::4, 0] - tf.range(5.0)))

    line = np.tile(np.repeat(np.uint8([64, 255, 64, 128, 128, 191, 255, 255]), 4), (8, 1))
    loaded = load(tmp_path, reader, shape=(None, 32, 8, 1), **{"vocab.txt": "[UNK]\na\n \nb\n"})
    prediction = loaded.predict(encoded(line))
    chances = reader(np.float32(line.T[None, ..., None] / 255))[0].numpy().max(-1)
    assert prediction["text"] == "aa b" and "outputs" not in prediction
    assert prediction["confidence"] == pytest.approx(chances[[0, 2, 3, 5]].min(), abs=1e-5)
    (tmp_path / "vocab.txt").unlink()
    assert "output.alphabet" in " ".join(Loaded(tmp_path).manifest.notes)


# Two cats on one spot, a dog on the same spot, and a dog elsewhere: centre, size, and the two chances.
FOUND = np.array([[8, 8, 8, 8, 0.9, 0], [9, 8, 8, 8, 0.8, 0], [8, 8, 8, 8, 0, 0.7], [24, 24, 4, 8, 0.1, 0.6]])
KEPT = [("cat", 8, 4, 24, 12), ("dog", 8, 4, 24, 12), ("dog", 44, 20, 52, 28)]


def corners(prediction):
    return [tuple(box[key] for key in ("label", "x1", "y1", "x2", "y2")) for box in prediction["boxes"]]


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
@pytest.mark.parametrize("unit", [1, 32])
def test_yolo_s_layouts(tmp_path, layout, unit):
    rows = FOUND / [unit, unit, unit, unit, 1, 1]
    table = (
        np.pad(np.insert(rows, 4, 1, axis=1), ((0, 59), (0, 0)))
        if layout == "yolov5"
        else np.pad(rows, ((0, 17), (0, 0))).T
    )
    loaded = load(tmp_path, always(y=table), shape=(1, 32, 32, 3), **{"coco.names": "cat\ndog"})
    halved = [(label, x1 / 2, y1, x2 / 2, y2) for label, x1, y1, x2, y2 in KEPT]
    assert corners(loaded.predict(png(0, 32, 32))) == halved
    stated = load(tmp_path, always(y=table), f"output: {{layout: {layout}, nms: 0.9}}", (1, 64, 64, 3))
    assert len(stated.predict(png(0))["boxes"]) == 4


def test_anchors_lose_their_background_and_their_overlaps(tmp_path):
    boxes = np.tile([0, 0, 0.5, 0.5], (600, 1))
    boxes[:4] = np.hstack([FOUND[:, :2] - FOUND[:, 2:4] / 2, FOUND[:, :2] + FOUND[:, 2:4] / 2]) / 32
    chances = np.pad(FOUND[:, 4:], ((0, 596), (1, 0)))
    chances[:, 0] = 1 - chances.sum(axis=1).clip(0, 1)
    loaded = load(
        tmp_path,
        always(a=chances, b=boxes),
        shape=(1, 3, 32, 32),
        **{"voc-labels.txt": "BACKGROUND\ncat\ndog"},
    )
    assert corners(loaded.predict(png(0, 32, 64))) == KEPT and "box_format: xyxy" in loaded.said


@pytest.mark.parametrize(
    ("form", "points"),
    [("xyxy", [4, 5, 6, 7]), ("yxyx", [5, 4, 7, 6]), ("xxyy", [4, 6, 5, 7]), ("yyxx", [5, 7, 4, 6])],
)
def test_landmarks_are_in_the_photo_s_pixels(tmp_path, form, points):
    settings = f"output: {{kind: boxes, tensor: box, landmarks: marks, landmark_format: {form}}}"
    loaded = load(tmp_path, always(box=[[3, 3, 9, 9]], marks=[points]), settings, (1, 16, 16, 3))
    assert loaded.predict(png(0, 32, 48))["boxes"][0]["landmarks"] == [[12, 10], [18, 14]]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("image: {crop_fraction: 0.9}", "image.crop_fraction"),
        ("output: {blank: 0, scale: 0..1}", "output.blank, output.scale"),
        ("graph: {inputs: [x]}", "graph.inputs"),
        ("graph: {outputs: [dence]}", "no layer 'dence'"),
        ("output: {kind: classes, nms: 0.5}", "output.nms"),
    ],
)
def test_a_setting_that_would_change_answers_and_can_t_be_applied_fails(tmp_path, settings, named):
    assert named in refusal(models.save(models.classifier(), tmp_path / "m.keras", settings))


@pytest.mark.parametrize(
    ("function", "settings", "named"),
    [
        (colour, "graph: {inputs: [x]}", "graph.inputs"),
        (colour, "lambdas: {a: b}", "lambdas"),
        (lambda x: tf.sigmoid(colour(x)), "output: {activation: softmax}", "output.activation"),
        (tf.nn.softmax, "output: {threshold: 0.9}", "output.threshold"),
        (always(box=[[3, 3, 9, 9]]), "output: {kind: boxes, threshold: 0.9}", "output.threshold"),
        (
            always(y=[[8] * 9] * 2 + [[4] * 9] * 2 + [[0.9] * 9]),
            "output: {layout: yolov8, landmark_format: xxyy}",
            "landmark_format",
        ),
    ],
)
def test_so_does_one_that_a_saved_model_or_its_readout_can_t_use(tmp_path, function, settings, named):
    with pytest.raises(TagserveError, match=f"{named} can't be applied"):
        load(tmp_path, function, settings, (1, 16, 16, 3))


def test_a_setting_that_can_make_no_answer_wrong_is_only_named(tmp_path):
    assert "trust_code has no effect" in load(tmp_path, colour, "trust_code: true").said
    assert list(load(tmp_path, colour, "output: {kind: raw, threshold: 1}").predict(png(0))) == ["outputs"]


def test_a_model_that_answers_only_nan_does_not_serve(tmp_path):
    model = models.classifier(activation=None)
    model.set_weights([each * np.nan for each in model.get_weights()])
    assert "NaN" in refusal(models.save(model, tmp_path / "m.keras"))


def unet(shape, pool, up, channels=3, activation="softmax"):
    image = keras.Input(shape, name="image")
    joined = keras.layers.Concatenate()([image, up(8)(pool(8)(image))])
    return keras.Model(image, keras.layers.Dense(channels, activation)(joined))


@pytest.mark.parametrize("select", [False, True])
def test_a_model_whose_sides_must_divide_gets_a_size_that_does(tmp_path, select):
    model = unet((None, None, 3), keras.layers.MaxPooling2D, keras.layers.UpSampling2D)
    loaded = Loaded(models.save(model, tmp_path / "m.keras"), select)
    expected = np.asarray(model(pixels(1, 32, 48)[None] / 255))[0].argmax(-1)
    np.testing.assert_array_equal(picture(loaded.predict(png(1, 32, 48)), "mask"), expected)
    for size in ((30, 45), (3, 21)):
        assert picture(loaded.predict(png(1, *size)), "mask").shape == size


def test_an_image_also_comes_back_at_the_photo_s_size(tmp_path):
    model = unet((None, None, 3), keras.layers.MaxPooling2D, keras.layers.UpSampling2D, activation="sigmoid")
    loaded = Loaded(models.save(model, tmp_path / "m.keras"))
    assert picture(loaded.predict(png(1, 30, 45)), "image").shape == (30, 45, 3)


def test_a_volume_of_the_wrong_size_is_told_the_rule(tmp_path):
    model = unet((None, None, None, 1), keras.layers.MaxPooling3D, keras.layers.UpSampling3D)
    with pytest.raises(TagserveError, match=r"\[1, 8, 13, 8, 1\]. Send sides that divide by 8"):
        Loaded(models.save(model, tmp_path / "m.keras")).raw({"": np.ones((1, 8, 13, 8, 1))})


@pytest.mark.parametrize(("library", "name"), [(tf_keras, "m"), (tf_keras, "m.h5"), (keras, "m.keras")])
def test_a_training_model_is_served_without_its_labels_and_its_loss(tmp_path, library, name):
    class CTCLayer(library.layers.Layer):
        def call(self, truth, scores):
            self.add_loss(tf.reduce_sum(truth) * tf.reduce_sum(scores))
            return scores

    image, label = library.Input((32, 8, 1), name="image"), library.Input((None,), name="label")
    scores = library.layers.Dense(4, "softmax")(library.layers.Reshape((8, 32))(image))
    models.save(library.Model([image, label], CTCLayer()(label, scores)), tmp_path / "ocr/1" / name)
    models.write(tmp_path / "ocr/model.yaml", SCALE + "output: {alphabet: abc}")
    line = pixels(1, 8, 32)[..., 0]
    best = np.asarray(library.Model(image, scores)(line.T[None, ..., None] / 255))[0].argmax(-1)
    text = "".join("abc"[each] for each in best[np.diff(best, prepend=-1) != 0] if each != 3)
    assert Loaded(tmp_path / "ocr").predict(encoded(line))["text"] == text


def test_an_input_named_as_labels_that_changes_the_answer_is_asked_for(tmp_path):
    models.export(tmp_path, lambda x, label: {"y": colour(x) + label}, x=[None, 16, 16, 3], label=[None, 1])
    assert Loaded(tmp_path).recipe.others == ("label",)
