"""This build against an earlier one, with the digits CNN: a first start, memory, and images per second."""

import compileall
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import defaultdict
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import harness, models, wrk

_RELEASE_0_1_0 = "8114ec6"
_SETTLE_SECONDS = 5
_CLIENTS = 64


def _check_out(revision: str, folder: Path) -> Path:
    """With whatever it needs that this build no longer does."""
    folder.mkdir()
    subprocess.run(
        ["tar", "x"], input=subprocess.check_output(["git", "archive", revision]), cwd=folder, check=True
    )
    installed = {each.name.lower().replace("_", "-") for each in distributions()}
    needs = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]
    if missing := [each for each in needs if re.split(r"[^\w-]", each)[0] not in installed]:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *missing], check=True
        )
    return folder


def _trial(source: Path, folder: Path, flags: list[str], seconds: float) -> dict[str, float]:
    digits = [file.read_bytes() for file in models.photos_for("digits", None)]
    with tempfile.TemporaryDirectory() as cache:
        command = harness.tagserve_run(folder, *flags, prefix=["env", "-C", source])
        start = time.perf_counter()
        with harness.running(command, os.environ | {"TAGSERVE_CACHE": cache}) as server:
            wrk.load(server.url, ["/predict/digits"], digits, 1, 0.01)
            figures = {"seconds to a first answer": time.perf_counter() - start}
            time.sleep(_SETTLE_SECONDS)
            figures |= {"memory, MB": server.memory_mb(), "processes": server.processes()}
            wrk.load(server.url, ["/predict/digits"], digits, _CLIENTS, 1)
            return figures | {
                "images/s": wrk.load(server.url, ["/predict/digits"], digits, _CLIENTS, seconds).rate
            }


def main() -> bool:
    parser = harness.parser(__doc__, seconds=4, rounds=3)
    parser.add_argument("--against", default=_RELEASE_0_1_0, metavar="REVISION")
    arguments = parser.parse_args()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        folder, here = models.copy("digits", Path(scratch, "models/digits")).parent, Path(__file__).parents[1]
        earlier = _check_out(arguments.against, Path(scratch, "earlier"))
        for source in (earlier, here):
            for package in ("serve_app", "deployments"):
                compileall.compile_dir(source / package, quiet=1)
        builds = [("earlier", earlier, []), ("this", here, []), ("--no-dashboard", here, ["--no-dashboard"])]
        for _ in range(arguments.rounds):
            for name, source, flags in builds:
                for figure, value in _trial(source, folder, flags, arguments.seconds).items():
                    results[figure][name].append(value)
            builds.reverse()
    ratios = {}
    for figure, values in results.items():
        medians = harness.report(figure, values)
        ratios[figure] = medians["this"] / medians["earlier"]
    met = [
        harness.verdict(each, ratios[each], at_most=0.7)
        for each in ("seconds to a first answer", "memory, MB")
    ]
    return all([*met, harness.verdict("images/s", ratios["images/s"], at_least=1.5)])


if __name__ == "__main__":
    sys.exit(not main())
