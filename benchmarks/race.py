"""Races tagserve against other servers and against the limit, in turns within one run."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from benchmarks import contestants, harness, models
from benchmarks.chart import draw
from benchmarks.contestants import Contestant
from benchmarks.limit import limit
from benchmarks.peers import EXPERT, KERAS_PREDICT, PEERS, PLAIN_SERVE
from deployments.engines.openvino.executor import has_bfloat16

OURS, ON_TENSORFLOW, REDUCED = "tagserve", "tagserve, engine: tensorflow", "tagserve, precision: reduced"
LIMIT, REDUCED_LIMIT = "the limit", "the limit, reduced"

# One turn differs from the next by more than these differ from one another, so each round gives them several.
_CLOSE = (EXPERT, OURS, LIMIT, REDUCED, REDUCED_LIMIT)
_CLOSE_TURNS = 3
# A shared machine's speed drifts within a round, so those who are compared run one after the other.
_NEIGHBOURS = ("mosec", ON_TENSORFLOW, KERAS_PREDICT, *_CLOSE)
_CHECKED_PHOTOS = 8
_LATENCY_SECONDS = 1

Results = dict[str, list[float]]


def race(name: str, arguments: argparse.Namespace) -> tuple[Results, Results]:
    """Images per second under load, and one client's median latency, for each round."""
    files = models.photos_for(name, arguments.photos)
    photos, clients = [file.read_bytes() for file in files], 32 if name in models.LARGE else 64
    settings = {OURS: "", ON_TENSORFLOW: "engine: tensorflow"}
    if has_bfloat16() and name in models.LARGE:
        settings[REDUCED] = "precision: reduced"
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        peers, limits = {title: PEERS[title] for title in arguments.peers}, {}
        field = contestants.start_peers(stack, peers, models.copy(name, Path(scratch, name)), photos, clients)
        for number, (title, text) in enumerate(settings.items()):
            ours = models.copy(name, Path(scratch, f"ours-{number}"), text)
            field[title] = contestants.start_tagserve(stack, ours, photos, clients)
            if title != ON_TENSORFLOW:
                started = stack.enter_context(limit(ours, files, sorted(os.sched_getaffinity(0))))
                limits[LIMIT if title == OURS else REDUCED_LIMIT] = started
        _check_answers(field, len(photos))

        rates: Results = {title: [] for title in field | limits}
        latencies: Results = {title: [] for title in field if title != KERAS_PREDICT}
        order = one_round(rates, _CLOSE_TURNS if name in models.LARGE else 1)
        for _ in range(arguments.rounds):
            turns: Results = {title: [] for title in rates}
            for title in order:
                if title in limits:
                    limits[title](harness.WAKING_SECONDS)
                    turns[title].append(limits[title](arguments.seconds))
                    continue
                with (contestant := field[title]).server.thawed():
                    contestant.wake()
                    turns[title].append(contestant.load(clients, arguments.seconds).rate)
                    if title in latencies and len(turns[title]) == 1:
                        latencies[title].append(contestant.load(1, _LATENCY_SECONDS).median_ms)
            for title, values in turns.items():
                rates[title].append(statistics.mean(values))
            order.reverse()

    print(f"\n{name}, {len(photos)} photos: median (range) of {arguments.rounds} rounds")
    print(f"  {'':32}{'workers':9}{f'images/s, {clients} clients':30}ms, 1 client")
    for title, values in rates.items():
        workers = field[title].workers if title in PEERS and PEERS[title].package else ""
        latency = harness.spread(latencies[title]) if title in latencies else ""
        print(f"  {title:32}{workers:<9}{harness.spread(values):30}{latency}")
    return rates, latencies


def one_round(titles: Iterable[str], close_turns: int) -> list[str]:
    """Whose turn it is, from first to last. Close rivals go back and forth, so that a drift favours none."""
    order = sorted(titles, key=lambda title: _NEIGHBOURS.index(title) if title in _NEIGHBOURS else -1)
    close = [title for title in order if title in _CLOSE]
    for _ in range(close_turns - 1):
        close.reverse()
        order += close
    return order


def _check_answers(field: dict[str, Contestant], photos: int) -> None:
    """Against the first, which is Keras's own `predict()` unless that peer is left out."""
    reference = next(iter(field.values()))
    expected = reference.best_classes(photos if REDUCED in field else _CHECKED_PHOTOS)
    for title, contestant in field.items():
        count = photos if title == REDUCED else _CHECKED_PHOTOS
        same = contestants.agreement(
            title, contestant.best_classes(count), expected[:count], title != REDUCED
        )
        if title == REDUCED:
            print(f"{title} keeps the top class on {same:.1%} of {photos} photos.")


def judge(name: str, rates: Results, latencies: Results) -> bool:
    """The best peer is the fastest that runs TensorFlow, in the measure at hand."""
    rate, latency = ({key: statistics.median(each[key]) for key in each} for each in (rates, latencies))
    peers = [title for title in rate if title in PEERS]
    best = max(rate[title] for title in peers if title != EXPERT)
    quickest = min(latency[title] for title in peers if title in latency and title != EXPERT)
    print(f"tagserve / best peer: {rate[OURS] / best:.2f}")
    floors = [(OURS, PLAIN_SERVE, 8)]
    met = True
    if name in models.LARGE:
        rate |= {"best peer": best, "fastest of all peers": max(rate[title] for title in peers)}
        floors = [(OURS, LIMIT, 0.85), (OURS, "fastest of all peers", 1), (ON_TENSORFLOW, "best peer", 0.9)]
        floors += [(REDUCED, REDUCED_LIMIT, 0.8)]
        met = harness.verdict("latency / best peer's", latency[OURS] / quickest, at_most=1.15)
    if name == "resnet18":
        floors += [(OURS, PLAIN_SERVE, 1.7), (OURS, KERAS_PREDICT, 6)]
    for ours, other, least in floors:
        if ours in rate and other in rate:
            met &= harness.verdict(f"{ours} / {other}", rate[ours] / rate[other], at_least=least)
    return met


def main() -> bool:
    parser = harness.parser(__doc__, seconds=4, rounds=5)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path("build"), help="for race.json and race.svg")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print("TensorFlow Serving and Triton are not in this race.")
    if not has_bfloat16():
        print("This CPU has no bfloat16, so `precision: reduced` is left out.")
    met, results = True, {}
    for name in arguments.models:
        rates, latencies = race(name, arguments)
        met &= judge(name, rates, latencies)
        results[name] = {"images_per_second": rates, "latency_ms": latencies}
        (arguments.out / "race.json").write_text(json.dumps(results, indent=2))
    rates_by_model = {models.NAMES[name]: each["images_per_second"] for name, each in results.items()}
    (arguments.out / "race.svg").write_text(draw(rates_by_model))
    return met


if __name__ == "__main__":
    sys.exit(not main())
