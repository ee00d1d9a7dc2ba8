"""Folding batch norms into the weights before them changes no answer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from deployments.engines.tensorflow import FOLDED
from deployments.engines.tensorflow.session import read_meta_graph
from deployments.machine.devices import Device
from deployments.prepare.formats.graph import folding
from tests.support import models
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded

IMAGES = np.float32([pixels(seed) for seed in range(3)]) / 255


def normalised(library=keras, seed=0):
    """Every kind of layer before a batch norm, and one convolution whose raw output is used as well."""
    layers, chance = library.layers, np.random.default_rng(seed)
    image = library.Input((16, 16, 3), name="image")
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3)(image)))
    x = layers.DepthwiseConv2D(3, depth_multiplier=2, use_bias=False)(x)
    x = layers.Conv2D(8, 1)(layers.ReLU()(layers.BatchNormalization(scale=False)(x)))
    x = layers.Add()([x, layers.BatchNormalization()(x)])
    x = layers.BatchNormalization(axis=1)(layers.Conv2D(12, 1)(x))  # as many rows as channels
    model = library.Model(image, layers.BatchNormalization()(layers.Dense(5)(layers.Flatten()(x))))
    model.set_weights([chance.uniform(0.2 if w.ndim == 1 else -1, 1, w.shape) for w in model.get_weights()])
    return model


def folded_ops(loaded):
    return [node.op for node in read_meta_graph(loaded.snapshot.model_folder / FOLDED).graph_def.node]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("library", "name"), [(keras, "m.keras"), (tf_keras, "m.h5")])
def test_a_folded_model_answers_as_keras_does_alone_and_under_load(tmp_path, library, name):
    loaded = Loaded(
        models.save(model := normalised(library), tmp_path / name, "image: {scale: 0..1}"),
        device=Device.cpu(),
    )
    ops = folded_ops(loaded)
    # Left are the gain of the norm along the rows, and the norm whose input is used twice.
    assert ops.count("Mul") + ops.count("FusedBatchNormV3") == 2
    expected = model(IMAGES).numpy()
    assert_close(loaded.raw({"image": IMAGES}), expected)
    with loaded.executor._cores.computing(64):
        assert_close(loaded.raw(png(1)), expected[1])


@pytest.mark.slow
def test_the_folded_graph_can_be_turned_off(tmp_path, monkeypatch):
    def ops_run():
        loaded = Loaded(tmp_path / "m.keras")
        assert_close(loaded.raw({"image": IMAGES}), model(IMAGES).numpy())
        return [op.name for op in loaded.executor._wide.graph.get_operations()]

    models.save(model := normalised(), tmp_path / "m.keras")
    assert any("tagserve_kernel" in name for name in ops_run())
    monkeypatch.setenv("TAGSERVE_DISABLE", "folded-graph")
    assert not any("tagserve_kernel" in name for name in ops_run())


def test_signatures_share_their_weights_and_keep_their_inner_outputs(tmp_path):
    model = normalised()
    inner = keras.Model(model.input, model.layers[1].output)
    module, spec = tf.Module(), tf.TensorSpec([None, 16, 16, 3], name="x")
    module.held = [weight.value for weight in model.weights]
    functions = {
        "serving_default": lambda x: {"y": model(x)},
        "again": lambda x: {"y": model(x)},
        "inner": lambda x: {"y": inner(x)},
    }
    signatures = {name: tf.function(each).get_concrete_function(spec) for name, each in functions.items()}
    tf.saved_model.save(module, str(tmp_path), signatures)
    loaded = Loaded(tmp_path)
    for name, function in functions.items():
        assert_close(loaded.raw({"x": IMAGES}, signature=name), function(IMAGES)["y"].numpy())
    kernels = sum(weight.ndim > 1 for weight in model.get_weights())
    assert folded_ops(loaded).count("VarHandleOp") == kernels + 1  # `inner` needs the first as it was


def test_a_folded_model_still_checks_its_inputs_and_takes_undeclared_shapes(tmp_path):
    kernel, variance = tf.Variable(tf.ones([1, 1, 3, 2])), tf.Variable([4.0, 16.0])

    def function(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 1000.0, "too bright")]):
            return {"y": tf.nn.conv2d(x, kernel, 1, "SAME") * tf.math.rsqrt(variance)}

    loaded = Loaded(models.export(tmp_path, function, held=[kernel, variance], x=[None, 8, 8, 3]))
    assert_close(loaded.raw({"x": np.ones((1, 8, 8, 3))}), np.broadcast_to([1.5, 0.75], (1, 8, 8, 2)))
    (outcome,) = loaded.together([loaded.item({"x": np.full((1, 8, 8, 3), 1e4)})])
    assert "too bright" in outcome.message


@pytest.mark.parametrize(("seed", "fault"), [(1, lambda *_: (2, 0)), (2, lambda *_: 1 / 0)])
def test_the_stored_graph_serves_when_folding_goes_wrong(tmp_path, monkeypatch, seed, fault):
    monkeypatch.setattr(folding, "_as_affine", fault)
    loaded = Loaded(models.save(model := normalised(seed=seed), tmp_path / "m.keras"))
    assert not (loaded.snapshot.model_folder / FOLDED).exists()
    assert_close(loaded.raw({"image": IMAGES}), model(IMAGES).numpy())
