"""Starts servers on loopback, loads them with wrk, and reports."""

import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import httpx
import psutil

from deployments.model.cache import default_folder
from serve_app.cluster import free_port
from serve_app.photos import find_photos

TAGSERVE = [sys.executable, "-m", "serve_app"]

_WRK_SCRIPT = Path(__file__).with_name("photos.lua")


@dataclass(frozen=True)
class Running:
    port: int
    process: psutil.Process

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def workers(self, title: str) -> list[psutil.Process]:
        """Its own Ray workers whose title holds this."""
        return [
            each
            for each, words in self._each(psutil.Process.cmdline)
            if re.match(rf"ray::\S*{title}", " ".join(words))
        ]

    def memory_mb(self) -> float:
        """Of all its processes, with shared pages counted once."""
        return sum(memory.pss for _, memory in self._each(psutil.Process.memory_full_info)) / 2**20

    def cpu_seconds(self) -> float:
        return sum(times.user + times.system for _, times in self._each(psutil.Process.cpu_times))

    def _each(self, read: Callable[[psutil.Process], Any]) -> Iterator[tuple[psutil.Process, Any]]:
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                yield process, read(process)


def demo_models() -> Path:
    folder = default_folder() / "demo"
    subprocess.run([*TAGSERVE, "demo", "--build-only", str(folder)], check=True, stdout=subprocess.DEVNULL)
    if not (folder / "animals").exists():
        sys.exit("The benchmarks need the demo's ResNet. Run `make demo` once while online.")
    return folder


def photos_in(folder: str | None) -> list[Path]:
    return list(find_photos([folder])) if folder else [Path(str(files("serve_app.demo") / "cat.jpg"))]


def wait_until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.1)


@contextmanager
def running(
    command: Callable[[int], Sequence[object]], env: dict[str, str] | None = None
) -> Iterator[Running]:
    """`command` is given a free port, on which the server must answer /readyz."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def ready() -> bool:
        if process.poll() is not None:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace")[-3000:])
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz", trust_env=False).is_success
        return False

    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, command(port))), stdout=log, stderr=log, env=env)
        try:
            wait_until(ready)
            yield Running(port, process)
        finally:
            family = [process, *process.children(recursive=True)] if process.poll() is None else []
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            for straggler in psutil.wait_procs(family, timeout=30)[1]:
                straggler.kill()


def tagserve_run(
    models: Path, *flags: object, prefix: Sequence[object] = ()
) -> Callable[[int], Sequence[object]]:
    return lambda port: [*prefix, *TAGSERVE, "run", models, "--http-port", port, "--grpc-port", 0, *flags]


def rate(url: str, photos: Sequence[Path], clients: int, seconds: int) -> float:
    """Requests per second, each of one photo. A single failed request voids the run."""
    if not shutil.which("wrk"):
        sys.exit("The benchmarks need wrk: apt install wrk, or brew install wrk.")
    command = [
        "wrk",
        "-t1",
        f"-c{clients}",
        f"-d{seconds}s",
        "--timeout=60s",
        "-s",
        _WRK_SCRIPT,
        url,
        "--",
        *photos,
    ]
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
    summary = json.loads(output.splitlines()[-1])
    if summary["failed"]:
        sys.exit(f"{summary['failed']} requests to {url} failed.")
    return float(summary["requests"] / summary["seconds"])


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def verdict(what: str, ratio: float, at_least: float = 0, at_most: float = float("inf")) -> bool:
    met = at_least <= ratio <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:.2f}"
    print(f"{what}: {ratio:.2f} ({target}: {'met' if met else 'MISSED'})")
    return met
