"""A model's decoding and engine with no server: one process on each core, which share nothing."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from deployments.contract.request import Item
from serve_app import offline

_BATCH = 32


def limit(
    model: Path, photos: Sequence[Path], cores: Sequence[int]
) -> AbstractContextManager[Callable[[float], float]]:
    return on_each_core([__spec__.name, model, *photos], cores)


@contextmanager
def on_each_core(module: Sequence[object], cores: Sequence[int]) -> Iterator[Callable[[float], float]]:
    """Runs a module that calls `repeat`, with its arguments.

    Gives a function from seconds to images per second. Between calls it uses no core.
    """

    def rate(seconds: float) -> float:
        for worker in workers:
            print(seconds, file=worker.stdin, flush=True)
        return sum(float(worker.stdout.readline()) for worker in workers)

    with ExitStack() as stack:
        workers = []
        for core in cores:
            command = ["taskset", "-c", core, sys.executable, "-m", *module]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers.append(stack.enter_context(subprocess.Popen(list(map(str, command)), **pipes)))
            workers[-1].stdout.readline()
        yield rate


def _work(model: str, *photos: str) -> None:
    source = offline.find_source(model)
    with offline.prepared(source) as snapshot:
        started, name = offline.start_on_cpu(snapshot, source), snapshot.manifest.default_signature
    runner = started.runner
    items = itertools.cycle([Item(name, Path(photo).read_bytes(), 5, False, 1, 0) for photo in photos])
    # A large model is fastest on an image that is still in the cache, and a small one on many.
    rows = _BATCH if started.choice.options.get("rows_per_call", 1) > 1 else 1
    repeat(lambda: len(runner.run([runner.decode(next(items)) for _ in range(rows)])))


def repeat(work: Callable[[], int]) -> None:
    """`work` gives the number of images that it has answered."""
    print("ready", flush=True)
    for line in sys.stdin:
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < float(line):
            count += work()
        print(count / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    _work(*sys.argv[1:])
