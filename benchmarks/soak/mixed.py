"""Good and bad requests over every protocol, each reply checked against its own input."""

import asyncio
import io
import random
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.soak.callers import Caller, Refused

_BAD_PART = 0.05
_IMAGES = 2000
_REPLY_WITHIN_SECONDS = 150
# gRPC's server takes up one call at a time, so in the end every client would be waiting for it.
_GRPC_AT_ONCE = 3
_BAD_INPUT = (400, 413, "INVALID_ARGUMENT")


def write_model(folder: Path, number: int, settings: str = "") -> None:
    """It answers with its number plus the image's mean, so that a reply shows whose it is."""
    import keras

    image, head = keras.Input((16, 16, 3), name="image"), keras.layers.Dense(1)
    model = keras.Model(image, head(keras.layers.GlobalAveragePooling2D()(image)))
    head.set_weights([np.full((3, 1), 1 / 3), np.array([number])])
    folder.mkdir(parents=True)
    model.save(folder / "model.keras")
    (folder / "model.yaml").write_text(f"image: {{scale: 0..1}}\n{settings}")


def png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@cache
def good_images() -> list[tuple[bytes, float]]:
    """With their means, no two of which are within the tolerance of each other."""
    images = []
    for number in range(_IMAGES):
        level, raised = divmod(number * 90, 768)
        pixels = (level + (np.arange(768) < raised)).astype(np.uint8).reshape(16, 16, 3)
        images.append((png(Image.fromarray(pixels)), pixels.mean() / 255))
    return images


@cache
def _bad_images() -> list[bytes]:
    return [b"\x01 not an image", good_images()[9][0][:50], png(Image.new("1", (12_000, 12_000)))]


async def send(
    callers: dict[str, Caller],
    tags: dict[str, int],
    count: int,
    clients: int,
    go_on: Callable[[int], bool] = lambda _: True,
    timed: Callable[[str, float, float], None] = lambda *_: None,
) -> Counter[str]:
    """Counts what came of the requests. `tags` have their models' numbers.

    `go_on` is asked before each request, and `timed` is told its tag, start and end.
    """
    chance, numbers, outcomes = random.Random(0), iter(range(count)), Counter[str]()
    under_way = Counter[str]()

    async def client() -> None:
        for number in numbers:
            if not go_on(number):
                return
            free = [name for name in callers if "gRPC" not in name or under_way[name] < _GRPC_AT_ONCE]
            name, tag = chance.choice(free), chance.choice(list(tags))
            image, mean = chance.choice(good_images())
            expected, refusals = tags[tag] + mean, ()
            if (draw := chance.random()) < _BAD_PART / 4:
                tag, refusals = "nobody", (404, "NOT_FOUND")
            elif draw < _BAD_PART:
                image, refusals = chance.choice(_bad_images()), _BAD_INPUT
            start = time.perf_counter()
            under_way[name] += 1
            try:
                (got,) = await asyncio.wait_for(callers[name](tag, image), _REPLY_WITHIN_SECONDS)
                outcomes["right" if not refusals and abs(got - expected) < 1e-4 else f"wrong: {name}"] += 1
            except Refused as refusal:
                outcomes[
                    "rightly refused" if refusal.args[0] in refusals else f"failed: {name}: {refusal}"
                ] += 1
            except Exception as error:
                outcomes[f"lost: {name}: {error!r}"] += 1
            under_way[name] -= 1
            timed(tag, start, time.perf_counter())

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes
