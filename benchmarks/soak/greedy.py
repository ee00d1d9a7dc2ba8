"""Small requests that would take much memory, and what a neighbour sees meanwhile."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
from PIL import Image

from benchmarks import harness, wrk
from benchmarks.soak.mixed import good_images, png

_PAUSE_SECONDS = 0.02


@dataclass(frozen=True)
class Case:
    title: str
    path: str
    image: bytes
    images: int = 1
    clients: int = 1


def write_models(folder: Path) -> None:
    import keras
    from keras import layers

    convolutions = [layers.Conv2D(8, 3, activation="relu"), layers.Conv2D(8, 3, activation="relu")]
    for tag, side, body in (
        ("mask", 256, [layers.Conv2D(21, 1, activation="softmax")]),
        ("thousand", 16, [layers.Flatten(), layers.Dense(1000, activation="softmax")]),
        ("open", None, [*convolutions, layers.GlobalAveragePooling2D(), layers.Dense(4, "softmax")]),
    ):
        keras.Sequential([keras.Input((side, side, 3)), *body]).save(folder / f"{tag}.keras")
        (folder / f"{tag}.yaml").write_text("image: {scale: 0..1}")


def cases() -> list[Case]:
    tiny = good_images()[0][0]
    clear, large = png(Image.new("RGBA", (10_900, 10_900))), png(Image.new("RGB", (4000, 3000)))
    strip = png(Image.new("L", (119_000_000, 1)))
    return [
        case
        for times in (1, 10)
        for case in (
            Case("tiny PNGs, raw, to a 256x256x21 mask", "mask?raw=true", tiny, images=100 * times),
            Case("the same as .npy", "mask?format=npy", tiny, images=50 * times),
            Case("tiny PNGs with top_k=1000", "thousand?top_k=1000", tiny, images=3000 * times),
            Case("RGBA PNGs of 119 megapixels", "thousand", clear, clients=4 * times),
            Case("12-megapixel PNGs to a model of open size", "open", large, clients=16 * times),
            Case("PNGs of 119,000,000 x 1", "thousand", strip, clients=times),
        )
    ]


async def measure(server: harness.Running, case: Case, neighbour: str) -> bool:
    workers, statuses, times = server.workers(""), Counter[int](), []
    body, kind = (
        (case.image, "image/png") if case.images == 1 else (wrk.as_form([case.image] * case.images), wrk.FORM)
    )

    def gigabytes() -> float:
        return sum(each.memory_info().rss for each in workers) / 2**30

    async def post(tag: str, body: bytes, kind: str) -> int:
        async with session.post(f"/predict/{tag}", data=body, headers={"content-type": kind}) as reply:
            async for _ in reply.content.iter_any():
                pass
            return reply.status

    before = most = gigabytes()
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        replies = asyncio.gather(*(post(case.path, body, kind) for _ in range(case.clients)))
        while not (replies.done() and times):
            asked = time.perf_counter()
            assert await post(neighbour, good_images()[0][0], "image/png") == 200
            times.append(time.perf_counter() - asked)
            most = max(most, gigabytes())
            await asyncio.sleep(_PAUSE_SECONDS)
        statuses.update(await replies)
    took, until = time.perf_counter() - start, time.perf_counter() + 20
    while (kept := gigabytes() - before) > 0.15 and time.perf_counter() < until:
        await asyncio.sleep(0.5)
    count = max(case.images, case.clients)
    print(f"{count:,} {case.title}: {dict(statuses)} in {took:.1f} s; {kept:.2f} GB was kept")
    met = harness.verdict("  rise, GB", most - before, at_most=3)
    met &= harness.verdict("  a neighbour's p99, s", np.percentile(times, 99), at_most=0.5)
    return met and statuses.keys() <= {200, 413, 429, 504}
