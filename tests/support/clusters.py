"""Ray clusters of several nodes on this machine, started by `ray start` and kept on loopback."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)
from ray.autoscaler._private.util import prepare_config

from serve_app.launch.cluster import free_port
from tests.support.data import ROOT
from tests.support.servers import Watched, alive, end, wait_until

BIN = Path(sys.executable).parent
OBJECT_STORE_BYTES = 200 * 2**20

# The `ray` command. It takes the switch that keeps Ray on loopback to mean that no node may join,
# so the command alone is told otherwise; the code that picks addresses still sees the switch.
RAY = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


def cluster_yaml():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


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

    def start_autoscaling_head(self, idle_seconds=None, env=None):
        """cluster.yaml's head, with the autoscaler that `ray up` gives it and fake T4 workers.

        The workers are children of the head, so `env` reaches every node. Ray's fake provider ends a
        worker through the handles of the processes that it started, and touches no other.
        """
        config = prepare_config(cluster_yaml())
        types = {name: each | {"node_config": {}} for name, each in config["available_node_types"].items()}
        head = types.pop(config["head_node_type"])
        for each in types.values():
            each["resources"]["object_store_memory"] = OBJECT_STORE_BYTES
        config |= {name: [] for name in config if name.endswith("commands")} | {
            "provider": {
                # By its own name, the provider would need a file of defaults that Ray's wheel lacks.
                "type": "external",
                "module": f"{FakeMultiNodeProvider.__module__}.{FakeMultiNodeProvider.__name__}",
                "gcs_address": self.address,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "available_node_types": types | {FAKE_HEAD_NODE_TYPE: head | {"max_workers": 0}},
            "head_node_type": FAKE_HEAD_NODE_TYPE,
            "file_mounts": {},
        }
        if idle_seconds is not None:
            config["idle_timeout_minutes"] = idle_seconds / 60
        (self.home / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
        as_ray_up = {
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE,
        }
        self.env |= env or {}
        self._start_as_written(
            "head",
            head["resources"],
            f"--dashboard-port={self.dashboard_port}",
            RAY_FAKE_CLUSTER="1",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            **as_ray_up,
        )

    def add_t4(self):
        """A worker that cluster.yaml's own line starts."""
        resources = cluster_yaml()["available_node_types"]["t4"]["resources"]
        return self._start_as_written("worker", resources, RAY_HEAD_IP="127.0.0.1")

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

    def gpu_nodes(self):
        found = wait_until(lambda: self.api("/api/v0/nodes"))["data"]["result"]["result"]
        return {
            node["node_id"]
            for node in found
            if node["state"] == "ALIVE" and node["resources_total"].get("GPU")
        }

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
        return self.spawn(*prefix, sys.executable, "-c", RAY, "start", *_beside_other_nodes(), *flags, **env)

    def _start_as_written(self, kind, resources, *flags, **env):
        """Runs cluster.yaml's `ray start` line in a shell, and never the line before it."""
        (line,) = [each for each in cluster_yaml()[f"{kind}_start_ray_commands"] if "ray start" in each]
        assert re.fullmatch(r"ulimit -n \d+; (unset \w+; )?~/venv/bin/ray start [^;&|`(\n]*", line), line
        (ray := self.home / "venv/bin/ray").parent.mkdir(parents=True, exist_ok=True)
        ray.write_text(
            f'#!/bin/sh\ntest "$1" = start && exec {shlex.join([sys.executable, "-c", RAY])} "$@"\n'
        )
        ray.chmod(0o755)
        offered = [f"--num-cpus={resources['CPU']}", f"--num-gpus={resources.get('GPU', 0)}"]
        added = shlex.join([*_beside_other_nodes(), *offered, *flags])
        before = self.nodes()
        process = self.spawn("bash", "-c", f"{line.replace('6379', str(self.port))} {added}", **env)
        started = wait_until(lambda: process.poll() is not None or self.nodes() - before)
        assert process.poll() is None, f"it ended; its log is in {self.home}"
        return started.pop()

    def __enter__(self):
        return self

    def __exit__(self, failure, *details):
        for process in reversed(self._processes):
            running = process.poll() is None  # or its id may be somebody else's by now
            end(process)
            if running:
                _end_session(process.pid)
        if not failure:
            shutil.rmtree(self.home, ignore_errors=True)


def _beside_other_nodes():
    return [
        "--block",
        "--disable-usage-stats",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        "--min-worker-port=0",
        "--max-worker-port=0",
        f"--dashboard-agent-listen-port={free_port()}",
    ]


def _end_session(leader):
    """A node that the autoscaler launched while the head was stopping is nobody's child any more."""
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(pid) == leader:
                psutil.Process(pid).kill()


def watching(port):
    (watched := Watched()).connect(port)
    return watched


def can_hide_folders():
    return bool(shutil.which("unshare")) and not subprocess.run(["unshare", "--mount", "true"]).returncode
