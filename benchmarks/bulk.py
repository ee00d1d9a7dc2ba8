"""`tagserve predict` on 10,000 files, against wrk on the same server; and how soon `--help` answers."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import harness, models, wrk

_FILES = 10_000


def _help_ms() -> float:
    start = time.perf_counter()
    subprocess.run([*harness.TAGSERVE, "--help"], check=True, stdout=subprocess.DEVNULL)
    return 1000 * (time.perf_counter() - start)


def main() -> bool:
    arguments = harness.parser(__doc__, seconds=8).parse_args()
    ms = harness.in_turns(arguments.rounds, "Milliseconds", {"tagserve --help": _help_ms})
    met = harness.verdict("--help, ms", ms["tagserve --help"], at_most=500)
    photos = models.photos_for("mobilenetv2", arguments.photos)
    serving = harness.tagserve_run(models.folder_of("mobilenetv2"), "--model-name", "m")
    with tempfile.TemporaryDirectory() as scratch, harness.running(serving) as server:
        for number in range(_FILES):
            Path(scratch, f"{number}.jpg").symlink_to(os.path.abspath(photos[number % len(photos)]))

        def benchmark_rate() -> float:
            bodies = [photo.read_bytes() for photo in photos]
            return wrk.load(server.url, ["/predict/m"], bodies, 32, arguments.seconds).rate

        before, memory, output = benchmark_rate(), [], Path(scratch, "answers.csv")
        start = time.perf_counter()
        process = psutil.Popen(
            [*harness.TAGSERVE, "predict", "m", scratch, "-o", output, "--url", server.url]
        )
        while process.poll() is None:
            memory.append(process.memory_info().rss / 2**20)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
        rate, after = _FILES / (time.perf_counter() - start), benchmark_rate()
        met &= process.returncode == 0 and output.read_text().count("\n") == _FILES + 1
    tenth = len(memory) // 10
    early, late = max(memory[tenth : 2 * tenth]), max(memory[-tenth:])
    print(f"Images per second: predict {rate:.1f} with its start; wrk {before:.1f} before, {after:.1f} after")
    print(f"Its memory, MB: {early:.0f} in the second tenth, {late:.0f} in the last")
    met &= harness.verdict("predict / wrk", 2 * rate / (before + after), at_least=0.9)
    return met & harness.verdict("memory last / early", late / early, at_most=1.1)


if __name__ == "__main__":
    sys.exit(not main())
