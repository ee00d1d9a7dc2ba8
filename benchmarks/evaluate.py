"""The memory of `tagserve evaluate` over 100,000 photos."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import harness, models

_PHOTOS = 100_000


def main() -> bool:
    harness.parser(__doc__).parse_args()
    drawn = models.photos_for("digits", None)
    with tempfile.TemporaryDirectory() as scratch:
        for version in (1, 2):
            models.copy("digits", Path(scratch, f"models/digits/{version}"))
        for number in range(_PHOTOS):  # nine in ten have the wrong label, so that mistakes pile up
            (link := Path(scratch, f"photos/{number % 10}/{number}.png")).parent.mkdir(
                parents=True, exist_ok=True
            )
            link.symlink_to(drawn[number // 10 % len(drawn)])
        command = "evaluate digits photos --models models --against 1 --report report.html --json"
        process = psutil.Popen([*harness.TAGSERVE, *command.split()], cwd=scratch, stdout=subprocess.DEVNULL)
        start, memory = time.perf_counter(), []
        while process.poll() is None:
            memory.append(process.memory_info().rss / 2**20)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
        has_report = Path(scratch, "report.html").exists()
    tenth = len(memory) // 10
    early, late = max(memory[3 * tenth : 4 * tenth]), max(memory[-tenth:])
    print(f"{time.perf_counter() - start:.0f} s. MB: {early:.0f} in the fourth tenth, {late:.0f} in the last")
    return has_report and harness.verdict("memory last / early", late / early, at_most=1.1)


if __name__ == "__main__":
    sys.exit(not main())
