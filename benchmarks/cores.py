"""What a second core gains an OCR model, and what two busy models cost each other. Needs Linux."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks import harness, wrk
from benchmarks.limit import limit

_CLIENTS = 32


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


def main() -> bool:
    arguments = harness.parser(__doc__, seconds=3, rounds=5).parse_args()
    cores, seconds = sorted(os.sched_getaffinity(0))[:2], arguments.seconds
    trials: dict[str, Callable[[], float]] = {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        models, line = Path(scratch, "models"), Path(scratch, "line.png")
        write_crnn(models / "a")
        shutil.copytree(models / "a", models / "b")
        ImageDraw.Draw(image := Image.new("L", (256, 32), 255)).text((4, 4), "0123456789", 0, font_size=22)
        image.save(line)

        def served(server: harness.Running, tags: str) -> float:
            def load(tag: str) -> float:
                return wrk.load(server.url, [f"/predict/{tag}"], [line.read_bytes()], _CLIENTS, seconds).rate

            with server.thawed(), ThreadPoolExecutor() as pool:
                return sum(pool.map(load, tags))

        for count in (1, 2):
            independent = stack.enter_context(limit(models / "a", [line], cores[:count]))
            pinned = ("taskset", "-c", ",".join(map(str, cores[:count])))
            server = stack.enter_context(harness.running(harness.tagserve_run(models, prefix=pinned)))
            served(server, "ab")
            trials[f"{count} independent"] = partial(independent, seconds)
            trials[f"{count} served"] = partial(served, server, "a")
        trials["2 served, both models at once"] = partial(served, server, "ab")
        rate = harness.in_turns(arguments.rounds, "Lines per second, by number of cores", trials)

    ours, theirs = (rate[f"2 {kind}"] / rate[f"1 {kind}"] for kind in ("served", "independent"))
    print(f"Gain from the second core: served {ours:.2f}x, independent processes {theirs:.2f}x")
    together = rate["2 served, both models at once"] / rate["2 served"]
    scales = harness.verdict("served gain / independent gain", ours / theirs, at_least=0.85)
    return scales & harness.verdict("together / in turn", together, at_least=0.9)


if __name__ == "__main__":
    sys.exit(not main())
