"""Our own convolutions give what plain arithmetic and Keras give."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers

from deployments.engines import openvino, selection, timing
from deployments.engines.openvino import executor
from deployments.engines.openvino.winograd import convolution, rewrite
from deployments.engines.openvino.winograd.tiling import Tiling
from deployments.engines.openvino.winograd.vectors import Registers
from deployments.machine.devices import Device
from tests.support import models
from tests.support.inprocess import Loaded

SHAPE = (26, 30, 3)
GUARD = 4096
RANDOM = np.random.default_rng(0)


def guarded(*shape):
    whole = np.full(np.prod(shape) + 2 * GUARD, np.nan, np.float32)
    whole[GUARD:-GUARD] = RANDOM.normal(size=np.prod(shape))
    return whole[GUARD:-GUARD].reshape(shape)


@pytest.mark.parametrize("registers", [Registers(16, 32), Registers(8, 16)], ids=["AVX-512", "AVX2"])
@pytest.mark.parametrize(
    "sizes", [(56, 56, 64, 64), (7, 7, 48, 96), (17, 30, 96, 32), (1, 50, 32, 32), (45, 3, 32, 64)], ids=str
)
def test_a_convolution_equals_the_sum_of_its_nine_shifts_and_stays_in_its_arrays(sizes, registers):
    height, width, channels, filters = sizes
    tiling = Tiling(*sizes, registers)
    assert tiling.pays
    kernel, bias = guarded(filters, channels, 3, 3), guarded(filters)
    image, shortcut = guarded(height, width, channels), guarded(height, width, filters)
    padded = np.pad(image.astype(float), ((1, 1), (1, 1), (0, 0)))
    plain = bias + sum(
        padded[y : y + height, x : x + width] @ kernel[:, :, y, x].T for y, x in np.ndindex(3, 3)
    )
    for relu, added in itertools.product((False, True), (None, shortcut)):
        convolution.Convolution(tiling, kernel, bias, relu)(out := guarded(*shortcut.shape), image, added)
        expected = plain if added is None else plain + added
        expected = np.maximum(expected, 0) if relu else expected
        np.testing.assert_allclose(out, expected, atol=2e-5 * np.abs(expected).max())
        assert np.isnan(out.base).sum() == 2 * GUARD


@pytest.mark.parametrize("registers", [Registers(16, 32), Registers(8, 16)], ids=["AVX-512", "AVX2"])
@pytest.mark.parametrize("sizes", [(14, 14, 256, 256), (7, 7, 512, 512)], ids=str)
def test_a_resnet_s_largest_weights_are_read_once_and_for_no_empty_tile(sizes, registers):
    tiling = Tiling(*sizes, registers)
    assert tiling.block * tiling.group == tiling.tiles


def conv(x, filters=64, size=3, padding="same", **options):
    return layers.Conv2D(filters, size, padding=padding, bias_initializer="random_normal", **options)(x)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Eight convolutions suit; the rest differ from those in one way each."""
    keras.utils.set_random_seed(0)
    stem = conv(image := keras.Input(SHAPE, name="image"), activation="relu")
    x = layers.ReLU()(layers.BatchNormalization()(conv(stem, use_bias=False)))
    x = layers.ReLU()(conv(x) + stem)
    x = conv(x) + conv(x)  # twins, with other weights
    read_twice = conv(x, use_bias=False)
    x = layers.ReLU()(read_twice) - read_twice * 0.5
    x = conv(x) + layers.GlobalAveragePooling2D(keepdims=True)(x)  # a shortcut of another shape
    x = conv(layers.ZeroPadding2D(1)(x), padding="valid", activation="relu6")
    last = conv(x, 32)
    x = conv(conv(x, dilation_rate=2), size=5)
    x = conv(layers.ZeroPadding2D(((0, 2), (2, 0)))(x), padding="valid")
    x = conv(conv(conv(conv(x, padding="valid"), strides=2), 50))
    model = keras.Model(image, {"last": last, "rest": x})
    path = tmp_path_factory.mktemp("winograd") / "m.keras"
    return model, Loaded(models.save(model, path, "engine: openvino"), select=True)


def engine_for(loaded, cores):
    folder = loaded.snapshot.engine_folder(Device.cpu()) / "openvino"
    return executor.OpenVinoExecutor(folder, loaded.manifest, cores, "full", winograd=True)


@pytest.fixture
def calls(monkeypatch):
    made, call = [], convolution.Convolution.__call__
    monkeypatch.setattr(convolution.Convolution, "__call__", lambda *each: made.append(call(*each)))
    return made


def test_a_network_matches_keras_from_many_threads(network, calls):
    model, loaded = network
    engine = engine_for(loaded, cores=2)
    batches = [np.random.default_rng(n).normal(size=(1 + n % 3, *SHAPE)).astype("f") for n in range(24)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda batch: engine.run("serving_default", {"image": batch}), batches))
    assert len(calls) == 8 * sum(map(len, batches))
    expected = model(np.concatenate(batches))
    for name, want in expected.items():
        got = np.concatenate([answer[name] for answer in answers])
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def test_a_lone_row_with_many_cores_is_left_to_openvino(network, calls):
    engine = engine_for(network[1], cores=4)
    engine.run("serving_default", {"image": np.zeros((1, *SHAPE), np.float32)})
    assert not calls
    engine.run("serving_default", {"image": np.zeros((4, *SHAPE), np.float32)})
    assert len(calls) == 8 * 4


def wrong(self, out, *inputs):
    out[:] = 1


def broken(model):
    raise OSError("no executable memory")


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (
            None,
            "OpenVINO with Winograd convolutions takes 500.0 ms of CPU a call, against 1000.0 for OpenVINO",
        ),
        (
            (convolution.Convolution, "__call__", wrong),
            "the answers of OpenVINO with Winograd convolutions differ",
        ),
        ((rewrite, "use_winograd", broken), "convolutions can't run it: no executable memory"),
        ((os, "environ", os.environ | {"TAGSERVE_DISABLE": "winograd"}), "the settings name it"),
    ],
)
def test_they_are_selected_only_if_they_are_on_and_run_and_agree(network, tmp_path, monkeypatch, fault, says):
    monkeypatch.setattr(openvino, "seconds_a_call", lambda *_: 1.0)
    monkeypatch.setattr(timing, "seconds_a_call", lambda executor, *_: 0.5 if executor._winograd else 1.0)
    if fault:
        monkeypatch.setattr(*fault)
    choice = selection.select_engine(network[1].snapshot, Device.cpu(), tmp_path)
    assert (choice.engine, "winograd" in choice.options) == ("openvino", not fault)
    assert says in choice.reason
