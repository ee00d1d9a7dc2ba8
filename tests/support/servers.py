"""Real servers, as a user starts them."""

import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak.callers import ask_each_protocol
from serve_app import Client
from serve_app.cli import main
from serve_app.client.shared_http import SharedHttp
from serve_app.launch.cluster import free_port

TAGSERVE = [sys.executable, "-m", "serve_app"]
NO_SCALE = {"TAGSERVE_SCALE": ""}


def tagserve(*arguments, check=True, cwd=".", env=None):
    """Runs a command in this process, which spares a second or more of imports."""
    with chdir(cwd), patch.dict(os.environ, env or {}):
        ran = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert not check or ran.exit_code == 0, ran.output
    return subprocess.CompletedProcess(arguments, ran.exit_code, ran.stdout, ran.stderr)


def tagserve_process(*arguments, check=True, **options):
    """For commands that start Ray, use a card, or must not find TensorFlow already imported."""
    result = subprocess.run(
        [*TAGSERVE, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def wait_until(condition, seconds=120, explain=lambda: ""):
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"still not so after {seconds} s. {explain()}"
        time.sleep(min(0.2, 0.02 + waited / 20))  # asking often would take the cores from what is awaited
    return result


def ray_token():
    return (Path.home() / ".ray/auth_token").read_text().strip()


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


def end(process, seconds=60):
    """Stops a process that we started, and whatever it leaves of its own."""
    try:
        family = psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        family = []
    process.terminate()
    try:
        process.wait(seconds)
    finally:
        process.kill()
        for child in alive(family):
            with suppress(psutil.NoSuchProcess):
                child.kill()


class Watched:
    """Questions about the server at `self.url`."""

    def connect(self, port, key=None, certificate=None):
        self.port, self.access = port, {"key": key, "certificate": certificate}
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{port}"
        self.tls = ssl.create_default_context(cafile=certificate) if certificate else None
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = SharedHttp(
            base_url=self.url, timeout=180, trust_env=False, headers=headers, verify=self.tls or False
        )
        self.client = Client(self.url, retries=0, api_key=key, ca_file=certificate)

    def get(self, path):
        """None while nothing listens."""
        with suppress(httpx.TransportError):
            return self.http.get(path)

    def model(self, tag):
        reply = self.get(f"/models/{tag}")
        return reply.json() if reply and reply.is_success else None

    def states(self, tag):
        return [(each["version"], each["state"]) for each in (self.model(tag) or {}).get("versions", [])]

    def wait_for(self, tag, *states):
        """Until the tag has exactly these (version, state) pairs."""
        wait_until(lambda: self.states(tag) == list(states), explain=lambda: self.model(tag))

    def pids(self, tag):
        return sorted(each["pid"] for each in (self.model(tag) or {}).get("replicas", []))


class Server(Watched):
    """`tagserve run`, on free ports."""

    def __init__(
        self,
        models,
        *flags,
        env=None,
        cwd=None,
        wait=True,
        port_flags=("--http-port", "--grpc-port"),
        **access,
    ):
        self.models = models
        self.connect(free_port(), **access)
        self.grpc_port, self.tcp_port = free_port(), free_port()
        self.grpc = f"127.0.0.1:{self.grpc_port}"
        ports = [
            f"{port_flags[0]}={self.port}",
            f"{port_flags[1]}={self.grpc_port}",
            f"--tcp-port={self.tcp_port}",
        ]
        self._log = tempfile.NamedTemporaryFile("w", suffix=".log")  # noqa: SIM115
        command = [*TAGSERVE, "run", *([models] if models else []), *ports, *flags]
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )
        if wait:
            try:
                self.wait_to_say("Try: curl", seconds=600)
            except BaseException:
                end(self.process)
                raise

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def printed(self, title):
        """An address from the start-up message."""
        return re.search(rf"(?m)^{title} +(\S+)", self.output)[1]

    def wait_to_say(self, text, seconds=120):
        wait_until(
            lambda: text in self.output or self.process.poll() is not None, seconds, lambda: self.output
        )
        assert text in self.output, self.output

    def ask_each_protocol(self, tag, image, **access):
        return ask_each_protocol(self.port, self.grpc_port, self.tcp_port, tag, image, **self.access | access)

    def open(self, port):
        """A bare connection."""
        connection = socket.create_connection(("127.0.0.1", port), 60)
        return self.tls.wrap_socket(connection, server_hostname="127.0.0.1") if self.tls else connection

    def metric(self, name, **labels):
        """The sum of its series that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (each for family in families for each in family.samples if each.name == f"tagserve_{name}")
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find(self, title):
        """The server's own Ray workers whose title matches."""
        found = []
        for process in alive(self.family()):
            with suppress(psutil.Error):
                found += [process] if re.match(rf"ray::\S*{title}", " ".join(process.cmdline())) else []
        return found

    def kill(self, pid):
        assert pid in [process.pid for process in self.family()]
        os.kill(pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.client.close()
        end(self.process)
