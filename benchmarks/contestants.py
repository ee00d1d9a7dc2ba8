"""Starts each server of the race, checks its answers, and leaves it frozen until its turn."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks import harness, wrk
from benchmarks.peers import Peer, environment_for
from deployments.machine.hardware import usable_cores

_STARTS_AT_ONCE = 2
_WARM_SECONDS = 1.5
_TRIAL_SECONDS = 2
_TRIALS = 4


@dataclass(frozen=True)
class Contestant:
    server: harness.Running
    path: str
    kind: str
    photos: list[bytes]
    workers: int = 1

    def load(self, clients: int, seconds: float) -> wrk.Load:
        bodies = [_body(photo, self.kind) for photo in self.photos]
        return wrk.load(self.server.url, [self.path], bodies, clients, seconds, self.kind)

    def wake(self) -> None:
        self.load(2 * usable_cores(), harness.WAKING_SECONDS)

    def trial(self, clients: int, seconds: float) -> float:
        with self.server.thawed():
            self.wake()
            return self.load(clients, seconds).rate

    def best_classes(self, count: int) -> list[dict[str, Any]]:
        with self.server.thawed():
            replies = [_post(self.server.url, self.path, self.kind, each) for each in self.photos[:count]]
        # BentoML answers with a list, even to one image.
        answers = [each[0] if isinstance(each := reply.json(), list) else each for reply in replies]
        return [each["predictions"][0]["classes"][0] for each in answers]


def _body(photo: bytes, kind: str) -> bytes:
    return wrk.as_form([photo]) if kind == wrk.FORM else photo


def _post(url: str, path: str, kind: str, photo: bytes) -> httpx.Response:
    body, headers = _body(photo, kind), {"content-type": kind}
    return httpx.post(url + path, content=body, headers=headers, trust_env=False, timeout=120)


def start_tagserve(stack: ExitStack, model: Path, photos: list[bytes], clients: int) -> Contestant:
    server = stack.enter_context(harness.running(harness.tagserve_run(model, "--model-name", "m")))
    (contestant := Contestant(server, "/predict/m", wrk.JPEG, photos)).trial(clients, _WARM_SECONDS)
    return contestant


def start_peers(
    stack: ExitStack, peers: dict[str, Peer], model: Path, photos: list[bytes], clients: int
) -> dict[str, Contestant]:
    """Each with the number of workers that is fastest: one, one for each core, or a power of two between."""
    cores = usable_cores()
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    entries = [(title, count) for title, peer in peers.items() for count in (counts if peer.package else [1])]
    stacks = {entry: stack.enter_context(ExitStack()) for entry in entries}
    for package in {peer.package for peer in peers.values() if peer.package}:
        environment_for(package)

    def start(entry: tuple[str, int]) -> Contestant:
        peer, workers = peers[entry[0]], entry[1]
        server = stacks[entry].enter_context(
            harness.running(
                partial(peer.command, model=model, workers=workers),
                is_ready=lambda url: _post(url, peer.path, peer.kind, photos[0]).is_success,
            )
        )
        # This also gives the last worker time to load.
        (contestant := Contestant(server, peer.path, peer.kind, photos, workers)).trial(
            clients, _WARM_SECONDS
        )
        return contestant

    with ThreadPoolExecutor(_STARTS_AT_ONCE) as pool:
        started = dict(zip(entries, pool.map(start, entries), strict=True))
    best = {}
    for title in peers:
        rivals = [entry for entry in entries if entry[0] == title]
        if len(rivals) > 1:
            totals = dict.fromkeys(rivals, 0.0)
            for _ in range(_TRIALS):
                for entry in rivals:
                    totals[entry] += started[entry].trial(clients, _TRIAL_SECONDS)
                rivals.reverse()  # so that a drift in the machine's speed favours none
            rivals.sort(key=lambda entry: -totals[entry])
        best[title] = started[rivals[0]]
        for entry in rivals[1:]:
            stacks[entry].close()
    return best


def agreement(name: str, got: list[dict[str, Any]], expected: list[dict[str, Any]], exact: bool) -> float:
    """The part of the top classes that are the same. An exact server that differs voids the race."""
    pairs = list(zip(got, expected, strict=True))
    for have, want in pairs:
        if exact and (have["index"] != want["index"] or abs(have["score"] - want["score"]) > 1e-4):
            sys.exit(f"{name} answered {have}, but Keras gives {want}.")
    return sum(have["index"] == want["index"] for have, want in pairs) / len(pairs)
