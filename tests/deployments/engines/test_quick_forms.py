"""A quick form keeps float32's top class, or is not used."""

import json
import math
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Readout
from deployments.contract.request import Item
from deployments.engines import openvino, quick_forms, selection, timing
from deployments.engines.openvino import executor as vino
from deployments.engines.rechecking import RecheckingExecutor
from deployments.engines.tensorflow import TensorFlowEngine
from deployments.engines.tensorflow.executor import TensorFlowExecutor
from deployments.machine.devices import Device
from deployments.model import startup
from deployments.placement.plan import demand
from serve_app import offline
from serve_app.calibration.shortcuts import measure_fast
from tests.deployments.placement.test_plan import machine
from tests.support import models
from tests.support.images import pixels, png
from tests.support.inprocess import snapshot_of
from tests.support.quantized import SECONDS, write_photos, write_quantized
from tests.support.servers import tagserve

SEEDS = range(1000, 1400)


def answered(runner):
    answers = runner.run([runner.decode(Item("serving_default", png(seed), 1, True, 1, 0)) for seed in SEEDS])
    return np.array([each.predictions[0]["outputs"]["output_0"] for each in answers]), answers


def by_keras(model):
    return np.asarray(model(np.stack([pixels(seed) for seed in SEEDS]) / 255))


def test_close_calls_get_float32_s_scores_and_no_answer_depends_on_its_batch(tmp_path):
    keras_model, source = write_quantized(tmp_path / "m")
    started = offline.start_on_cpu(snapshot_of(source), source)
    (got, answers), expected = answered(runner := started.runner), by_keras(keras_model)
    is_exact = abs(got - expected).max(axis=1) < 2e-6
    assert (
        started.choice.precision == "int8"
        and 0 < sum(each.rechecked for each in answers) == is_exact.sum() < 200
    )
    assert np.mean(got.argmax(axis=1) == expected.argmax(axis=1)) >= 0.99
    feeds = [runner.decode(Item("serving_default", png(seed), 1, True, 1, 0)) for seed in SEEDS]
    alone = [runner.run([feed])[0].predictions[0]["outputs"]["output_0"] for feed in feeds]
    np.testing.assert_allclose(alone, got, atol=1e-6)
    anywhere = replace(source, settings=source.settings.model_copy(update={"engine": "auto"}))
    with pytest.raises(LoadError, match="On a card use `precision: fast`"):
        demand(anywhere, snapshot_of(source).manifest, "openvino", machine(1), 1)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"photos": 129}, "`calibration` has 129 different photos"),
        ({"settings": "precision: int8\noutput: {kind: raw}"}, "only for a classifier"),
        ({"settings": "precision: fast\noutput: {threshold: 0.3}"}, "not which classes pass its `threshold`"),
        ({"seconds": {"int8": 1, "reduced": 1, "full": 1}}, "times the speed of float32 here"),
    ],
)
def test_float32_serves_and_says_why(tmp_path, changes, why):
    choice = snapshot_of(write_quantized(tmp_path / "m", seed=len(why), **changes)[1]).choice(Device.cpu())
    assert choice.precision == "full" and why in choice.warning and not choice.rechecking


@pytest.mark.parametrize(
    ("asked", "int8", "bfloat16", "forms"),
    [
        ("fast", 0.1, 0.2, ["int8", "reduced", "full"]),
        ("fast", 0.5, 0.2, ["reduced", "full"]),
        ("fast", None, 0.2, ["reduced", "full"]),
        ("fast", 0.1, None, ["int8", "full"]),
        ("int8", 0.5, 0.2, ["int8", "reduced", "full"]),
    ],
)
def test_the_quickest_order_of_the_forms_at_hand_serves(tmp_path, monkeypatch, asked, int8, bfloat16, forms):
    monkeypatch.setattr(vino, "has_bfloat16", lambda: bool(bfloat16))  # elsewhere it is emulated or ignored
    monkeypatch.setattr(openvino, "find_spec", lambda _: int8)
    seconds, seed = (
        {"int8": int8, "reduced": bfloat16, "full": 4},
        round(100 * (int8 or 0.3)) + bool(bfloat16),
    )
    model, source = write_quantized(tmp_path / "m", seed, settings=f"precision: {asked}", seconds=seconds)
    started = offline.start_on_cpu(snapshot_of(source), source)
    assert [each.precision for each in started.choice.rechecking.forms] == forms
    assert ("needs the `int8` extra" in started.choice.reason) == (int8 is None)
    got = answered(started.runner)[0]
    assert np.mean(got.argmax(axis=1) == by_keras(model).argmax(axis=1)) >= 0.99
    np.testing.assert_allclose(got.sum(axis=1), 1, atol=1e-5)  # as only a softmax in float32 gives


@pytest.fixture
def on_a_card(tmp_path, monkeypatch):
    """Starts a model with the card's code. Its float16 is played, by adding `error(scores)`."""
    model = models.classifier(3)
    models.save(
        model, tmp_path / "m/model.keras", "image: {scale: 0..1}\nprecision: fast\ncalibration: photos"
    )
    write_photos(tmp_path / "m/photos", 130)
    source, run, sizes = offline.find_source(str(tmp_path / "m")), TensorFlowExecutor.run, set()

    def is_float16(executor):
        return executor._wide._session._config.graph_options.rewrite_options.auto_mixed_precision

    def start(error):
        def played(executor, *call):
            ((name, scores),) = run(executor, *call).items()
            sizes.add(len(scores))
            return {name: scores + error(scores) if is_float16(executor) else scores}

        monkeypatch.setattr(TensorFlowExecutor, "run", played)
        snapshot, card = snapshot_of(source, select=False, device=Device(2, "0")), Device(2, "0")
        choice = selection.select_engine(snapshot, card, tmp_path / "built")
        monkeypatch.setattr(type(snapshot), "choice", lambda *_: choice)
        started = startup.start(snapshot, card, 32, math.inf)
        sizes.clear()
        return started

    (tmp_path / "built").mkdir()
    monkeypatch.setattr(TensorFlowEngine, "claim", lambda *_: None)
    monkeypatch.setattr(timing, "seconds_a_call", lambda executor, *_: 0.1 if is_float16(executor) else 0.25)
    return start, model, source, sizes


def test_on_a_card_float16_is_rechecked_in_batches_that_were_warmed(on_a_card):
    start, model, source, sizes = on_a_card
    started = start(lambda scores: 0.01 * np.sin(1e4 * scores))
    assert [each.precision for each in started.choice.rechecking.forms] == ["reduced", "full"]
    (got, answers), expected = answered(started.runner), by_keras(model)
    plain = expected + 0.01 * np.sin(1e4 * expected)
    kept, unchecked = (np.mean(each.argmax(axis=1) == expected.argmax(axis=1)) for each in (got, plain))
    assert kept >= 0.99 > unchecked and 0 < sum(each.rechecked for each in answers) < 200
    assert {2, 4, 8} & sizes and sizes <= {1, 2, 4, 8, 16, 32}

    heavy = snapshot_of(source, select=False).manifest.model_copy(update={"weight_bytes": 2**29})
    full = replace(source, settings=source.settings.model_copy(update={"precision": "full"}))
    shares = [demand(each, heavy, "tensorflow", machine(1), 1).share for each in (source, full)]
    assert shares[0] > shares[1] + 0.05


def test_a_form_that_overflows_is_left_out(on_a_card):
    choice = on_a_card[0](lambda scores: np.where(scores > 0.4, np.inf, 0)).choice
    assert choice.precision == "full" and "no float16, since some of its scores are not" in choice.warning


def test_a_form_that_can_t_keep_the_promise_is_left_out(on_a_card, monkeypatch):
    monkeypatch.setattr(quick_forms, "PROMISE", 1.01)
    choice = on_a_card[0](lambda scores: 0).choice
    assert choice.precision == "full" and "float16 keeps the top class on only" in choice.warning


def test_a_test_that_ran_out_of_time_is_made_again(on_a_card, monkeypatch):
    monkeypatch.setattr(quick_forms, "_TESTING_SECONDS", 0)
    choice = on_a_card[0](lambda scores: 0).choice
    assert "time ran out after 12 of the 400 views" in choice.warning and choice.expires < math.inf


def test_each_form_gets_the_close_calls_of_the_one_before_in_one_call():
    calls = []

    def form(number):
        def run(signature, inputs, pixels):
            calls.append(inputs["gaps"][:, 0].tolist())
            return {"y": np.pad(inputs["gaps"][:, number, None], [(0, 0), (0, 1)])}

        return SimpleNamespace(run=run, tunes_each_shape=False)

    readout = Readout(kind="classes", tensor="y", activation="softmax")
    manifest = SimpleNamespace(default_signature="s", default=SimpleNamespace(readout=readout))
    executor = RecheckingExecutor([form(0), form(1), form(2)], [10, 5], manifest)
    gaps = np.array([[1.0, 2, 3], [20, 0, 0], [4, 6, 0], [7, 4, 9]])
    assert executor.run("s", {"gaps": gaps})["y"][:, 0].tolist() == [3, 20, 6, 9]
    assert calls == [[1, 20, 4, 7], [1, 4, 7], [1, 7]] and executor.take_rechecked() == 3


def test_inspect_says_why_float32_serves(tmp_path):
    write_quantized(tmp_path / "m", seed=50, seconds=dict.fromkeys(SECONDS, 1))
    about = json.loads(tagserve("inspect", tmp_path / "m", "--json").stdout)
    assert any("float32 serves" in each and "saves too little" in each for each in about["warnings"])


def test_missing_photos_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    for settings, message in (
        ("", "Add `calibration: photos/`"),
        ("calibration: a", "there is no folder 'a'"),
    ):
        models.save(models.classifier(), tmp_path / "m.keras", f"precision: int8\n{settings}")
        assert message in offline.find_source(str(tmp_path / "m.keras")).problem
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    with pytest.raises(LoadError, match=r"pip install '.\[int8\]'"):
        write_quantized(tmp_path / "other", seed=99)


def test_nncf_has_no_way_to_report_usage():
    """It puts a mock in the place of its reporter when that can't be imported."""
    script = "from deployments.machine.libraries import nncf; print(type(nncf().telemetry.telemetry))"
    assert b"Mock" in subprocess.run([sys.executable, "-c", script], capture_output=True).stdout


def test_calibrate_gives_the_figures_that_a_server_would_have(tmp_path, monkeypatch):
    source = write_quantized(tmp_path / "m", settings="precision: fast")[1]
    monkeypatch.setattr(offline, "prepared", lambda variant: nullcontext(snapshot_of(variant)))
    photos, served = (
        sorted((tmp_path / "m/photos").iterdir()),
        snapshot_of(source).choice(Device.cpu()).rechecking,
    )
    found = measure_fast(source, {}, photos)
    assert (found.agreement, found.rechecked, found.speedup) == (
        served.agreement,
        served.rechecked,
        served.speedup,
    )
    assert measure_fast(source, {}, photos[:50]).reason == "it takes 130 photos"
