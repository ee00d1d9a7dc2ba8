"""Runs each trial against one server with default limits. Name some to run only those."""

import argparse
import asyncio
import itertools
import resource
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

from benchmarks import harness, wrk
from benchmarks.models import copy, photos_for
from benchmarks.soak import flood, greedy, mixed
from benchmarks.soak.callers import connected
from serve_app import Client, TagserveError
from serve_app.launch.cluster import free_port

_TAGS = {"one": 1, "two": 2}
_REQUESTS = 1_000_000
_CALM_SECONDS = 40
_CLIENTS = 160
_STALL_SECONDS = 2
_FLOODS, _FLOOD_SECONDS = 5, 20
_FLOOD_CONNECTIONS = 2600  # more than the queue holds


class Soak:
    def __init__(
        self, server: harness.Running, ports: dict[str, int], models: Path, photos: list[Path]
    ) -> None:
        self._server, self._ports, self._models, self._photos = server, ports, models, photos
        self._client = Client(server.url, retries=0)

    async def mixed(self) -> bool:
        """While one model's replicas are killed, and both models' versions are swapped."""
        memory: list[float] = []
        stalls: list[tuple[str, float, float]] = []
        kills: list[tuple[float, float]] = []
        done = threading.Event()

        def timed(tag: str, start: float, end: float) -> None:
            if end - start > _STALL_SECONDS:
                stalls.append((tag, start, end))

        def disturb() -> None:
            for version, tag in zip(itertools.count(2), itertools.cycle(_TAGS)):
                if done.wait(_CALM_SECONDS):
                    return
                memory.append(self._server.memory_mb())
                kills.append((time.perf_counter(), self._kill_a_replica()))
                self._swap(tag, version)

        start, disturbing = time.perf_counter(), asyncio.create_task(asyncio.to_thread(disturb))
        outcomes = await self._load(_REQUESTS, _CLIENTS, lambda _: not disturbing.done(), timed)
        done.set()
        await disturbing
        print(f"Mixed requests in {time.perf_counter() - start:.0f} s: {dict(outcomes)}")
        recoveries = harness.spread([seconds for _, seconds in kills])
        print(f"{len(kills)} swaps and kills. Two replicas ran again after {recoveries} s")
        # A request that a replica died under is held until a second replica runs again.
        held = [
            each for each in stalls if each[0] == "one" and any(each[1] - 1 < at < each[2] for at, _ in kills)
        ]
        waits = harness.spread([b - a for _, a, b in held] or [0])
        print(f"{len(held)} requests on a killed replica took {waits} s")
        others = [f"{tag} at {a - start:.0f} s for {b - a:.1f} s" for tag, a, b in set(stalls) - set(held)]
        print(f"{len(others)} other requests took over {_STALL_SECONDS} s: {sorted(others)[:20]}")
        first, last = statistics.mean(memory[1:4]), statistics.mean(memory[-3:])
        print(f"Memory, MB: {first:.0f} at the start, {last:.0f} at the end")
        met = harness.verdict("memory at the end / at the start", last / first, at_most=1.05)
        return met and _all_right(outcomes) and not others

    async def greedy(self) -> bool:
        return all([await greedy.measure(self._server, case, "two") for case in greedy.cases()])

    async def kills(self) -> bool:
        def kill_and_deploy(title: str) -> float:
            """It has recovered when a new model gets served."""
            (victim,) = self._server.workers(title)
            shutil.copytree(self._models / "two", self._models / title)
            return self._kill(victim.pid, lambda: self._answers(title))

        met = True
        for title in ("Supervisor", "ServeController"):
            killing = asyncio.create_task(asyncio.to_thread(kill_and_deploy, title))
            outcomes = await self._load(10**7, 4, lambda _, killing=killing: not killing.done())
            print(f"Killing the {title}, until a new model serves: {await killing:.1f} s; {dict(outcomes)}")
            met &= _all_right(outcomes)
        (router,) = self._server.workers("Router")
        seconds = self._kill(router.pid, lambda: self._answers("one"))
        print(f"Killing the router, until it answers: {seconds:.1f} s")
        return met

    async def overload(self) -> bool:
        runs = [await self._flood() for _ in range(_FLOODS)]
        answers, refusal, memory = np.median(runs, axis=0)
        met = [
            harness.verdict("answers / peak", answers, at_least=0.85),
            harness.verdict("a refusal's p99, ms", refusal, at_most=50),
            harness.verdict("memory at the end / halfway", memory, at_most=1.05),
        ]
        return all(met)

    async def _flood(self) -> tuple[float, float, float]:
        photos = [photo.read_bytes() for photo in self._photos]
        peak = max(wrk.load(self._server.url, ["/predict/animals"], photos, 32, 5).rate for _ in range(2))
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
        print(
            "A refusal's p99: {:.0f} ms. MB: {:.0f} before, {:.0f} halfway, {:.0f} at the end".format(
                refusal, *memory
            )
        )
        assert rates.keys() == {200, 429}
        await asyncio.sleep(1)  # for the server to drop what was queued
        return rates[200] / peak, refusal, memory[2] / memory[1]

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

    async def _load(self, count: int, clients: int, *watchers: Callable[..., Any]) -> Counter[str]:
        async with connected(*self._ports.values()) as callers:
            return await mixed.send(callers, _TAGS, count, clients, *watchers)

    def _kill_a_replica(self) -> float:
        def replicas() -> set[int]:
            return {each["pid"] for each in self._client["one"].describe()["replicas"]}

        victim = min(replicas())
        return self._kill(victim, lambda: len(replicas() - {victim}) == 2)

    def _swap(self, tag: str, version: int) -> None:
        old = max((self._models / tag).iterdir(), key=lambda each: int(each.name))
        shutil.copytree(old, self._models / tag / str(version))
        harness.wait_until(lambda: self._client[tag].predict(mixed.good_images()[0][0]).version == version)
        shutil.rmtree(old)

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
    names = ["greedy", "dawdlers", "overload", "mixed", "kills"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--photos", help="a folder of JPEGs; by default the demo's one photo")
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    with tempfile.TemporaryDirectory() as scratch:
        models, ports = Path(scratch), {"grpc": free_port(), "tcp": free_port()}
        mixed.write_model(models / "one/1", 1, "replicas: {min: 2, max: 2}")
        mixed.write_model(models / "two/1", 2)
        greedy.write_models(models)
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
