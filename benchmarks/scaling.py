"""What an idle server costs, and what an image costs with ten times the models, clients or images."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import harness, models, wrk

_SETTLE_SECONDS = 25  # past the work that follows a start


def main() -> bool:
    parser = harness.parser(__doc__, rounds=5)
    parser.add_argument("--model", choices=models.NAMES, default="resnet18")
    arguments = parser.parse_args()
    photos = [file.read_bytes() for file in models.photos_for(arguments.model, arguments.photos)]

    def idle(server: harness.Running) -> float:
        before, start = server.cpu_seconds(), time.perf_counter()
        time.sleep(2 * arguments.seconds)
        return 100 * (server.cpu_seconds() - before) / (time.perf_counter() - start)

    def cost(server: harness.Running, tags: int, clients: int, images: int) -> float:
        paths = [f"/predict/m{tag}" for tag in range(tags)]
        bodies = [wrk.as_form((photos * images)[at : at + images]) for at in range(min(32, len(photos)))]
        with server.thawed():
            wrk.load(server.url, paths, bodies, 32, harness.WAKING_SECONDS, wrk.FORM)
            before = server.cpu_seconds()
            load = wrk.load(server.url, paths, bodies, clients, arguments.seconds, wrk.FORM)
            return 1000 * (server.cpu_seconds() - before) / (load.requests * images)

    with tempfile.TemporaryDirectory() as scratch:
        for count in (2, 20):
            for tag in range(count):
                models.copy(arguments.model, Path(scratch, str(count), f"m{tag}"))
        with harness.running(harness.tagserve_run(Path(scratch, "2"))) as few:
            cost(few, 2, 32, 1)
            few.thaw()
            time.sleep(_SETTLE_SECONDS)
            title = "Per cent of a core, with two models"
            percent = harness.in_turns(arguments.rounds, title, {"idle": partial(idle, few)})["idle"]
            met = harness.verdict("idle", percent, at_most=15)
            few.freeze()
            with harness.running(harness.tagserve_run(Path(scratch, "20"))) as many:
                with many.thawed():
                    for tag in range(20):  # one by one, or each would get a twentieth of the warming
                        wrk.load(many.url, [f"/predict/m{tag}"], photos, 4, 1)
                cost(many, 20, 32, 1)
                trials = {
                    "2 models, 32 clients, 1 image each": partial(cost, few, 2, 32, 1),
                    "20 models": partial(cost, many, 20, 32, 1),
                    "320 clients": partial(cost, few, 2, 320, 1),
                    "10 images each": partial(cost, few, 2, 32, 10),
                }
                title = f"The server's CPU milliseconds per image, {arguments.model}"
                (_, usual), *tenfold = harness.in_turns(arguments.rounds, title, trials).items()
    for name, milliseconds in tenfold:
        met &= harness.verdict(f"cost with {name} / usual", milliseconds / usual, at_most=1.25)
    return met


if __name__ == "__main__":
    sys.exit(not main())
