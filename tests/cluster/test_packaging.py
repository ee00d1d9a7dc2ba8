"""The project, installed as users install it, does its main job away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support import toy
from tests.support.data import ROOT
from tests.support.servers import Server

pytestmark = pytest.mark.slow

MAIN_JOB = """
import httpx, serve_app, sys, tagserve
assert serve_app.__file__.startswith(sys.prefix)
with tagserve.serve_models("models") as models:
    assert httpx.get(models.url + "/docs", trust_env=False).is_success
    print(models["digits"].predict("models/digits/seven.png").label)
"""


CLIENT_JOB = """
import importlib.util, numpy, serve_app, sys, tagserve
from tagserve import *
assert Client is serve_app.Client and serve_app.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["ray", "tensorflow", "openvino"]))
model = Client(sys.argv[1])["m"]
print(model.predict(numpy.zeros((16, 16, 3), "uint8")).outputs["output_0"][0])
print(model.predict_tensors(numpy.ones((1, 16, 16, 3), "float32"))["output_0"][0, 0])
try:
    serve_models(".")
except ImportError as error:
    print(error)
"""


@pytest.fixture
def run(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        result = subprocess.run(
            list(map(str, command)),
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=1500,
        )
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
        return result.stdout

    return run


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = toy.write(tmp_path_factory.mktemp("served") / "m", 5, "image: {scale: 0..1}")
    with Server(model.parent, "--no-dashboard", env=toy.ENVIRONMENT) as started:
        yield started


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_client_alone_is_small_and_gets_an_answer(source, tmp_path, run, server):
    target = f"git+file://{ROOT}#subdirectory=client"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT / "client")
        (target,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", target)
    assert int(run("du", "-sm", "env").split()[0]) < 200
    image, tensor, refusal = run("env/bin/python", "-c", CLIENT_JOB, server.url).splitlines()
    assert (image, tensor) == ("5.0", "6.0") and "Only tagserve's client is installed" in refusal


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_serves_the_demo(source, tmp_path, run):
    target = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (target,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", target)
    run("env/bin/tagserve", "demo", "--build-only", "models")
    assert run("env/bin/python", "-c", MAIN_JOB).strip() == "7"
    run("rm", "-r", "env")  # gigabytes, which pytest would keep
