"""The deployment files, given to the real programs that can run without a cloud."""

import os
import re
import shutil
import subprocess
import sys

import httpx
import psutil
import pytest
import yaml

from serve_app.launch.cluster import free_port
from tests.support import logical_cards
from tests.support.clusters import RayCluster, cluster_yaml, watching
from tests.support.data import ROOT
from tests.support.images import png
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

# Of the systems that cluster.yaml and the Dockerfile name. Debian 13 has 2.41, which uv doesn't know.
GLIBC = {"ubuntu-24.04": "2_39", "trixie": "2_40"}
CONSTRAINTS = ("constraints.txt", "deploy/constraints-cuda.txt")


def on_free_ports(config, models):
    """The Serve config as shipped, but for its folder and ports. Also returns its server and proxy port."""
    server, proxy = watching(free_port()), free_port()
    config.setdefault("http_options", {})["port"] = proxy
    config["applications"][0]["args"] |= {"models": str(models), "http_port": server.port, "grpc_port": 0}
    return config, server, proxy


def test_cluster_yaml_s_head_and_serve_yaml_bring_up_a_t4_and_listen_on_loopback(numbered, tmp_path):
    numbered(1, tmp_path / "m")
    config, server, proxy = on_free_ports(yaml.safe_load((ROOT / "deploy/serve.yaml").read_text()), tmp_path)
    with RayCluster() as cluster:
        cluster.start_autoscaling_head(env=logical_cards.ENVIRONMENT)
        cluster.python("from ray.autoscaler.v2.utils import is_autoscaler_v2 as v2; assert v2(True)")
        assert not cluster.gpu_nodes()
        cluster.deploy(config)
        wait_until(lambda: server.states("m") == [(1, "ready")], 300, lambda: server.model("m"))
        assert server.model("m")["replicas"][0]["node"] in cluster.gpu_nodes()
        assert int(server.client["m"].predict(png(0)).outputs["output_0"].item()) == 1
        listening = [each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        assert {each for each in listening if each.port in (proxy, server.port)} == {
            ("127.0.0.1", proxy),
            ("127.0.0.1", server.port),
        }


def test_kuberay_would_send_no_traffic_until_the_models_have_loaded(numbered, tmp_path):
    """KubeRay switches once every Serve app is RUNNING, and to each pod whose proxy is healthy."""
    numbered(2, tmp_path / "m")
    spec = next(yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text()))["spec"]
    config, server, proxy = on_free_ports(yaml.safe_load(spec["serveConfigV2"]), tmp_path)
    config["http_options"]["host"] = config["applications"][0]["args"]["host"] = "127.0.0.1"
    with RayCluster() as cluster:
        cluster.env |= logical_cards.ENVIRONMENT

        def would_switch():
            return set(cluster.apps().values()) == {"RUNNING"}

        cluster.start_head(
            f"--num-cpus={spec['rayClusterConfig']['headGroupSpec']['rayStartParams']['num-cpus']}"
        )
        (head,) = cluster.nodes()
        cluster.deploy(config)
        wait_until(lambda: cluster.apps().get("tagserve") == "RUNNING")
        wait_until(lambda: server.states("m") == [(1, "loading")], explain=lambda: server.model("m"))
        # The model's own app holds KubeRay back only from now on, so the gate must do so by itself.
        assert cluster.apps()["tagserve-ready"] == "DEPLOYING"

        worker = cluster.add_t4()
        wait_until(would_switch, 300, cluster.apps)
        assert server.get("/readyz").is_success
        assert server.model("m")["replicas"][0]["node"] == worker
        assert cluster.api("/api/serve/applications/")["proxies"].keys() == {head}
        for path in ("/-/healthz", "/readyz"):
            assert httpx.get(f"http://127.0.0.1:{proxy}{path}", trust_env=False, timeout=60).is_success


def test_serve_deploy_with_no_key_needs_loopback_or_anonymous(numbered, tmp_path):
    numbered(1, tmp_path / "m")
    beyond = "127.1"  # the system takes it for loopback, and tagserve does not
    app = {"name": "tagserve", "import_path": "serve_app:build", "args": {}}
    config, server, proxy = on_free_ports({"applications": [app], "http_options": {"host": beyond}}, tmp_path)
    with RayCluster() as cluster:

        def status():
            return str(cluster.api("/api/serve/applications/")["applications"].get("tagserve"))

        cluster.start_head("--num-cpus=2")
        for arguments, says in (
            ({"host": beyond}, f"--host {beyond} would"),
            ({"host": "127.0.0.1"}, "proxy would"),
        ):
            app["args"] |= arguments
            cluster.deploy(config)
            wait_until(lambda: "DEPLOY_FAILED" in status() and says in status(), explain=status)  # noqa: B023
            assert server.get("/healthz") is None
        app["args"]["anonymous"] = True
        cluster.deploy(config)
        wait_until(lambda: server.states("m") == [(1, "ready")], 300, status)
        assert (
            watching(proxy).http.post("/predict/m", content=png(0), headers={"host": "a.example"}).is_success
        )


def targets():
    config = cluster_yaml()
    (python,) = re.findall(r"version=([\d.]+)", " ".join(config["setup_commands"]))
    (system,) = re.findall(r"ubuntu-[\d.]+", config["available_node_types"]["t4"]["node_config"]["ImageId"])
    yield python, system
    yield re.search(
        r"(?m)^FROM python:([\d.]+)-slim-(\w+)", (ROOT / "deploy/Dockerfile").read_text()
    ).groups()
    yield from (("3.12", system), ("3.13", system))  # the others that `make` may pick


@pytest.mark.skipif(not shutil.which("uv"), reason="uv is not on PATH")
@pytest.mark.parametrize(("python", "system"), list(targets()))
def test_the_pins_have_wheels_and_leave_nothing_open(python, system):
    result = subprocess.run(
        [
            *("uv", "pip", "compile", "pyproject.toml", "--extra=gpu", "--extra=s3", "--only-binary=:all:"),
            *("--no-annotate", "--no-header", "--no-python-downloads", f"--python={sys.executable}"),
            *(f"--constraint={name}" for name in CONSTRAINTS),
            f"--python-version={python}",
            f"--python-platform=x86_64-manylinux_{GLIBC[system]}",
        ],
        cwd=ROOT,
        env=os.environ | {"UV_NATIVE_TLS": "1"},  # trust the certificates that the system does
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    pins = " ".join((ROOT / name).read_text() for name in CONSTRAINTS).lower()
    pinned = re.sub(r"[._](?=\S*==)", "-", pins).split()
    assert {each for each in result.stdout.split() if not each.startswith("setuptools==")} <= set(pinned)
