"""The digits CNN's first start, with Ray's dashboard and without: time, memory, and images per second."""

import compileall
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import harness, models, wrk

_SETTLE_SECONDS = 5
_CLIENTS = 64


def _trial(folder: Path, flag: str, seconds: float) -> dict[str, float]:
    digits = [file.read_bytes() for file in models.photos_for("digits", None)]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        with harness.running(
            harness.tagserve_run(folder, flag), os.environ | {"TAGSERVE_CACHE": cache}
        ) as server:
            wrk.load(server.url, ["/predict/digits"], digits, 1, 0.01)
            figures = {"seconds to a first answer": time.perf_counter() - start}
            time.sleep(_SETTLE_SECONDS)
            figures |= {"memory, MB": server.memory_mb(), "processes": server.processes()}
            wrk.load(server.url, ["/predict/digits"], digits, _CLIENTS, 1)
            return figures | {
                "images/s": wrk.load(server.url, ["/predict/digits"], digits, _CLIENTS, seconds).rate
            }


def main() -> None:
    arguments = harness.parser(__doc__, seconds=4, rounds=3).parse_args()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for package in ("serve_app", "deployments"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = models.copy("digits", Path(scratch, "models/digits")).parent
        flags = ["--dashboard", "--no-dashboard"]
        for _ in range(arguments.rounds):
            for flag in flags:
                for figure, value in _trial(folder, flag, arguments.seconds).items():
                    results[figure][flag].append(value)
            flags.reverse()
    for figure, values in results.items():
        harness.report(figure, values)


if __name__ == "__main__":
    main()
