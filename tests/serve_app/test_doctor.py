"""`tagserve doctor`: its diagnoses here, and its checks on a real card where there is one."""

import pytest

from deployments.engines.openvino.executor import has_bfloat16
from deployments.machine.cards import Card, all_cards
from serve_app.doctor.checks import check_small_network
from serve_app.doctor.visibility import known_cause
from tests.support.servers import tagserve, tagserve_process

T4 = Card("GPU-0", "Tesla T4", 15 * 2**30, (7, 5), False)
MISSING = (
    "I dso_loader.cc:70] Could not load dynamic library '{0}'; dlerror: {0}: cannot open shared object file\n"
)


@pytest.mark.parametrize(
    ("card", "driver", "log", "says"),
    [
        (None, "570.1", "", "has no GPU 0"),
        (Card("GPU-0", "Tesla V100", 2**34, (7, 0), False), "570.1", "", "V100 has compute capability 7.0"),
        (T4, "470.82.01", "", "The driver is version 470.82.01"),
        (T4, "570.1", MISSING.format("libcudnn.so.9") * 2, "missing: libcudnn.so.9. Install the `gpu` extra"),
        (T4, "570.1", MISSING.format("libcuda.so.1"), "LD_LIBRARY_PATH"),
    ],
)
def test_the_cause_is_named(card, driver, log, says):
    assert says in known_cause("0", card, driver, log)
    assert known_cause("0", T4, "570.1", "") is None


@pytest.mark.skipif(bool(all_cards()), reason="this machine has a GPU")
@pytest.mark.slow
def test_without_a_card_it_passes_unless_one_is_named_and_then_quotes_tensorflow(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # which a model in this process has set
    assert "no card" in tagserve("doctor").stdout
    result = tagserve_process("doctor", "--gpu", 0, check=False)
    assert result.returncode == 1 and "FAILED  visible: The NVIDIA driver does not answer" in result.stdout
    assert "TensorFlow says: Could not load dynamic library 'libcud" in result.stdout


@pytest.mark.slow
def test_its_small_network_runs_through_the_code_that_serves():
    checks = {check.name: check for check in check_small_network(None)}
    assert checks["same answers"].passed and checks["xla"].passed and "images/s" in checks["speed"].detail
    assert "agrees with the CPU" in checks["reduced precision"].detail
    assert has_bfloat16() or not checks["reduced precision"].passed


@pytest.fixture(scope="module")
def report():
    return tagserve_process("doctor", check=False).stdout


@pytest.mark.skipif(not all_cards(), reason="no GPU")
@pytest.mark.parametrize(
    "check",
    [
        "visible",
        "limit held",
        "matrix product",
        "convolution",
        "same answers",
        "speed",
        "xla",
        "reduced precision",
    ],
)
def test_on_a_real_card(check, report):
    assert f"ok      {check}:" in report
