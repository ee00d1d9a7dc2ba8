"""Races tagserve against other servers and against the limit, in turns within one run."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

import httpx

from benchmarks import contestants, harness, models, peers, photos
from benchmarks.chart import draw
from benchmarks.contestants import Contestant
from benchmarks.limit import limit
from deployments.machine.hardware import has_vnni

OURS, FAST = "tagserve, float32", "tagserve, fast"
LIMIT, PEER_ON_TENSORFLOW = "the limit, float32", "mosec, TensorFlow"
TRITON, TRITON_INT8 = "Triton, float32", "Triton, int8"

# A shared machine's speed drifts within a round, so those who are compared run one after the other.
_ORDER = (
    PEER_ON_TENSORFLOW,
    "mosec, float32",
    TRITON,
    OURS,
    LIMIT,
    FAST,
    TRITON_INT8,
    "mosec, int8",
)
_EXACT = (OURS, TRITON, "mosec, float32")
_INEXACT = (FAST, TRITON_INT8)  # mosec runs the same int8 file as Triton
_CHECKED_PHOTOS = 8
_LATENCY_SECONDS = 0.5


@dataclass
class Results:
    """Of one model, by server. A list has a figure for each round."""

    images_per_second: dict[str, list[float]]
    latency_ms: dict[str, list[float]]
    same_top_class: dict[str, float] = field(default_factory=dict)

    def ratio(self, one: str, other: str, of: str = "images_per_second") -> float:
        figures = getattr(self, of)
        return median(above / below for above, below in zip(figures[one], figures[other], strict=True))


def race(name: str, arguments: argparse.Namespace) -> Results:
    files, clients = models.photos_for(name, arguments.photos), 32 if name in models.LARGE else 64
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        calibration = None
        if name in models.LARGE and len(files) >= photos.LEAST_FOR_INT8:
            files = photos.set_aside(files, calibration := Path(scratch, "photos"))
        servers = _start(stack, name, Path(scratch), calibration, list(map(Path.read_bytes, files)), clients)
        cores = sorted(os.sched_getaffinity(0))
        alone = stack.enter_context(limit(Path(scratch, OURS), files, cores))
        agreements = _check_answers(servers, files)
        results = _take_turns(servers, alone, clients, arguments)
        results.same_top_class = agreements
        _print(name, servers, results)
    return results


def _start(
    stack: ExitStack, name: str, scratch: Path, calibration: Path | None, images: list[bytes], clients: int
) -> dict[str, Contestant]:
    peers.convert(theirs := models.copy(name, scratch / name), calibration)
    started = {
        peer.title: contestants.start_peer(stack, peer, theirs, images, clients)
        for peer in peers.PEERS
        if calibration or peer.engine != "int8"
    }
    settings = {OURS: ""} | (
        {FAST: f"precision: fast\ncalibration: ../{calibration.name}"} if calibration else {}
    )
    for title, text in settings.items():
        model = models.copy(name, scratch / title, text)
        started[title] = contestants.start_tagserve(stack, model, images, clients)
        with (server := started[title].server).thawed():
            about = httpx.get(f"{server.url}/models/m", trust_env=False).json()
        print(f"{name}, {title}: {about['engine_reason']}", flush=True)
    return started


def _check_answers(servers: dict[str, Contestant], files: list[Path]) -> dict[str, float]:
    """An exact server that differs from TensorFlow voids the race. For the others, gives their agreement."""
    few = [file.read_bytes() for file in files[:_CHECKED_PHOTOS]]
    expected = servers[PEER_ON_TENSORFLOW].best_classes(few)
    for title in _EXACT:
        for have, want in zip(servers[title].best_classes(few), expected, strict=True):
            if have["index"] != want["index"] or abs(have["score"] - want["score"]) > 1e-4:
                sys.exit(f"{title} answered {have}, but TensorFlow gives {want}.")
    if not (inexact := [title for title in _INEXACT if title in servers]):
        return {}
    views = [view for file in files for view in photos.views(file)]
    exact, *others = (
        [each["index"] for each in servers[title].best_classes(views)] for title in (OURS, *inexact)
    )
    return {
        title: sum(one == two for one, two in zip(exact, got, strict=True)) / len(views)
        for title, got in zip(inexact, others, strict=True)
    }


def _take_turns(
    servers: dict[str, Contestant],
    alone: Callable[[float], float],
    clients: int,
    arguments: argparse.Namespace,
) -> Results:
    order = sorted([*servers, LIMIT], key=_ORDER.index)
    results = Results({title: [] for title in order}, {title: [] for title in servers})
    for _ in range(arguments.rounds):
        for title in order:
            if title == LIMIT:
                alone(harness.WAKING_SECONDS)
                results.images_per_second[title].append(alone(arguments.seconds))
                continue
            with (contestant := servers[title]).server.thawed():
                contestant.wake()
                results.images_per_second[title].append(contestant.load(clients, arguments.seconds).rate)
                results.latency_ms[title].append(contestant.load(1, _LATENCY_SECONDS).median_ms)
        order.reverse()
    return results


def _print(name: str, servers: dict[str, Contestant], results: Results) -> None:
    print(f"\n{name:32}{'images/s: median (range)':30}{'ms, 1 client':14}MB, processes  same top class")
    for title, rates in results.images_per_second.items():
        line = f"  {title:30}{harness.spread(rates):30}"
        if each := servers.get(title):
            size = f"{each.server.memory_mb():.0f}, {each.server.processes()}"
            line += f"{median(results.latency_ms[title]):<14.1f}{size:15}"
        print(
            line + (f"{results.same_top_class[title]:.1%}" if title in results.same_top_class else ""),
            flush=True,
        )


def judge(results: dict[str, Results]) -> bool:
    met = []
    large = {name: each for name, each in results.items() if name in models.LARGE}
    floors = [(name, OURS, TRITON, 1.05) for name in large] + [
        ("mobilenetv2", OURS, LIMIT, 0.9),
        ("digits", OURS, "mosec, float32", 0.4),
        *[("resnet18", FAST, TRITON_INT8, 0.8)] * has_vnni(),
    ]
    for name, one, other, least in floors:
        if name in results and one in results[name].images_per_second:
            met.append(harness.verdict(f"{name}: {one} / {other}", results[name].ratio(one, other), least))
    for name, each in large.items():
        latency = each.ratio(OURS, PEER_ON_TENSORFLOW, "latency_ms")
        met.append(harness.verdict(f"{name}: latency / that of {PEER_ON_TENSORFLOW}", latency, at_most=1.15))
        if FAST in each.same_top_class:
            met.append(
                harness.verdict(f"{name}: % of top classes kept", 100 * each.same_top_class[FAST], 99.5)
            )
    means = [
        (OURS, TRITON, 1.3),
        (FAST, PEER_ON_TENSORFLOW, 3.5 if has_vnni() else 2.7),
        (FAST, TRITON_INT8, 0.9),
    ]
    for one, other, least in means:
        if ratios := [each.ratio(one, other) for each in large.values() if one in each.images_per_second]:
            met.append(harness.verdict(f"geometric mean: {one} / {other}", geometric_mean(ratios), least))
    return all(met)


def main() -> bool:
    parser = harness.parser(__doc__, seconds=2.5)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--out", type=Path, default=Path("build"), help="for race.json and race.svg")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if len(models.photos_for("", arguments.photos)) < photos.LEAST_FOR_INT8:
        print(f"`fast` and int8 are left out, since they need --photos with {photos.LEAST_FOR_INT8} photos.")
    start, results = time.monotonic(), {}
    for name in arguments.models:
        results[name] = race(name, arguments)
        text = json.dumps({key: asdict(each) for key, each in results.items()}, indent=2)
        (arguments.out / "race.json").write_text(text)
    rates = {models.NAMES[name]: each.images_per_second for name, each in results.items()}
    (arguments.out / "race.svg").write_text(draw(rates))
    print(f"\nThe race took {(time.monotonic() - start) / 60:.0f} minutes.")
    return judge(results)


if __name__ == "__main__":
    sys.exit(not main())
