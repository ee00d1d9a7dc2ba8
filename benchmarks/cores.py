"""What a second core gains an OCR model, and what two busy models cost each other. Needs Linux."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks import harness

_CLIENTS = 32
_ROUNDS = 3
_SECONDS = 5


def write_crnn(folder: Path) -> None:
    """The usual shape of a line reader. Its weights are random, which costs the same."""
    import keras
    from keras import layers

    x = image = keras.Input((32, 256, 1))
    for filters, pool in ((64, (2, 2)), (128, (2, 2)), (256, (2, 1)), (256, (2, 1)), (512, (2, 1))):
        x = layers.MaxPooling2D(pool)(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    x = layers.Bidirectional(layers.LSTM(128, return_sequences=True))(layers.Reshape((64, 512))(x))
    folder.mkdir(parents=True)
    keras.Model(image, layers.Dense(11)(x)).save(folder / "model.keras")
    (folder / "model.yaml").write_text("image: {scale: 0..1}\noutput: {alphabet: 0123456789}\n")


def work_alone(model: str, line: str) -> None:
    """One process with no server: loads, waits for a line on its input, and prints its rate."""
    from deployments.contract.request import Item
    from serve_app import offline

    source = offline.find_source(model)
    with offline.prepared(source) as snapshot:
        pipeline = offline.start_on_cpu(snapshot, source).pipeline
    item = Item("serving_default", Path(line).read_bytes(), 1, raw=False, rows=1, size=0)
    input("ready\n")
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < _SECONDS:
        pipeline.answer(item)
        count += 1
    print(count / (time.perf_counter() - start))


def independent_rate(cores: list[int], model: Path, line: Path) -> float:
    commands = [
        ["taskset", "-c", str(core), sys.executable, "-m", __spec__.name, str(model), str(line)]
        for core in cores
    ]
    workers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    for worker in workers:
        worker.stdout.readline()
    with ThreadPoolExecutor() as pool:
        return sum(pool.map(lambda worker: float(worker.communicate("\n")[0]), workers))


def main() -> bool:
    cores = sorted(os.sched_getaffinity(0))[:2]
    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        models, line = Path(scratch, "models"), Path(scratch, "line.png")
        write_crnn(models / "a")
        shutil.copytree(models / "a", models / "b")
        ImageDraw.Draw(image := Image.new("L", (256, 32), 255)).text((4, 4), "0123456789", 0, font_size=22)
        image.save(line)
        for count in (1, 2):
            pinned = ("taskset", "-c", ",".join(map(str, cores[:count])))
            rates[f"{count} independent"] = [
                independent_rate(cores[:count], models / "a", line) for _ in range(_ROUNDS)
            ]
            with (
                harness.running(harness.tagserve_run(models, prefix=pinned)) as server,
                ThreadPoolExecutor() as pool,
            ):

                def load(tag: str, url: str = server.url) -> float:
                    return harness.rate(f"{url}/predict/{tag}", [line], _CLIENTS, _SECONDS)

                for turn in range(_ROUNDS):
                    rates[f"{count} served"].append(load("ab"[turn % 2]))
                    if count == 2:
                        rates["2 served, both models at once"].append(sum(pool.map(load, "ab")))

    print(f"Lines per second, by number of cores: median (range) of {_ROUNDS} rounds")
    for name, values in rates.items():
        print(f"  {name:32}{harness.spread(values)}")
    median = {name: statistics.median(values) for name, values in rates.items()}
    served, independent = (median[f"2 {kind}"] / median[f"1 {kind}"] for kind in ("served", "independent"))
    print(f"Gain from the second core: served {served:.2f}x, independent processes {independent:.2f}x")
    met = [
        harness.verdict("served gain / independent gain", served / independent, at_least=0.85),
        harness.verdict(
            "together / in turn", median["2 served, both models at once"] / median["2 served"], at_least=0.9
        ),
    ]
    return all(met)


if __name__ == "__main__":
    work_alone(*sys.argv[1:]) if sys.argv[1:] else sys.exit(not main())
