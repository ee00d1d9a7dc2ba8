"""What each optimization that `TAGSERVE_DISABLE` can turn off gives, in what it is for."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import harness, models, wrk

_CLIENTS = 32
_LEAST_GAIN = 1.1
_SETTLE_SECONDS = 15  # past the work that follows a start


@dataclass(frozen=True)
class Side:
    """A folder of models, with one optimization on or off. Each method gives a function that measures."""

    stack: ExitStack
    folder: Path
    environment: dict[str, str]
    photos: list[bytes]
    seconds: float

    def ms_an_image(self) -> Callable[[], float]:
        paths = [f"/predict/{each.name}" for each in self.folder.iterdir()]

        def measure() -> float:
            with server.thawed():
                wrk.load(server.url, paths, self.photos, _CLIENTS, 1)
                return 1000 / wrk.load(server.url, paths, self.photos, _CLIENTS, self.seconds).rate

        server = self.stack.enter_context(
            harness.running(harness.tagserve_run(self.folder), self.environment)
        )
        measure()
        return measure

    def percent_of_a_core_when_idle(self) -> Callable[[], float]:
        def measure() -> float:
            before = server.cpu_seconds()
            time.sleep(2 * self.seconds)
            return 100 * (server.cpu_seconds() - before) / (2 * self.seconds)

        server = self.stack.enter_context(
            harness.running(harness.tagserve_run(self.folder), self.environment)
        )
        time.sleep(_SETTLE_SECONDS)
        return measure

    def seconds_to_start_uncached(self) -> Callable[[], float]:
        def measure() -> float:
            with tempfile.TemporaryDirectory() as cache:
                start, environment = time.perf_counter(), self.environment | {"TAGSERVE_CACHE": cache}
                with harness.running(harness.tagserve_run(self.folder), environment):
                    return time.perf_counter() - start

        return measure


# Each with the cost that it cuts, a model that it applies to, how many of those, and their settings.
_CASES = {
    "winograd": (Side.ms_an_image, "resnet18", 1, ""),
    "compiled-resize": (Side.ms_an_image, "mobilenetv2", 1, ""),
    "folded-graph": (Side.ms_an_image, "mobilenetv2", 1, "engine: tensorflow"),
    "cpu-slots": (Side.ms_an_image, "mobilenetv2", 12, ""),
    "head-start": (Side.seconds_to_start_uncached, "digits", 1, ""),
    "slow-controller": (Side.percent_of_a_core_when_idle, "digits", 2, ""),
    "ray-tuning": (Side.percent_of_a_core_when_idle, "digits", 2, ""),
}


def main() -> bool:
    parser = harness.parser(__doc__, seconds=2.5, rounds=5)
    parser.add_argument("--only", nargs="+", choices=_CASES, default=_CASES)
    arguments, met = parser.parse_args(), True
    for switch in arguments.only:
        cost, name, count, settings = _CASES[switch]
        photos = [file.read_bytes() for file in models.photos_for(name, arguments.photos)]
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            for number in range(count):
                models.copy(name, Path(scratch, f"m{number}"), settings)
            side = partial(Side, stack, Path(scratch), photos=photos, seconds=arguments.seconds)
            trials = {
                title: cost(side(os.environ | {"TAGSERVE_DISABLE": disabled}))
                for title, disabled in (("on", ""), ("off", switch))
            }
            costs = harness.in_turns(arguments.rounds, f"{switch}, {name}, {cost.__name__}", trials)
        met &= harness.verdict(f"{switch} off / on", costs["off"] / costs["on"], _LEAST_GAIN)
    return met


if __name__ == "__main__":
    sys.exit(not main())
