"""What makes an engine faster changes no answer."""

import keras
import numpy as np
import pytest
from keras import layers

from deployments.engines.openvino import executor
from deployments.engines.tensorflow import executor as tensorflow_executor
from deployments.machine.devices import Device
from tests.support import models
from tests.support.inprocess import Loaded


def converted(tmp_path, shape, *stack):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((*shape, 3), name="image"), *stack])
    loaded = Loaded(models.save(model, tmp_path / "m.keras", "engine: openvino"), select=True)
    path = executor.model_file(
        loaded.snapshot.engine_folder(Device.cpu()) / "openvino", loaded.manifest, "serving_default"
    )
    inputs = np.random.default_rng(0).normal(size=(3, *shape, 3)).astype(np.float32)
    return loaded, executor.read_model(path, one_row=True), inputs, model(inputs).numpy()


@pytest.mark.parametrize(("activation", "pads"), [("relu", 0), (None, 1)])
def test_a_pool_s_padding_is_folded_only_where_nothing_is_below_zero(tmp_path, activation, pads):
    convolution = layers.Conv2D(
        4, 3, activation=activation, bias_initializer=keras.initializers.Constant(-0.5)
    )
    stack = (convolution, layers.ZeroPadding2D(((1, 0), (1, 2))), layers.MaxPooling2D(3, 2))
    loaded, graph, inputs, expected = converted(tmp_path, (11, 12), *stack)
    assert [node.get_type_name() for node in graph.get_ops()].count("Pad") == pads
    np.testing.assert_allclose(loaded.raw({"image": inputs}), expected, atol=1e-5)


def test_tensorflow_puts_the_parts_of_a_large_batch_together_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorflow_executor, "_CACHE_BYTES_PER_CORE", 1)
    loaded = Loaded(models.save(model := models.classifier(), tmp_path / "m.keras"))
    inputs = np.random.default_rng(0).normal(size=(31, 16, 16, 3)).astype(np.float32)
    np.testing.assert_allclose(loaded.raw({"image": inputs}), model(inputs), atol=1e-5)
