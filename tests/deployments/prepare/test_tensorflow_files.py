"""SavedModels, frozen graphs and checkpoints."""

import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from deployments.contract.errors import TagserveError
from deployments.machine import hardware, libraries
from tests.support import models
from tests.support.data import DATA, needs_data
from tests.support.images import encoded, pixels, png
from tests.support.inprocess import Loaded, refusal

v1 = tf.compat.v1


def freeze(path, build):
    with tf.Graph().as_default() as graph:
        build()
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def test_a_keras_3_export_serves_both_of_its_signatures(tmp_path):
    model = models.classifier()
    model.export(tmp_path / "m", verbose=False)
    loaded = Loaded(tmp_path / "m", select=True)
    assert loaded.choice.engine == "openvino"
    for signature in ("serve", "serving_default"):
        np.testing.assert_allclose(
            loaded.raw(png(1), signature=signature), model(pixels(1)[None] / 255)[0], atol=1e-5
        )


def test_signatures_that_differ_keep_their_own_answers_on_openvino(tmp_path):
    module = tf.Module()
    module.gain = tf.Variable(3.0)
    spec = tf.TensorSpec([None, 8, 8, 3], name="x")
    signatures = {
        "serving_default": lambda x: {"b": x * module.gain, "a": x + module.gain},
        "other": lambda x: {"a": x - module.gain},
    }
    tf.saved_model.save(
        module, str(tmp_path), {k: tf.function(f).get_concrete_function(spec) for k, f in signatures.items()}
    )
    loaded, ones = Loaded(tmp_path, select=True), {"x": np.ones((1, 8, 8, 3))}
    assert loaded.choice.engine == "openvino"
    assert {name: value.mean() for name, value in loaded.raw(ones).items()} == {"a": 4, "b": 3}
    assert loaded.raw(ones, signature="other").mean() == -2


def test_a_keras_2_saved_model_with_optimizer_slots(tmp_path):
    model = models.classifier(library=tf_keras)
    model.compile(tf_keras.optimizers.legacy.Adam(), "mse")
    model.train_on_batch(np.ones((1, 16, 16, 3)), np.ones((1, 4)))
    model.save(str(tmp_path / "m"))
    np.testing.assert_allclose(Loaded(tmp_path / "m").raw(png(1)), model(pixels(1)[None] / 255)[0], atol=1e-5)


def test_a_model_that_decodes_images_gets_the_bytes_untouched(tmp_path):
    loaded = Loaded(models.jpeg_saved_model(tmp_path / "m/export/1700000000").parents[1])
    jpeg = encoded(np.full((9, 7, 3), (200, 100, 50), np.uint8), "JPEG")
    got = loaded.raw(jpeg)
    assert loaded.manifest.default_signature == "predict_images" and got["echo_bytes"].item() == jpeg
    np.testing.assert_allclose(got["scores"], [400, 200, 100], atol=4)
    assert loaded.manifest.endpoints["serving_default"].recipe is None  # it takes tf.Example records


def test_an_image_that_such_a_model_rejects_fails_alone(tmp_path):
    loaded = Loaded(models.jpeg_saved_model(tmp_path / "m"))
    good = encoded(pixels(0, 64, 64), "JPEG")
    outcomes = loaded.together([loaded.item(each) for each in (good, good[:700], good, good)])
    assert [getattr(each, "code", None) for each in outcomes] == [None, "bad_image", None, None]


def test_a_string_input_is_not_always_an_image(tmp_path):
    loaded = Loaded(
        models.export(tmp_path, lambda text: {"n": tf.strings.length(text)}, text=([None], tf.string))
    )
    assert loaded.recipe is None
    assert loaded.raw({"text": np.array([b"ab\0", b""], object)}).tolist() == [3, 0]


@pytest.mark.parametrize(
    "missing", ["variables", "variables/variables.data-00000-of-00001", "saved_model.pb"]
)
def test_an_incomplete_saved_model_is_refused(tmp_path, missing):
    models.classifier().export(tmp_path / "m", verbose=False)
    (shutil.rmtree if missing == "variables" else type(tmp_path).unlink)(tmp_path / "m" / missing)
    message = refusal(tmp_path / "m")
    assert "opy" in message and str(tmp_path.parent) not in message


@pytest.mark.parametrize("declared", [True, False], ids=["declared size", "no declared size"])
def test_a_frozen_graph_with_a_switch_pins_and_stale_updates_needs_no_settings(tmp_path, declared):
    side = 16 if declared else 32
    expected = models.frozen_embedding(tmp_path / "faces.pb", side, declared)
    loaded = Loaded(tmp_path / "faces.pb")
    np.testing.assert_allclose(
        loaded.raw(png(3, side, side)), expected(pixels(3, side, side)[None] / 255)[0], atol=1e-5
    )
    assert "phase_train is fed False." in loaded.manifest.notes
    assert loaded.signature.batchable and not loaded.manifest.stateful and loaded.recipe.size == (side, side)


def test_constants_come_from_the_settings_and_tensors_may_override_them(tmp_path):
    def build():
        image = v1.placeholder(tf.float32, [None, None, 3], "input")
        tf.multiply(tf.reduce_mean(image), v1.placeholder(tf.float32, [2], "gains"), "out")

    path = freeze(tmp_path / "m.pb", build)
    assert "'gains' (float32 [2])" in " ".join(Loaded(path).manifest.notes)
    models.write(tmp_path / "m.yaml", "graph: {constants: {gains: [1, 0.5]}}\nimage: {scale: 0..255}")
    loaded, image = Loaded(path), np.full((5, 7, 3), 10, np.uint8)
    assert loaded.raw(image).tolist() == [10, 5]
    assert loaded.raw({"input": image, "gains": np.array([2, 3])}).tolist() == [20, 30]


def test_the_settings_may_cut_a_graph_at_any_node(tmp_path):
    def build():
        decoded = tf.cast(tf.io.decode_png(tf.constant(png(0))), tf.float32)
        entry = tf.reshape(decoded, [1, 16, 16, 3], "entry")
        tf.reduce_sum(tf.reduce_max(entry, [1, 2], name="peaks"), name="total")

    path = freeze(tmp_path / "m.pb", build)
    assert "graph.inputs" in refusal(path)
    models.write(tmp_path / "m.yaml", "graph: {inputs: entry, outputs: ['peaks:0']}\nimage: {scale: 0..255}")
    assert Loaded(path).raw(np.full((16, 16, 3), 7, np.uint8)).tolist() == [7, 7, 7]
    models.write(tmp_path / "m.yaml", "graph: {inputs: entry, outputs: peeks}")
    assert "Did you mean 'peaks'" in refusal(path)


def test_a_graph_that_was_never_frozen_is_refused(tmp_path):
    path = freeze(
        tmp_path / "m.pb", lambda: v1.placeholder(tf.float32, [None, 2]) * v1.Variable(1.0, name="w")
    )
    assert "not frozen" in refusal(path)


@pytest.mark.parametrize("width", [None, 32])
def test_an_ocr_checkpoint_with_a_sequence_length_and_a_sparse_output_returns_text(tmp_path, width):
    loaded = Loaded(models.ocr_checkpoint(tmp_path, width))
    for text in ["abca", "ccbb"] if width else ["a", "abccba", "bb" * 9]:
        assert loaded.predict(models.stripes(text)) == {"text": text}
    assert loaded.signature.batchable


def test_padding_of_a_sparse_output_does_not_depend_on_the_batch(tmp_path):
    loaded = Loaded(models.ocr_checkpoint(tmp_path, 32))
    short = np.concatenate([models.stripes("c"), np.zeros((8, 24, 3), np.uint8)], axis=1)
    answers = loaded.together([loaded.item(image, raw=True) for image in (short, models.stripes("abca"))])
    assert [list(*each.predictions[0]["outputs"].values()) for each in answers] == [[2], [0, 1, 2, 0]]
    assert answers[0].batch_rows == 2


def test_a_classifier_checkpoint_is_served_without_its_training_nodes(tmp_path):
    weights = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    with tf.Graph().as_default(), v1.Session() as session:
        image, labels = v1.placeholder(tf.float32, [None, 64], "x"), v1.placeholder(tf.int64, [None], "y")
        logits = image @ v1.Variable(weights)
        tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))
        v1.train.AdamOptimizer().minimize(v1.losses.sparse_softmax_cross_entropy(labels, logits))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
    gray = pixels(0, 8, 8)[..., 0]
    np.testing.assert_allclose(Loaded(tmp_path).raw(gray), gray.reshape(-1) / 255 @ weights, atol=1e-4)
    next(tmp_path.glob("*.data-*")).unlink()
    assert "copy them again" in refusal(tmp_path)
    (tmp_path / "model.ckpt.meta").unlink()
    assert ".meta" in refusal(tmp_path)


def test_a_channels_first_convolution_runs_on_a_cpu_and_takes_a_jpeg(tmp_path):
    def network(x):
        mixed = tf.nn.conv2d(x, np.eye(3, dtype=np.float32)[None, None], 1, "SAME", "NCHW")
        return {"y": tf.nn.max_pool2d(mixed, 16, 16, "VALID", "NCHW")[:, :, 0, 0]}

    loaded = Loaded(models.export(tmp_path, network, "image: {scale: 0..255}", x=[None, 3, 16, 16]))
    jpeg = encoded(np.full((40, 30, 3), (250, 120, 10), np.uint8), "JPEG", quality=100)
    np.testing.assert_allclose(loaded.raw(jpeg), [250, 120, 10], atol=2)


@pytest.mark.parametrize(
    ("flags", "onednn"), [("avx avx2 avx_vnni", "0"), ("avx avx512f", "1"), ("asimd", None)]
)
def test_onednn_is_only_on_where_it_has_fast_convolutions(monkeypatch, flags, onednn):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(hardware, "cpu_flags", flags.split)
    libraries.tensorflow()
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == onednn


def test_a_model_that_cannot_run_fails_at_load_and_not_for_a_caller(tmp_path):
    def network(x):
        return {"y": tf.debugging.check_numerics(x * np.nan, "no kernel for this")}

    assert "can't run here" in refusal(models.export(tmp_path, network, x=[None, 8, 8, 3]))


def test_wrong_tensors_get_an_error_that_states_the_expected_form(tmp_path):
    loaded = Loaded(models.echo(tmp_path, [None, 8, 8, 3]))
    cases = {
        "Add the batch axis": {"x": np.zeros((8, 8, 3))},
        "Send encoded images as images": {"x": np.array([png(0)], object)},
        "this request has 'z'": {"z": np.zeros((1, 8, 8, 3))},
    }
    for advice, tensors in cases.items():
        with pytest.raises(TagserveError, match=r"float32 \[\?, 8, 8, 3\]") as caught:
            loaded.raw(tensors)
        assert advice in caught.value.message


@pytest.mark.parametrize("select", [False, True])
def test_a_keras_3_model_that_tf_saved_model_saved(tmp_path, select):
    tf.saved_model.save(model := models.classifier(), str(tmp_path))
    batch = np.float32([pixels(1)]) / 255
    np.testing.assert_allclose(Loaded(tmp_path, select).raw({"": batch}), model(batch), atol=1e-5)


def test_variables_that_lie_beside_saved_model_pb(tmp_path):
    (model := models.classifier()).export(tmp_path, verbose=False)
    for part in (tmp_path / "variables").iterdir():
        part.rename(tmp_path / part.name)
    batch = np.float32([pixels(1)]) / 255
    np.testing.assert_allclose(Loaded(tmp_path).raw({"": batch}), model(batch), atol=1e-5)


def test_the_graph_s_type_wins_over_the_one_that_its_signature_declares(tmp_path):
    file = models.export(tmp_path, lambda x: {"y": x / 2}, x=[None, 1]) / "saved_model.pb"
    saved = models.SavedModel.FromString(file.read_bytes())
    signature = saved.meta_graphs[0].signature_def["serving_default"]
    signature.inputs["x"].dtype = signature.outputs["y"].dtype = tf.string.as_datatype_enum
    file.write_bytes(saved.SerializeToString())
    assert Loaded(tmp_path).raw({"x": np.float32([[3]])}).tolist() == [[1.5]]


def test_a_checkpoint_whose_output_is_unclear_always_has_candidates(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        image, rate = v1.placeholder(tf.float32, [None, 64]), v1.placeholder(tf.float32)
        tf.nn.softmax(tf.matmul(image * rate, v1.Variable(tf.ones([64, 2]))), name="chances")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "m.ckpt"))
    assert "Candidates: chances" in refusal(tmp_path)


@needs_data
def test_a_real_model_matches_its_stored_outputs():
    folder = DATA / "expected/fsrcnn"
    got = Loaded(DATA / "models/fsrcnn").raw(dict(np.load(folder / "inputs.npz")))
    np.testing.assert_allclose(got, *np.load(folder / "outputs.npz").values(), atol=1e-4)
