"""Runs each trial against one server with default limits. Name some to run only those."""

import argparse
import asyncio
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks import harness, wrk
from benchmarks.models import copy, photos_for
from benchmarks.soak import flood, mixed
from benchmarks.soak.callers import connected
from serve_app import Client, TagserveError
from serve_app.launch.cluster import free_port

_TAGS = {"one": 1, "two": 2}
_REQUESTS = 100_000
_KILLS = 20
_FLOOD_SECONDS = 40
_FLOOD_CONNECTIONS = 2600  # more than the queue holds


class Soak:
    def __init__(
        self, server: harness.Running, ports: dict[str, int], models: Path, photos: list[Path]
    ) -> None:
        self._server, self._ports, self._models, self._photos = server, ports, models, photos
        self._client = Client(server.url, retries=0)

    async def mixed(self) -> bool:
        memory: list[float] = []

        def measure(number: int) -> bool:
            if number % (_REQUESTS // 50) == 0:
                memory.append(self._server.memory_mb())
            return True

        start = time.perf_counter()
        outcomes = await self._load(_REQUESTS, 48, measure)
        first, last = statistics.mean(memory[1:6]), statistics.mean(memory[-5:])
        print(f"Mixed requests in {time.perf_counter() - start:.0f} s: {dict(outcomes)}")
        print(f"Memory, MB: {first:.0f} in the first tenth, {last:.0f} in the last")
        return harness.verdict("memory last / first", last / first, at_most=1.05) & _all_right(outcomes)

    async def kills(self) -> bool:
        def replicas() -> set[int]:
            return {each["pid"] for each in self._client["one"].describe()["replicas"]}

        def kill_a_replica() -> float:
            victim = min(replicas())
            return self._kill(victim, lambda: len(replicas() - {victim}) == 2)

        def kill_and_deploy(title: str) -> float:
            """It has recovered when a new model gets served."""
            (victim,) = self._server.workers(title)
            shutil.copytree(self._models / "two", self._models / title)
            return self._kill(victim.pid, lambda: self._answers(title))

        met = True
        for name, work in {
            f"{_KILLS} replicas, until two run again": lambda: [kill_a_replica() for _ in range(_KILLS)],
            "the Supervisor, until it has deployed a new model": lambda: [kill_and_deploy("Supervisor")],
            "Serve's controller, likewise": lambda: [kill_and_deploy("ServeController")],
        }.items():
            killing = asyncio.create_task(asyncio.to_thread(work))
            outcomes = await self._load(10**7, 4, lambda _, killing=killing: not killing.done())
            print(f"Killing {name}: {harness.spread(await killing)} s; {dict(outcomes)}")
            met &= _all_right(outcomes)
        (router,) = self._server.workers("Router")
        seconds = self._kill(router.pid, lambda: self._answers("one"))
        print(f"Killing the router, until it answers: {seconds:.1f} s")
        return met

    async def overload(self) -> bool:
        photos = [photo.read_bytes() for photo in self._photos]
        peak = max(wrk.load(self._server.url, ["/predict/animals"], photos, 32, 10).rate for _ in range(2))
        memory = [self._server.memory_mb()]
        flooding = asyncio.create_task(
            flood.at_a_fixed_rate(
                self._ports["http"], "animals", photos, 10 * peak, _FLOOD_SECONDS, _FLOOD_CONNECTIONS
            )
        )
        for _ in range(2):
            await asyncio.sleep(_FLOOD_SECONDS / 2 - 1)
            memory.append(await asyncio.to_thread(self._server.memory_mb))
        # The first quarter fills the queue.
        replies = [each for each in await flooding if each[0] > _FLOOD_SECONDS / 4]
        rates = {
            status: count / (0.75 * _FLOOD_SECONDS)
            for status, count in Counter(each[2] for each in replies).items()
        }
        refusal = np.percentile([took for _, took, status in replies if status == 429], 99) * 1000
        rounded = {status: round(each) for status, each in rates.items()}
        print(f"Peak {peak:.0f} images/s. At ten times that, replies/s by status: {rounded}")
        print("Memory, MB: {:.0f} before, {:.0f} halfway, {:.0f} at the end".format(*memory))
        met = [
            harness.verdict("answers / peak", rates[200] / peak, at_least=0.85),
            harness.verdict("a refusal's p99, ms", refusal, at_most=50),
            harness.verdict("memory at the end / halfway", memory[2] / memory[1], at_most=1.05),
        ]
        return all(met) and rates.keys() == {200, 429}

    async def dawdlers(self) -> bool:
        async def latencies() -> list[float]:
            times = []
            async with connected(*self._ports.values()) as callers:
                for call in list(callers.values()) * 150:
                    start = time.perf_counter()
                    await call("two", mixed.good_images()[0][0])
                    times.append(1000 * (time.perf_counter() - start))
            return times

        alone, beside = [], []
        for _ in range(3):
            alone += await latencies()
            async with flood.dawdling(self._ports, 1000):
                beside += await latencies()
        for name, times in (("alone", alone), ("beside 1,000 idle or dribbling connections", beside)):
            print("A caller's ms {}: median {:.1f}, p99 {:.1f}".format(name, *np.percentile(times, (50, 99))))
        return harness.verdict(
            "beside / alone", statistics.median(beside) / statistics.median(alone), at_most=1.15
        )

    async def _load(self, count: int, clients: int, go_on: Callable[[int], bool]) -> Counter[str]:
        async with connected(*self._ports.values()) as callers:
            return await mixed.send(callers, _TAGS, count, clients, go_on)

    def _answers(self, tag: str) -> bool:
        with suppress(TagserveError):
            return bool(self._client[tag].predict(mixed.good_images()[0][0]))
        return False

    def _kill(self, pid: int, recovered: Callable[[], bool]) -> float:
        victim = psutil.Process(pid)
        assert self._server.process in victim.parents()
        victim.kill()
        start = time.perf_counter()
        harness.wait_until(lambda: not victim.is_running() and recovered())
        return time.perf_counter() - start


def _all_right(outcomes: Counter[str]) -> bool:
    return outcomes.keys() == {"right", "rightly refused"}


def main() -> bool:
    names = ["mixed", "dawdlers", "overload", "kills"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--photos", help="a folder of JPEGs; by default the demo's one photo")
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    with tempfile.TemporaryDirectory() as scratch:
        models, ports = Path(scratch), {"grpc": free_port(), "tcp": free_port()}
        mixed.write_model(models / "one", 1, "replicas: {min: 2, max: 2}")
        mixed.write_model(models / "two", 2)
        copy("resnet18", models / "animals")
        flags = [f"--{name}-port={port}" for name, port in ports.items()]
        with harness.running(harness.tagserve_run(models, *flags)) as server:
            soak = Soak(
                server, {"http": server.port} | ports, models, photos_for("resnet18", arguments.photos)
            )
            trials: list[Callable[[], Awaitable[bool]]] = [getattr(soak, name) for name in arguments.trials]
            return all([uvloop.run(trial()) for trial in trials])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main())
