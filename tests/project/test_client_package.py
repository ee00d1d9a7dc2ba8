"""The client's own package, and the name `tagserve`."""

import subprocess
import sys
import tomllib

import serve_app
import tagserve
from tests.support.data import ROOT

WHOLE, CLIENT = (tomllib.loads((ROOT / each / "pyproject.toml").read_text()) for each in ("", "client"))


def test_each_public_name_loads_under_both_packages():
    names = "AsyncClient AsyncModel Box ClassScore Client Model Outputs Prediction TagserveError build serve_models"
    assert dir(tagserve) == names.split()
    for name in names.split():
        assert getattr(tagserve, name).__name__ == name and getattr(tagserve, name) is getattr(
            serve_app, name
        )


def test_the_client_follows_the_server_and_neither_needs_the_other():
    whole, client = WHOLE["project"], CLIENT["project"]
    assert client["version"] == whole["version"] and set(client["dependencies"]) < set(whole["dependencies"])
    assert "tagserve" not in str([whole["dependencies"], whole["optional-dependencies"]])


def test_the_client_imports_only_what_its_package_holds():
    script = "import deployments.contract.tensors, serve_app.client, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    homes = {
        name.rpartition(".")[0] or name for name in loaded if name.startswith(("serve_app", "deployments"))
    }
    assert homes <= set(CLIENT["tool"]["setuptools"]["packages"])
