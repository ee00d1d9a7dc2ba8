"""Cold starts of the demo ResNet-18, what a load does to a neighbour, and memory over many loads."""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import harness, models
from serve_app import Client, TagserveError

_CYCLES = 20
_QUIET_SECONDS = 8


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="a folder of JPEGs, of which the first is used")
    photos = parser.parse_args().photos
    photo, digit = (models.photos_for(name, photos)[0].read_bytes() for name in ("resnet18", "digits"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = models.copy("digits", Path(scratch, "models/digits")).parent
        staged = models.copy("resnet18", Path(scratch, "animals"), "replicas: {min: 0, idle_seconds: 1}")
        environment = os.environ | {"TAGSERVE_CACHE": f"{scratch}/cache"}
        with (
            harness.running(harness.tagserve_run(folder), environment) as server,
            Client(server.url, retries=0) as client,
        ):
            latencies: list[float] = []
            pids: set[int] = set()
            done = threading.Event()

            def ask_the_neighbour() -> None:
                while not done.wait(0.01):
                    start = time.perf_counter()
                    client["digits"].predict(digit)
                    latencies.append(time.perf_counter() - start)

            def answers() -> bool:
                try:
                    return bool(client["animals"].predict(photo))
                except TagserveError:
                    return False

            def unloaded() -> bool:
                """A replica that is ending has lost its name, so each is followed by its id."""
                about = client["animals"].describe()
                pids.update(each["pid"] for each in about["replicas"])
                return about["state"] == "idle" and not any(map(psutil.pid_exists, pids))

            neighbour = threading.Thread(target=ask_the_neighbour, daemon=True)
            neighbour.start()
            time.sleep(_QUIET_SECONDS)
            quiet = len(latencies)
            staged.rename(folder / "animals")
            harness.wait_until(lambda: "animals" in client.models())
            start = time.perf_counter()
            harness.wait_until(answers)
            uncached = time.perf_counter() - start
            done.set()
            neighbour.join()

            cached, memory = [], []
            for _ in range(_CYCLES + 1):
                harness.wait_until(unloaded)
                memory.append(server.memory_mb())
                start = time.perf_counter()
                client["animals"].predict(photo)
                cached.append(time.perf_counter() - start)

    before, during = (np.percentile(part, 99) * 1000 for part in (latencies[:quiet], latencies[quiet:]))
    print(f"Cold start, seconds: uncached {uncached:.1f}, cached {harness.spread(cached)}")
    print(f"A neighbour's p99, ms: {before:.1f} before, {during:.1f} during the uncached load")
    print(f"Memory, MB: {memory[0]:.0f} at the start, {memory[-1]:.0f} after {_CYCLES} cycles")
    met = [
        harness.verdict("cached / uncached", statistics.median(cached) / uncached, at_most=1 / 3),
        harness.verdict("memory after / before", memory[-1] / memory[0], at_most=1.1),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
