"""Ray clusters of several nodes on this machine, started by `ray start` and kept on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from serve_app.launch.cluster import free_port
from tests.support.servers import Watched, alive, end, wait_until

BIN = Path(sys.executable).parent

# The `ray` command. It takes the switch that keeps Ray on loopback to mean that no node may join,
# so the command alone is told otherwise; the code that picks addresses still sees the switch.
RAY = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


class RayCluster:
    def __init__(self):
        # Short, because Ray puts sockets in it.
        self.home = Path(tempfile.mkdtemp(prefix="ray"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
        self.port, self.dashboard_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.dashboard = f"http://127.0.0.1:{self.dashboard_port}"
        self.env = {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "DASHBOARD_METRIC_PORT": str(free_port()),
            "AUTOSCALER_METRIC_PORT": str(free_port()),
        }
        self._processes = []

    def start_head(self, *flags, **env):
        self._start("--head", f"--port={self.port}", f"--dashboard-port={self.dashboard_port}", *flags, **env)
        wait_until(lambda: self.nodes())

    def add_worker(self, *flags, hide=None):
        """It has a cache of its own, and with `hide` can't see that folder."""
        before = self.nodes()
        prefix = (
            ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hide] if hide else []
        )
        cache = tempfile.mkdtemp(dir=self.home)
        process = self._start(f"--address={self.address}", *flags, prefix=prefix, TAGSERVE_CACHE=cache)
        (node,) = wait_until(lambda: process.poll() is not None or self.nodes() - before)
        family = alive(psutil.Process(process.pid).children(recursive=True))
        assert {
            each.laddr.ip.removeprefix("::ffff:") for child in family for each in child.net_connections()
        } <= {"127.0.0.1"}
        return node, process

    def lose(self, process):
        family = psutil.Process(process.pid).children(recursive=True)
        for each in (process, *alive(family)):
            each.kill()

    def api(self, path):
        try:
            headers = {"authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
            reply = httpx.get(self.dashboard + path, headers=headers, trust_env=False, timeout=60)
        except httpx.TransportError:
            return None
        return reply.json() if reply.is_success else None

    def nodes(self):
        found = self.api("/api/v0/nodes")
        return (
            {node["node_id"] for node in found["data"]["result"]["result"] if node["state"] == "ALIVE"}
            if found
            else set()
        )

    def apps(self):
        return {
            name: app["status"] for name, app in self.api("/api/serve/applications/")["applications"].items()
        }

    def run(self, *command):
        result = subprocess.run(
            list(map(str, command)), env=os.environ | self.env, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stdout + result.stderr

    def python(self, script):
        connect = f"import ray; from ray import serve; ray.init({self.address!r})\n"
        self.run(sys.executable, "-c", connect + script)

    def deploy(self, config):
        (path := self.home / "serve.yaml").write_text(json.dumps(config))
        self.run(BIN / "serve", "deploy", path, "--address", self.dashboard)

    def spawn(self, *command, **env):
        with (self.home / f"{len(self._processes)}.log").open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | self.env | env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def _start(self, *flags, prefix=(), **env):
        ports = ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
        memory = f"--object-store-memory={200 * 2**20}"
        return self.spawn(
            *prefix,
            sys.executable,
            "-c",
            RAY,
            "start",
            "--block",
            "--disable-usage-stats",
            memory,
            *ports,
            *flags,
            **env,
        )

    def __enter__(self):
        return self

    def __exit__(self, failure, *details):
        for process in reversed(self._processes):
            end(process)
        if not failure:
            shutil.rmtree(self.home, ignore_errors=True)


def watching(port):
    (watched := Watched()).connect(port)
    return watched


def can_hide_folders():
    return bool(shutil.which("unshare")) and not subprocess.run(["unshare", "--mount", "true"]).returncode
