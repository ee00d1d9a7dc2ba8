"""Races tagserve against the usual ways to serve the demo ResNet-18, in turns."""

import argparse
import statistics
import sys
from collections import defaultdict

import httpx

from benchmarks import harness

_CLIENTS = 32
_CHECKED_PHOTOS = 16


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="a folder of JPEGs; by default the demo's one photo")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10)
    arguments = parser.parse_args()
    models, photos = harness.demo_models(), harness.photos_in(arguments.photos)
    model = models / "animals/model.keras"
    servers = {
        "threads calling predict()": lambda port: [
            sys.executable,
            "-m",
            "benchmarks.peers.threads",
            model,
            port,
        ],
        "plain Ray Serve": lambda port: [sys.executable, "-m", "benchmarks.peers.plain_serve", model, port],
        "tagserve": harness.tagserve_run(models / "animals"),
    }

    rates, expected = defaultdict(list), None
    for _ in range(arguments.rounds):
        for name, command in servers.items():
            with harness.running(command) as server:
                url = f"{server.url}/predict/animals"
                replies = [
                    httpx.post(url, content=p.read_bytes(), trust_env=False, timeout=60)
                    for p in photos[:_CHECKED_PHOTOS]
                ]
                best = [reply.json()["predictions"][0]["classes"][0] for reply in replies]
                expected = expected or best
                for got, want in zip(best, expected, strict=True):
                    if got["index"] != want["index"] or abs(got["score"] - want["score"]) > 1e-4:
                        sys.exit(f"{name} answered {got}, but Keras's predict() gives {want}.")
                rates[name].append(harness.rate(url, photos, _CLIENTS, arguments.seconds))

    print(f"Images per second, {_CLIENTS} clients, {len(photos)} photos: median (range)")
    for name, values in rates.items():
        print(f"  {name:28}{harness.spread(values)}")
    ours = statistics.median(rates["tagserve"])
    targets = {"plain Ray Serve": 1.7, "threads calling predict()": 6}
    met = [
        harness.verdict(f"tagserve / {name}", ours / statistics.median(rates[name]), least)
        for name, least in targets.items()
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
