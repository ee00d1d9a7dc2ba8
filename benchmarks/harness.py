"""Starts servers on loopback, and reports."""

import argparse
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from serve_app.launch.cluster import free_port

TAGSERVE = [sys.executable, "-m", "serve_app"]
WAKING_SECONDS = 0.3  # of uncounted load, since the system may page out what stands still

_CATCH_UP_SECONDS = 0.7  # for Ray's timers, which came due while it was frozen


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

    def processes(self) -> int:
        return 1 + len(self.process.children(recursive=True))

    def cpu_seconds(self) -> float:
        return sum(times.user + times.system for _, times in self._each(psutil.Process.cpu_times))

    def freeze(self) -> None:
        """So that it takes nothing from the server whose turn it is."""
        list(self._each(psutil.Process.suspend))

    def thaw(self) -> None:
        list(self._each(psutil.Process.resume))

    @contextmanager
    def thawed(self) -> Iterator[None]:
        self.thaw()
        time.sleep(_CATCH_UP_SECONDS if self.workers("") else 0)
        yield
        self.freeze()

    def _each(self, read: Callable[[psutil.Process], Any]) -> Iterator[tuple[psutil.Process, Any]]:
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                yield process, read(process)


def parser(description: str | None, seconds: float = 5, rounds: int = 3) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--photos", help="a folder of JPEGs; by default the demo's one photo")
    made.add_argument("--rounds", type=int, default=rounds)
    made.add_argument("--seconds", type=float, default=seconds, help="for each measurement")
    return made


def wait_until(condition: Callable[[], object], seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.1)


def _is_ready(url: str) -> bool:
    return httpx.get(f"{url}/readyz", trust_env=False).is_success


@contextmanager
def running(
    command: Callable[[int], Sequence[object]],
    env: dict[str, str] | None = None,
    is_ready: Callable[[str], bool] = _is_ready,
) -> Iterator[Running]:
    """`command` is given a free port."""

    def ready() -> bool:
        if process.poll() is not None:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace")[-3000:])
        with suppress(httpx.TransportError):
            return is_ready(server.url)
        return False

    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, command(port := free_port()))), stdout=log, stderr=log, env=env)
        server = Running(port, process)
        try:
            wait_until(ready)
            yield server
        finally:
            family = []
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                server.thaw()
                process.terminate()
                psutil.wait_procs([process], timeout=20)
            for straggler in family:
                with suppress(psutil.NoSuchProcess):
                    straggler.kill()


def tagserve_run(
    models: Path, *flags: object, prefix: Sequence[object] = ()
) -> Callable[[int], Sequence[object]]:
    return lambda port: [*prefix, *TAGSERVE, "run", models, "--http-port", port, "--grpc-port", 0, *flags]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def in_turns(rounds: int, title: str, trials: dict[str, Callable[[], float]]) -> dict[str, float]:
    results = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]
    return report(title, {name: [each[name] for each in results] for name in trials})


def report(title: str, results: dict[str, list[float]]) -> dict[str, float]:
    """Prints each one's median with its range, and gives the medians."""
    print(f"\n{title}: median (range) of {max(map(len, results.values()))} rounds")
    for name, values in results.items():
        print(f"  {name:36}{spread(values)}", flush=True)
    return {name: statistics.median(values) for name, values in results.items()}


def verdict(what: str, ratio: float, at_least: float = 0, at_most: float = float("inf")) -> bool:
    met = at_least <= ratio <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:.3g}"
    print(f"{what}: {ratio:.2f} ({target}: {'met' if met else 'MISSED'})", flush=True)
    return met
