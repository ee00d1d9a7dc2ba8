"""The project, installed as users install it, does its main job away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support.data import ROOT

pytestmark = pytest.mark.slow

MAIN_JOB = """
import httpx, serve_app, sys
assert serve_app.__file__.startswith(sys.prefix)
with serve_app.serve_models("models") as models:
    assert httpx.get(models.url + "/docs", trust_env=False).is_success
    print(models["digits"].predict("models/digits/seven.png").label)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_serves_the_demo(source, tmp_path):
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

    target = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (target,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", target)
    run("env/bin/tagserve", "demo", "--build-only", "models")
    assert run("env/bin/python", "-c", MAIN_JOB).strip() == "7"
    run("rm", "-r", "env")  # gigabytes, which pytest would keep
