"""Which engine runs a model. The GPU's code runs here on the CPU, and on a card where there is one."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Readout
from deployments.contract.replica import CARD_NEVER_SUITS, CardError
from deployments.contract.signature import Signature
from deployments.engines import selection, timing
from deployments.engines.base import EngineBroken
from deployments.engines.compare import agree_but_for_ties
from deployments.engines.openvino import executor as vino
from deployments.engines.tensorflow import TensorFlowEngine, session
from deployments.engines.tensorflow.executor import TensorFlowExecutor, session_config
from deployments.machine.devices import Device
from tests.support import models
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded


def saved(tmp_path, settings, seed=0):
    model = models.classifier(seed)
    return model, models.save(model, tmp_path / "m.keras", settings)


def assert_like_keras(loaded, model, tolerance=1e-5):
    answers = loaded.together([loaded.item(png(seed), raw=True) for seed in range(5)])
    got = [each.predictions[0]["outputs"]["output_0"] for each in answers]
    np.testing.assert_allclose(
        got, model(np.float32([pixels(seed) for seed in range(5)]) / 255), atol=tolerance
    )


@pytest.mark.parametrize(
    ("asked", "engine"), [("auto", "openvino"), ("tensorflow", "tensorflow"), ("xla", "xla")]
)
def test_every_engine_gives_the_answers_of_keras(tmp_path, asked, engine):
    model, path = saved(tmp_path, f"engine: {asked}")
    loaded = Loaded(path, select=True)
    assert loaded.choice.engine == engine
    assert_like_keras(loaded, model)


def test_reduced_precision_is_used_only_where_the_cpu_has_it(tmp_path):
    model, path = saved(tmp_path, "precision: reduced")
    loaded = Loaded(path, select=True)
    assert (loaded.choice.precision == "reduced") == vino.has_bfloat16()
    assert_like_keras(loaded, model, 0.03)


def test_openvino_is_dropped_when_its_answers_differ(tmp_path, monkeypatch):
    run = vino.OpenVinoExecutor.run
    monkeypatch.setattr(
        vino.OpenVinoExecutor,
        "run",
        lambda *call: {name: value * 1.001 for name, value in run(*call).items()},
    )
    model, path = saved(tmp_path, None, seed=11)
    loaded = Loaded(path, select=True)
    assert loaded.choice.engine == "tensorflow" and "answers of OpenVINO differ" in loaded.choice.reason
    assert_like_keras(loaded, model)


@pytest.mark.parametrize(("seconds", "engine"), [(0.1, "tensorflow"), (0.012, "openvino")])
def test_openvino_is_dropped_only_when_it_is_clearly_slower(tmp_path, monkeypatch, seconds, engine):
    monkeypatch.setattr(
        timing,
        "seconds_a_call",
        lambda each, *_: seconds if isinstance(each, vino.OpenVinoExecutor) else 0.01,
    )
    snapshot = Loaded(saved(tmp_path, None)[1], device=Device.cpu()).snapshot
    (built := tmp_path / "built").mkdir()
    assert selection.select_engine(snapshot, Device.cpu(), built).engine == engine
    assert [each.name for each in built.iterdir()] == [engine]


def test_openvino_converts_in_a_folder_with_a_comma(tmp_path, monkeypatch):
    (folder := tmp_path / "a,b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert Loaded(saved(tmp_path, "engine: openvino", seed=12)[1], select=True).choice.engine == "openvino"


def test_openvino_is_dropped_when_it_lacks_an_op(tmp_path):
    path = models.export(tmp_path, lambda x: {"y": tf.math.digamma(x + 1)}, x=[None, 8, 8, 3])
    assert "OpenVINO can't run it" in Loaded(path, select=True).choice.reason


def test_xla_runs_only_padded_batch_sizes(tmp_path, monkeypatch):
    loaded = Loaded(saved(tmp_path, "engine: xla")[1], select=True)
    wide, sizes = loaded.executor._wide, []
    outputs = wide.outputs
    monkeypatch.setattr(
        wide,
        "outputs",
        lambda spec, feeds: sizes.append(max(map(len, feeds.values()))) or outputs(spec, feeds),
    )
    assert [len(loaded.raw({"": np.zeros((rows, 16, 16, 3))})) for rows in (1, 3, 5, 7)] == [1, 3, 5, 7]
    assert sizes == [1, 4, 4, 1, 8]


def test_on_a_card_every_candidate_is_checked_and_plain_tensorflow_too(tmp_path, monkeypatch):
    snapshot = Loaded(saved(tmp_path, "engine: xla\nprecision: reduced")[1], device=Device.cpu()).snapshot
    monkeypatch.setattr(TensorFlowEngine, "claim", lambda *_: None)
    run = TensorFlowExecutor.run

    def selected(error):
        monkeypatch.setattr(
            TensorFlowExecutor,
            "run",
            lambda self, *call: {k: v + error(self) for k, v in run(self, *call).items()},
        )
        return selection.select_engine(snapshot, Device(2, "0"), Path(tempfile.mkdtemp(dir=tmp_path)))

    choice = selected(lambda _: 0)
    assert (choice.engine, choice.precision) == ("xla", "reduced")
    choice = selected(
        lambda executor: executor._wide._session._config.graph_options.optimizer_options.cpu_global_jit
    )
    assert (choice.engine, choice.precision) == ("tensorflow", "reduced")
    assert "the answers of XLA differ" in choice.reason
    choice = selected(
        lambda executor: executor._wide._session._config.graph_options.rewrite_options.auto_mixed_precision
    )
    assert (choice.engine, choice.precision) == ("xla", "full") and "XLA with float16 differ" in choice.reason
    choice = selected(lambda _: 1)
    assert not choice.engine and "the answers of TensorFlow differ" in choice.reason
    assert choice.reason.endswith(CARD_NEVER_SUITS)


def test_on_a_card_a_detector_may_swap_tied_boxes_but_not_change_them(tmp_path, monkeypatch):
    def detect(x):
        cells = tf.reshape(x, [-1, 64, 12])
        best = tf.math.top_k(tf.reduce_mean(cells, 2), 20).indices
        scores = tf.ones_like(best, tf.float32) * [1, 1, *np.linspace(0.9, 0.1, 18)]  # the first two tie
        return {"scores": scores, "boxes": tf.gather(cells[..., :4], best, batch_dims=1)}

    path = models.export(tmp_path, detect, "output: {kind: raw}", x=[None, 16, 16, 3])
    snapshot, run = Loaded(path, device=Device.cpu()).snapshot, TensorFlowExecutor.run
    monkeypatch.setattr(TensorFlowEngine, "claim", lambda *_: None)

    def serves(change):
        monkeypatch.setattr(
            TensorFlowExecutor, "run", lambda *call: {k: change(k, v) for k, v in run(*call).items()}
        )
        return bool(
            selection.select_engine(snapshot, Device(2, "0"), Path(tempfile.mkdtemp(dir=tmp_path))).engine
        )

    swapped = [1, 0, *range(2, 20)]
    assert serves(lambda name, values: values[:, swapped])
    assert not serves(lambda name, values: values[:, [0, 2, 1, *range(3, 20)]])
    assert not serves(lambda name, values: values + 0.05 * (name == "boxes"))
    assert not serves(lambda name, values: values[:, ::-1] if name == "boxes" else values)


def test_a_card_that_breaks_after_its_engine_was_selected_is_left_too(tmp_path, monkeypatch):
    def fail(*_):
        raise session._as_ours(tf.errors.InternalError(None, None, "No DNN in stream executor."))

    Loaded(path := saved(tmp_path, None)[1], device=Device(2, "0"))
    monkeypatch.setattr(TensorFlowExecutor, "run", fail)
    with pytest.raises(CardError, match=r"GPU 0\. The warm-up call failed\. cuDNN did not start"):
        Loaded(path, device=Device(2, "0"))


def test_only_what_a_tie_explains_is_excused():
    endpoint = Endpoint(
        signature=Signature(inputs={}, outputs={}, ranked=True), readout=Readout(count="count")
    )

    def agrees(real, change, count=0):
        boxes = np.zeros((1, 100, 5), np.float32)
        boxes[0, :real] = np.random.default_rng(0).random((real, 5))
        boxes[0, :real, 4] = np.linspace(1, 0.1, real)
        expected = {"boxes": boxes, "count": np.float32([real]), "chances": np.float32([[0.1, 0.7, 0.2]])}
        got = {name: each.copy() for name, each in expected.items()}
        got["count"] += count
        change(got)
        return agree_but_for_ties(got, expected, endpoint, 1e-3)

    def moving(rows, by=0.5):
        return lambda got: got["boxes"][0, :rows, 0].__iadd__(by)

    def reversing(name):
        return lambda got: got.update({name: got[name][:, ::-1]})

    assert agrees(100, moving(3)) and agrees(57, moving(1), count=1)
    assert not agrees(57, moving(1), count=20)
    assert not agrees(100, moving(20)) and not agrees(3, moving(3)) and not agrees(100, moving(1, np.nan))
    assert not agrees(100, reversing("boxes")) and not agrees(100, reversing("chances"))


def test_a_share_becomes_a_memory_limit_that_allows_for_the_cuda_context():
    assert Device.gpu("0", 0.25, 16 * 2**30).memory_limit_mb == 4096 - 500
    config = session_config(Device(2, "0", memory_limit_mb=3596))
    assert list(config.gpu_options.experimental.virtual_devices[0].memory_limit_mb) == [3596]
    assert config.gpu_options.experimental.disallow_retry_on_allocation_failure
    assert session_config(Device(2)).device_count["GPU"] == 0


def test_the_limit_is_set_before_the_first_op():
    """A CPU takes no limit, but goes through the same calls, which TensorFlow refuses after an op."""
    script = """
from deployments.machine.devices import Device
from deployments.engines.tensorflow import limit_memory
import os, sys
Device.cpu().hide_other_cards()
assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and "tensorflow" not in sys.modules
assert limit_memory("CPU", None)
import tensorflow as tf
assert len(tf.config.get_logical_device_configuration(tf.config.list_physical_devices("CPU")[0])) == 1
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("kind", "text", "ours"),
    [
        ("ResourceExhausted", "OOM when allocating tensor", MemoryError),
        (
            "NotFound",
            "No algorithm worked!  Error messages:\n  UNKNOWN: CUDNN_STATUS_ALLOC_FAILED",
            MemoryError,
        ),
        ("Internal", "Failed copying input tensor: Dst tensor is not initialized.", MemoryError),
        ("Internal", "failed to create cublas handle: CUBLAS_STATUS_NOT_INITIALIZED", "model_error"),
        ("Internal", "Failed to allocate: CUDA_ERROR_ILLEGAL_ADDRESS", EngineBroken),
        ("InvalidArgument", "assertion failed: [CUDA_ERROR_ILLEGAL_ADDRESS]", "bad_tensor"),
        ("Unknown", "CUDNN_STATUS_NOT_SUPPORTED", "model_error"),
    ],
)
def test_tensorflow_s_errors_become_ours(kind, text, ours):
    error = session._as_ours(getattr(tf.errors, f"{kind}Error")(None, None, text))
    assert getattr(error, "code", type(error)) == ours


def test_only_a_bad_shape_is_the_caller_s_fault_under_openvino(tmp_path, monkeypatch):
    path = models.export(
        tmp_path, lambda x: {"y": x[:, ::2] + x[:, 1::2]}, "engine: openvino", x=[None, None, None, 3]
    )
    loaded = Loaded(path, select=True)
    assert loaded.together([loaded.item({"x": np.zeros((1, 9, 8, 3))})])[0].code == "bad_tensor"

    def fail(*_):
        raise RuntimeError("Exception from src/shape_inference/cpu.cpp:1:\ncould not create a primitive")

    monkeypatch.setattr(vino._Compiled, "run", fail)
    with pytest.raises(TagserveError) as caught:
        loaded.executor.run("serving_default", {"x": np.zeros((1, 8, 8, 3), np.float32)})
    assert caught.value.code == "model_error"
    with pytest.raises(EngineBroken):
        loaded.predict(png(0))


def test_tensorflow_puts_the_parts_of_a_large_batch_together_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("deployments.engines.tensorflow.executor._CACHE_BYTES_PER_CORE", 1)
    loaded = Loaded(models.save(model := models.classifier(), tmp_path / "m.keras"), device=Device.cpu())
    inputs = np.random.default_rng(0).normal(size=(31, 16, 16, 3)).astype(np.float32)
    np.testing.assert_allclose(loaded.raw({"image": inputs}), model(inputs), atol=1e-5)
