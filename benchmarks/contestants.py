"""Starts each server of the race, and leaves it frozen until its turn."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks import harness, peers, wrk
from benchmarks.peers import Peer
from deployments.machine.hardware import usable_cores

_WARM_SECONDS = 1
_TRIAL_SECONDS = 1.5
_TRIALS = 2
_HEADERS = {"content-type": wrk.JPEG, "inference-header-content-length": "0"}


@dataclass(frozen=True)
class Contestant:
    server: harness.Running
    path: str
    photos: list[bytes]
    workers: int = 1

    def load(self, clients: int, seconds: float) -> wrk.Load:
        return wrk.load(self.server.url, [self.path], self.photos, clients, seconds)

    def wake(self) -> None:
        self.load(2 * usable_cores(), harness.WAKING_SECONDS)

    def trial(self, clients: int, seconds: float) -> float:
        with self.server.thawed():
            self.wake()
            return self.load(clients, seconds).rate

    def best_classes(self, images: list[bytes]) -> list[dict[str, Any]]:
        with self.server.thawed(), _client() as client, ThreadPoolExecutor(8) as pool:
            replies = list(
                pool.map(lambda each: client.post(self.server.url + self.path, content=each), images)
            )
        # Triton puts a header of its own in front.
        texts = [each.content[each.content.rindex(b'"predictions"') :] for each in replies]
        return [json.loads(b"{" + text)["predictions"][0]["classes"][0] for text in texts]


def _client() -> httpx.Client:
    return httpx.Client(headers=_HEADERS, trust_env=False, timeout=120)


def start_tagserve(stack: ExitStack, model: Path, photos: list[bytes], clients: int) -> Contestant:
    server = stack.enter_context(harness.running(harness.tagserve_run(model, "--model-name", "m")))
    (contestant := Contestant(server, "/predict/m", photos)).trial(clients, _WARM_SECONDS)
    return contestant


def start_peer(stack: ExitStack, peer: Peer, model: Path, photos: list[bytes], clients: int) -> Contestant:
    """With the number of workers that is fastest: one, one for each core, or a power of two between."""
    cores = usable_cores()
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    stacks = {count: stack.enter_context(ExitStack()) for count in counts}

    def is_ready(url: str) -> bool:
        with _client() as client:
            return client.post(url + peers.PATH, content=photos[0]).is_success

    def start(workers: int) -> Contestant:
        command = partial(peer.command, model=model, workers=workers)
        server = stacks[workers].enter_context(harness.running(command, is_ready=is_ready))
        # This also gives the last worker time to load.
        (contestant := Contestant(server, peers.PATH, photos, workers)).trial(clients, _WARM_SECONDS)
        return contestant

    started, totals = {count: start(count) for count in counts}, dict.fromkeys(counts, 0.0)
    for _ in range(_TRIALS):
        for count in counts:
            totals[count] += started[count].trial(clients, _TRIAL_SECONDS)
        counts.reverse()  # so that a drift in the machine's speed favours none
    best, *others = sorted(counts, key=lambda count: -totals[count])
    for count in others:
        stacks[count].close()
    return started[best]
