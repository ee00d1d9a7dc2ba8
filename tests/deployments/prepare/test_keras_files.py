"""Keras files of every generation load by their content, or are refused with cause and next step."""

import base64
import json
import marshal
import re
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from deployments.prepare.formats.keras.arithmetic import read_arithmetic
from tests.support import bytecode, models
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded, refusal
from tests.support.training_code import GENERATOR, notebook


def assert_answers_as(path, model):
    loaded = Loaded(path)
    batch = np.float32([pixels(1), pixels(2)]) / 255
    np.testing.assert_allclose(loaded.raw({"": batch}), model(batch, training=False), atol=1e-5)
    return loaded


def edit_config(path, edit):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, edit(data.decode()) if name == "config.json" else data)
        return
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = edit(file.attrs["model_config"])


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize(
    ("saved_as", "found_as"), [("h5", "h5"), ("keras", "keras"), ("h5", "keras"), ("keras", "bin")]
)
def test_each_file_is_opened_by_the_keras_that_wrote_it_whatever_its_name(
    tmp_path, library, saved_as, found_as
):
    model = models.classifier(library=library)
    path = models.save(model, tmp_path / f"saved.{saved_as}").rename(tmp_path / f"m.{found_as}")
    assert assert_answers_as(path, model).manifest.saved_by.startswith(
        "Keras 3" if library is keras else "Keras 2"
    )


def test_a_teachable_machine_export_loads_with_its_recipe_and_labels(tmp_path):
    layers = tf_keras.layers
    features = tf_keras.Sequential([layers.DepthwiseConv2D(3, input_shape=(16, 16, 3)), layers.Flatten()])
    head = tf_keras.Sequential(
        [
            layers.Dense(5, "relu", name="dense_Dense1", input_shape=(588,)),
            layers.Dense(2, "softmax", name="dense_Dense2"),
        ]
    )
    model = tf_keras.Sequential([features, head])
    path = models.save(model, tmp_path / "pets/keras_model.h5")
    edit_config(path, lambda text: text.replace('"depth_multiplier"', '"groups": 1, "depth_multiplier"'))
    models.write(tmp_path / "pets/labels.txt", "0 cat\n1 dog\n")

    loaded = assert_answers_as(tmp_path / "pets", model)
    assert (loaded.recipe.scale, loaded.recipe.resize, loaded.warnings) == ("-1..1", "crop", "")
    assert {each["label"] for each in loaded.predict(png(0))["classes"]} == {"cat", "dog"}


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_backbone_nested_in_a_sequential_model(tmp_path, suffix):
    model = keras.Sequential([models.classifier(activation=None), keras.layers.Dense(2)])
    model(np.zeros((1, 16, 16, 3)))
    assert_answers_as(models.save(model, tmp_path / f"m.{suffix}"), model)


def test_a_model_that_keras_rebuilds_wrongly_names_the_layer_and_the_version(tmp_path):
    model = keras.Sequential(
        [keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(2, name="head")]
    )
    path = models.save(model, tmp_path / "m.h5")
    edit_config(
        path,
        lambda text: (
            text.replace('"class_name": "Dense"', '"class_name": "Conv2D"')
            .replace('"units": 2', '"filters": 2, "kernel_size": 1')
            .replace(', "quantization_config": null', "")
        ),
    )
    message = refusal(path)
    assert all(part in message for part in ("head", keras.__version__, "model.export()"))


def test_a_keras_2_13_archive_from_windows(tmp_path):
    model = models.classifier(library=tf_keras, first=[tf_keras.layers.Conv2D(3, 1) for _ in range(6)])
    models.as_keras_2_13_on_windows(path := models.save(model, tmp_path / "m.keras"))
    assert_answers_as(path, model)


@pytest.mark.parametrize(
    ("library", "suffix"), [(keras, "keras"), (tf_keras, "keras"), (keras, "h5"), (tf_keras, "h5")]
)
def test_missing_weights_never_serve(tmp_path, library, suffix):
    path = models.save(models.classifier(library=library), tmp_path / f"m.{suffix}")
    weights = path
    if suffix == "keras":
        shutil.unpack_archive(path, tmp_path / ".parts", "zip")
        weights = tmp_path / ".parts/model.weights.h5"
    with h5py.File(weights, "r+") as file:
        group = file["layers" if suffix == "keras" else "model_weights"]
        del group[next(name for name in group if name.startswith("dense"))]
    if suffix == "keras":
        shutil.move(shutil.make_archive(tmp_path / ".m", "zip", tmp_path / ".parts"), path)
    assert path.name in refusal(path)


@pytest.mark.parametrize(
    ("library", "name"), [(keras, "m.weights.h5"), (tf_keras, "m.h5"), (tf_keras, "m.ckpt")]
)
def test_architecture_json_with_a_weights_file(tmp_path, library, name):
    model = models.classifier(library=library)
    models.write(tmp_path / "m.json", model.to_json())
    model.save_weights(str(tmp_path / name))
    assert_answers_as(tmp_path / "m.json", model)


def test_half_of_a_pair_says_what_is_missing(tmp_path):
    model = models.classifier()
    model.save_weights(tmp_path / "alone.weights.h5")
    assert "weights but no architecture" in refusal(tmp_path / "alone.weights.h5")
    assert "architecture with no weights" in refusal(models.write(tmp_path / "bare.json", model.to_json()))


def test_tf_op_lambda_is_not_mistaken_for_code(tmp_path):
    model = models.classifier(library=tf_keras, first=[lambda x: x / 127.5 - 1])
    path = models.save(model, tmp_path / "m.h5")
    with h5py.File(path) as file:
        assert "TFOpLambda" in file.attrs["model_config"]
    assert assert_answers_as(path, model).recipe.scale == "0..255"


@pytest.mark.parametrize(
    ("library", "suffix"), [(keras, "keras"), (keras, "h5"), (tf_keras, "h5"), (tf_keras, "keras")]
)
def test_embedded_code_runs_only_when_trusted(tmp_path, library, suffix):
    flip = library.layers.Lambda(lambda x: x[:, ::-1], output_shape=(16, 16, 3), name="flipper")
    model = models.classifier(library=library, first=[flip])
    path = models.save(model, tmp_path / f"m.{suffix}")
    message = refusal(path)
    assert "'flipper'" in message and all(word in message for word in ("trust_code", "lambdas", "export"))
    models.write(tmp_path / "m.yaml", "trust_code: true")
    assert_answers_as(path, model)
    models.write(tmp_path / "mine.py", "def flip(x):\n    return x[:, ::-1]")
    models.write(tmp_path / "m.yaml", "module: mine.py\nlambdas: {flipper: flip}")
    assert_answers_as(path, model)


@pytest.mark.parametrize(
    ("library", "suffix"), [(keras, "keras"), (keras, "h5"), (tf_keras, "h5"), (tf_keras, "keras")]
)
def test_a_lambda_of_plain_arithmetic_needs_no_trust(tmp_path, monkeypatch, library, suffix):
    model = models.classifier(library=library, first=[library.layers.Lambda(lambda x: x / 255 - 0.5)])
    path = models.save(model, tmp_path / f"m.{suffix}")
    unmarshal = marshal.loads
    monkeypatch.setattr(
        marshal,
        "loads",
        lambda data: 1 / 0 if b"<lambda>" in bytes(data) and len(data) < 999 else unmarshal(data),
    )
    assert assert_answers_as(path, model).recipe.scale == "0..255"


@pytest.mark.parametrize("python", bytecode.STORED)
def test_arithmetic_is_read_from_any_python(python):
    as_old_keras = base64.b64decode(bytecode.STORED[python]).decode("raw_unicode_escape")
    for stored in (bytecode.STORED[python], as_old_keras):
        assert read_arithmetic(stored)(51) == pytest.approx(0.6 + 51**3 - 1000)


@pytest.mark.parametrize(
    "source",
    ["x: abs(x)", "x: x.real", "x: x % 2", "x, y: x + y", "x: x * mean", "x: x + 'a'", "x: x if x else 1"],
)
def test_anything_more_is_not_taken_for_arithmetic(source):
    assert (
        read_arithmetic(base64.b64encode(marshal.dumps(eval(f"lambda {source}").__code__)).decode()) is None
    )


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_graph_outputs_name_an_inner_layer_even_of_a_nested_model(tmp_path, library):
    inner = models.classifier(library=library)
    model = library.Sequential([library.Input((16, 16, 3)), inner, library.layers.Dense(2, "softmax")])
    path = models.save(model, tmp_path / "m.keras", f"graph: {{outputs: [{inner.layers[-2].name}]}}")
    loaded = assert_answers_as(path, library.Model(inner.input, inner.layers[-2].output))
    assert list(loaded.predict(png(0))["outputs"]) == [inner.layers[-2].name]


def test_one_model_saved_twice_is_served_and_two_models_are_not(tmp_path):
    models.save(model := models.classifier(), tmp_path / "best.h5")
    models.save(model, tmp_path / "final.keras")
    assert_answers_as(tmp_path, model)
    models.save(models.classifier(seed=1), tmp_path / "best.h5")
    assert "several models here: final.keras, best.h5" in refusal(tmp_path)


def test_a_custom_layer_comes_from_the_module_that_the_settings_name(tmp_path):
    source = (
        "import keras\nclass Doubler(keras.layers.Layer):\n    def call(self, x):\n        return x * 3\n"
    )
    exec(source, space := {"__name__": "training_script"})
    model = models.classifier(first=[space["Doubler"](name="mine")])
    path = models.save(model, tmp_path / "m.keras")
    message = refusal(path)
    assert "Doubler" in message and "'mine'" in message and "module:" in message
    models.write(tmp_path / "layers.py", source)
    models.write(tmp_path / "m.yaml", "module: layers.py")
    assert_answers_as(path, model)


def test_a_hub_layer_is_named_and_nothing_is_downloaded(tmp_path):
    path = models.save(models.classifier(library=tf_keras), tmp_path / "m.h5")
    edit_config(path, lambda text: text.replace('"Flatten"', '"KerasLayer"'))
    assert "KerasLayer from tensorflow_hub" in refusal(path)


def test_an_unknown_loss_does_not_matter(tmp_path):
    def dice(expected, got):
        return tf.reduce_mean(expected - got)

    model = models.classifier(library=tf_keras)
    model.compile("adam", dice)
    assert_answers_as(models.save(model, tmp_path / "m.h5"), model)


def test_random_augmentation_is_off_when_serving(tmp_path):
    model = models.classifier(first=[keras.layers.RandomFlip(), keras.layers.RandomRotation(0.4)])
    loaded = assert_answers_as(models.save(model, tmp_path / "m.keras"), model)
    assert loaded.signature.batchable and not loaded.manifest.stateful


def test_several_inputs_and_outputs_keep_their_names(tmp_path):
    a, b = keras.Input((2,), name="b_first"), keras.Input((2,), name="a_second")
    listed = Loaded(models.save(keras.Model([a, b], [a - b, a * b]), tmp_path / "listed.keras"))
    named = Loaded(models.save(keras.Model({"x": a, "y": b}, {"less": a - b}), tmp_path / "named.keras"))
    got = listed.raw({"b_first": np.float32([[5, 6]]), "a_second": np.float32([[1, 2]])})
    assert {name: value.tolist() for name, value in got.items()} == {
        "output_0": [[4, 4]],
        "output_1": [[5, 12]],
    }
    assert named.raw({"x": np.float32([[5, 6]]), "y": np.float32([[1, 2]])}).tolist() == [[4, 4]]


def test_keras_1_is_refused(tmp_path):
    path = models.save(models.classifier(library=tf_keras), tmp_path / "m.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = "1.2.2"
    assert "Keras 1.2.2" in refusal(path)


def test_a_git_lfs_pointer_says_how_to_get_the_file(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000000\n"
    assert "git lfs pull" in refusal(models.write(tmp_path / "m.h5", pointer))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_is_cut_short_says_so(tmp_path, suffix, kept):
    path = models.save(models.classifier(), tmp_path / f"m.{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    assert "damaged" in refusal(path)


def test_an_archive_is_left_as_it_was(tmp_path):
    path = models.save(models.classifier(library=tf_keras), tmp_path / "m.keras")
    models.as_keras_2_13_on_windows(path)
    before = path.read_bytes()
    Loaded(path)
    assert path.read_bytes() == before and [each.name for each in tmp_path.iterdir()] == ["m.keras"]
    assert json.loads(zipfile.ZipFile(path).read("metadata.json"))["keras_version"] == "2.13.1"


@pytest.mark.parametrize(("library", "suffix"), [(keras, "keras"), (keras, "h5"), (tf_keras, "h5")])
def test_layers_that_only_act_in_training_never_stop_a_load(tmp_path, library, suffix):
    layers = library.layers
    first = [
        layers.RandomRotation(0.3),
        *[layers.RandomCrop(12, 12)] * (library is tf_keras),  # Keras 3.16 can't run its own
        layers.GaussianNoise(0.7),
        layers.Dropout(0.5),
    ]
    path = models.save(model := models.classifier(library=library, first=first), tmp_path / f"m.{suffix}")
    edit_config(
        path, lambda text: re.sub(r'"(factor|height|stddev|rate)"', r'"value_range": [0, 255], \g<0>', text)
    )
    assert_answers_as(path, model)


@pytest.mark.parametrize(("library", "suffix"), [(keras, "keras"), (tf_keras, "h5")])
@pytest.mark.parametrize(
    ("loss", "activate"), [("CategoricalCrossentropy", tf.nn.softmax), ("BinaryCrossentropy", tf.sigmoid)]
)
def test_a_saved_loss_tells_that_outputs_are_logits(tmp_path, library, suffix, loss, activate):
    model = models.classifier(library=library, activation=None)
    model.compile(loss=getattr(library.losses, loss)(from_logits=True))
    best = Loaded(models.save(model, tmp_path / f"m.{suffix}")).predict(png(1))["classes"][0]
    assert best["score"] == pytest.approx(np.max(activate(model(pixels(1)[None] / 255))), abs=1e-5)


def test_training_code_names_the_classes_and_tells_logits_but_not_of_a_model_cut_short(tmp_path):
    model = models.classifier(activation=None, classes=2)
    models.save(model, tmp_path / "m.keras")
    loss = "loss = losses.SparseCategoricalCrossentropy(from_logits=True)"
    models.write(tmp_path / "a.ipynb", notebook((GENERATOR, "{'dog': 1, 'cat': 0}"), loss))
    scores = {each["label"]: each["score"] for each in Loaded(tmp_path).predict(png(1))["classes"]}
    np.testing.assert_allclose(
        [scores["cat"], scores["dog"]], tf.nn.softmax(model(pixels(1)[None] / 255))[0], atol=1e-5
    )
    models.save(
        keras.Model(model.input, keras.layers.GlobalAveragePooling2D()(model.layers[2].output)),
        tmp_path / "m.keras",
    )
    assert Loaded(tmp_path).manifest.default.readout.kind == "raw"
