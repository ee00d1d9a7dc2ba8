"""int8 keeps float32's top class, or is not used."""

import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from deployments.engines.int8 import choose_margin, log_scores

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Readout
from deployments.contract.request import Item
from deployments.engines import selection
from deployments.engines.base import Unsuitable
from deployments.machine.devices import Device
from deployments.placement.plan import demand
from serve_app import offline
from serve_app.calibration.shortcuts import measure_int8
from tests.deployments.placement.test_plan import machine
from tests.support import models
from tests.support.images import pixels, png
from tests.support.inprocess import snapshot_of
from tests.support.quantized import write_quantized


@pytest.mark.parametrize("noise", [0.05, 0.3, 1])
def test_a_margin_from_100_photos_holds_for_others(noise):
    random, kept = np.random.default_rng(0), []
    exact = random.normal(0, 4, (20_000, 10))
    quick = exact + random.normal(0, noise, exact.shape)
    gaps, is_same = np.diff(np.sort(quick)[:, -2:])[:, 0], quick.argmax(axis=1) == exact.argmax(axis=1)
    for start in range(0, 5000, 100):
        margin, *_ = choose_margin(quick[start : start + 100], exact[start : start + 100])
        kept.append(np.mean(is_same | (gaps < margin)))
    assert np.mean(kept) > 0.995 > is_same.mean()


def test_errors_on_clear_calls_do_not_widen_the_margin():
    gaps = np.linspace(1, 20, 100)
    quick = np.stack([gaps, np.zeros(100)], axis=1)
    exact = quick + np.where(gaps > 15, 5, 0.1)[:, None] * [1, 0]
    assert choose_margin(quick, exact) == pytest.approx((0.1, 1, 0))


@pytest.mark.parametrize("form", [0, 1])
def test_a_score_that_is_no_number_rules_int8_out(form):
    scores = np.random.default_rng(0).normal(size=(2, 100, 3))
    scores[form, 7, 0] = np.nan
    with pytest.raises(Unsuitable, match="not numbers"):
        choose_margin(*scores)


def test_one_sigmoid_is_a_close_call_at_its_threshold():
    readout = Readout(kind="classes", threshold=0.8)
    assert np.sign(
        np.diff(log_scores(np.array([[0.7], [0.8], [0.9]]), readout)).round(6)
    ).ravel().tolist() == [-1, 0, 1]


def test_close_calls_get_float32_s_scores_and_no_answer_depends_on_its_batch(tmp_path):
    keras_model, source = write_quantized(tmp_path / "m")
    started = offline.start_on_cpu(snapshot_of(source), source)
    runner, seeds = started.runner, range(1000, 1400)
    feeds = [runner.decode(Item("serving_default", png(seed), 1, True, 1, 0)) for seed in seeds]
    answers = runner.run(feeds)
    got = np.array([each.predictions[0]["outputs"]["output_0"] for each in answers])
    expected = np.asarray(keras_model(np.stack([pixels(seed) for seed in seeds]) / 255))
    is_exact = abs(got - expected).max(axis=1) < 2e-6
    assert (
        started.choice.precision == "int8"
        and 0 < sum(each.rechecked for each in answers) == is_exact.sum() < 200
    )
    assert np.mean(got.argmax(axis=1) == expected.argmax(axis=1)) >= 0.99
    alone = [runner.run([feed])[0].predictions[0]["outputs"]["output_0"] for feed in feeds]
    np.testing.assert_allclose(alone, got, atol=1e-6)
    anywhere = replace(source, settings=source.settings.model_copy(update={"engine": "auto"}))
    with pytest.raises(LoadError, match="On a card use `precision: reduced`"):
        demand(anywhere, snapshot_of(source).manifest, "openvino", machine(1), 1)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"photos": 129}, "`calibration` has 129 different photos"),
        ({"settings": "output: {kind: raw}"}, "only for a classifier"),
        ({"settings": "output: {threshold: 0.3}"}, "not which classes pass its `threshold`"),
        ({"least_speedup": 100}, "times the speed on this CPU"),
    ],
)
def test_float32_serves_and_says_why(tmp_path, changes, why):
    choice = snapshot_of(write_quantized(tmp_path / "m", seed=len(why), **changes)[1]).choice(Device.cpu())
    assert choice.precision == "full" and why in choice.reason.partition("int8 is not used")[2]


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
    source = write_quantized(tmp_path / "m")[1]
    monkeypatch.setattr(offline, "prepared", lambda variant: nullcontext(snapshot_of(variant)))
    photos, served = sorted((tmp_path / "m/photos").iterdir()), snapshot_of(source).choice(Device.cpu()).int8
    found = measure_int8(source, {}, photos)
    assert (found.agreement, found.rechecked, found.speedup) == (
        served.agreement,
        served.rechecked,
        served.speedup,
    )
    assert measure_int8(source, {}, photos[:50]).reason == "it takes 130 photos"
