"""TensorFlow's own GPU code, on libraries that claim to be a T4. Nothing is computed there."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from deployments.machine.libraries import has_cuda_libraries
from tests.support import models
from tests.support.data import ROOT
from tests.support.images import pixels, png
from tests.support.inprocess import Loaded, prepare_all
from tests.support.servers import Server, tagserve, tagserve_process


@pytest.fixture(scope="module")
def ended(stub_t4, tmp_path_factory):
    def halves(x):
        return {"y": tf.reduce_sum(tf.tile(x[:, ::2] + x[:, 1::2], [1, 4, 4, 1]), [1, 2])}

    def network(x):
        kernel = np.random.default_rng(0).random((192, 16), np.float32)
        return {"y": tf.nn.softmax(tf.reshape(x, [-1, 192]) @ kernel)}

    paths = [
        models.export(tmp_path_factory.mktemp("m"), function, x=[None, side, side, 3])
        for function, side in ((halves, None), (network, 8))
    ]
    command = [sys.executable, "-m", "tests.support.stub_driver.calls"]
    command += [Loaded(path).snapshot.folder for path in paths]
    ran = subprocess.run(command, env=os.environ | stub_t4, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    return json.loads(ran.stdout)


@pytest.mark.parametrize(
    ("call", "code", "says"),
    [
        ("wrong shape", "bad_tensor", "The model failed: required broadcastable shapes."),
        ("too large", "too_large", "OOM when allocating tensor with shape[1,4000,8000,3]"),
        ("libraries", "model_error", "cuBLAS did not start, so the CUDA libraries are broken"),
    ],
)
def test_an_error_on_a_card_names_its_cause(ended, call, code, says):
    assert ended["fits"] is None
    assert ended[call]["code"] == code and ended[call]["text"].startswith(says)


def test_a_peak_counts_from_the_last_look(ended):
    assert ended["peaks"][0] > 2000 * 2000 * 3 * 4 > 2**20 > ended["peaks"][1]


def test_float16_leaves_the_softmax_in_float32(ended):
    assert (ended["types"]["MatMul"], ended["types"]["Softmax"]) == (tf.float16, tf.float32)


@pytest.mark.slow
def test_a_server_with_broken_libraries_answers_from_the_cpu_and_shows_it(stub_t4, tmp_path):
    models.save(model := models.classifier(), tmp_path / "pets.keras")
    prepare_all(tmp_path)
    with Server(tmp_path, "--no-dashboard", env=stub_t4) as server:
        answer = server.client["pets"].predict(png(0), raw=True).outputs["output_0"]
        np.testing.assert_allclose(answer, model(np.float32([pixels(0)]) / 255)[0], atol=1e-5)
        assert "did not start" in server.model("pets")["fallback"]
        assert "did not start" in tagserve("status", "--url", server.url).stdout
        assert "failed to create cublas handle" in server.output
        assert "installed without" not in server.output


def test_a_card_without_the_gpu_extra_is_the_first_thing_said(stub_t4, tmp_path):
    if has_cuda_libraries():
        pytest.skip("the CUDA libraries are installed")
    (tmp_path / "driver").mkdir()
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (tmp_path / "driver" / name).symlink_to(f"{stub_t4['LD_LIBRARY_PATH']}/{name}")
    driver = stub_t4 | {"LD_LIBRARY_PATH": str(tmp_path / "driver")}
    with Server(tmp_path, "--no-dashboard", env=driver, wait=False) as server:
        server.wait_to_say("\n")
        assert "has a GPU, but tagserve was installed without" in server.output.splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "lines"),
    [
        (
            {},
            [
                "Tesla T4, 14.6 GiB of which 0",
                "ok      limit held",
                "FAILED  matrix product: No blas support",
                "FAILED  convolution: No ",
                "TensorFlow says: failed to create cublas handle",
                "/libcublas.so.12",
            ],
        ),
        ({"STUB_NO_VMM": "1"}, ["FAILED  visible: TensorFlow needs CUDA's virtual memory management"]),
        ({"STUB_USED_MB": "14500"}, ["of which 14.2 GiB in use", "FAILED  visible: Only 412 MB are free"]),
    ],
)
def test_the_doctor_names_the_fault(stub_t4, variables, lines):
    result = tagserve_process("doctor", env=os.environ | stub_t4 | variables, check=False)
    assert result.returncode == 1 and all(line in result.stdout for line in lines), result.stdout


@pytest.mark.slow
def test_a_share_that_is_too_small_is_named(stub_t4, tmp_path):
    def wide(x):
        return {"y": tf.reduce_sum(tf.tile(x, [1, 256, 256, 1]), [1, 2])}

    path = models.export(tmp_path, wide, "gpu: 0.04\nengine: tensorflow", x=[None, 16, 16, 3])
    said = tagserve_process("doctor", path, env=os.environ | stub_t4, check=False).stdout
    assert "does not fit in its 128 MB of the card. OOM when allocating tensor" in said
