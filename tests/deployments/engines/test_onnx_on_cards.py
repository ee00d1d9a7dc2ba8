"""ONNX Runtime's CUDA provider: what is asked of it, and that it never falls back unseen."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import onnx
import pytest

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings
from deployments.contract.source import Source
from deployments.engines import onnx_runtime
from deployments.engines.base import by_its_words
from deployments.engines.selection import select_engine
from deployments.machine.devices import Device
from deployments.machine.libraries import onnxruntime
from deployments.placement.plan import demand
from tests.deployments.placement.test_plan import T4
from tests.support.data import ROOT
from tests.support.downloads import onnx_file
from tests.support.inprocess import Loaded
from tests.support.servers import tagserve_process

CARD = Device(1, "0", memory_limit_mb=700)


@pytest.fixture
def snapshot(tmp_path):
    return Loaded(onnx_file(tmp_path / "m.onnx")).snapshot


@pytest.fixture
def installed(monkeypatch):
    """The CUDA build seems to be there, but the one that is imported has no such provider."""
    monkeypatch.setattr(onnx_runtime, "onnxruntime_for_cards", lambda: True)
    monkeypatch.setattr(onnx_runtime, "prefer_onnxruntime_for_cards", lambda: None)


def share(manifest, **settings):
    return demand(Source("m", 1, settings=Settings(**settings)), manifest, "onnxruntime", T4, 1).share


@pytest.mark.skipif(bool(onnx_runtime.onnxruntime_for_cards()), reason="the CUDA build is installed")
def test_without_the_cuda_build_it_asks_for_no_card_and_says_how_to_get_one(snapshot):
    assert share(snapshot.manifest) == 0 and "install onnxruntime-gpu" in snapshot.manifest.notes[-1]


def test_with_it_only_a_quantized_model_stays_on_the_cpu(snapshot, installed):
    assert share(snapshot.manifest) > 0 == share(snapshot.manifest.model_copy(update={"quantized": True}))
    assert share(snapshot.manifest, precision="int8") == 0


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_did_not_start_rules_the_card_out(snapshot, installed, tmp_path):
    (built := tmp_path / "built").mkdir()
    choice = select_engine(snapshot, CARD, built)
    assert not choice.engine and "its CUDA provider did not start" in choice.reason


@pytest.mark.parametrize(
    ("outcome", "says"),
    [
        (0, "no other engine"),
        (0.01, "differ"),
        ("Available memory of 1 is smaller than requested bytes of 2", "700 MB"),
    ],
)
def test_on_a_card_it_is_capped_and_checked(snapshot, installed, tmp_path, monkeypatch, outcome, says):
    real, asked = onnxruntime().InferenceSession, {}

    def played(model, options, providers, enable_fallback):
        asked.update(providers[0][1], fallback=enable_fallback)
        session = real(model)

        def run(*call):
            if isinstance(outcome, str):
                raise RuntimeError(outcome)
            return [each + outcome for each in session.run(*call)]

        return SimpleNamespace(
            run=run, get_outputs=session.get_outputs, get_providers=lambda: [providers[0][0]]
        )

    monkeypatch.setattr(onnxruntime(), "InferenceSession", played)
    (built := tmp_path / "built").mkdir()
    try:
        choice = select_engine(snapshot, CARD, built)
        assert says in choice.reason and bool(choice.engine) == (outcome == 0)
    except LoadError as error:
        assert says in error.message
    assert (asked["gpu_mem_limit"], asked["fallback"], asked["use_tf32"]) == (700 * 2**20, 0, 0)


def test_an_error_on_a_card_names_its_cause_and_not_the_machine():
    place = "/src/cuda_call.cc:122 std::conditional_t<THRW, void, onnxruntime::common::Status> onnxruntime::CudaCall(ERRTYPE, int) [with ERRTYPE = cudaError; bool THRW = true] "
    error = RuntimeError(
        2 * place + "CUDA failure 35: the driver is too old ; GPU=-1 ; hostname=vm ; line=336"
    )
    assert str(by_its_words(error)) == "The model failed: CUDA failure 35: the driver is too old."


def test_every_file_installs_the_build_that_the_manual_names():
    texts = [
        (ROOT / name).read_text()
        for name in ("docs/gpus-and-clusters.md", "deploy/Dockerfile", "cluster.yaml")
    ]
    assert (
        len({re.search(r"--no-deps .*--target .+/onnxruntime-gpu\S* (\S+\d)", text)[1] for text in texts})
        == 1
    )


@pytest.mark.slow
def test_the_real_cuda_build_serves_on_the_cpu_and_names_the_library_that_a_card_lacks(stub_t4, tmp_path):
    build = re.search(r"onnxruntime-gpu==[\d.]+", (ROOT / "deploy/Dockerfile").read_text())[0]
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path / "build",
        build,
    ]
    subprocess.run(install, check=True)
    model = onnx.load(path := onnx_file(tmp_path / "m.onnx"))
    model.ir_version = onnx.IR_VERSION  # which is newer than that build reads
    onnx.save(model, path)
    environment = os.environ | stub_t4 | {"PYTHONPATH": str(tmp_path / "build")}
    said = tagserve_process("doctor", path, env=environment, check=False).stdout
    assert "It can't run on GPU 0. ONNX Runtime lacks a library: libcurand.so.10" in said, said
