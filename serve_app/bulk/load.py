"""Loads one model with clients that each send a photo as soon as they have their last answer."""

import asyncio
import itertools
import re
import time
from dataclasses import dataclass
from urllib.parse import quote

import aiohttp
import httpx
import numpy as np

from serve_app.client import calls
from serve_app.client.connection import key_headers, no_answer, trusted

STAGES = ("read", "queue", "decode", "engine")

_TIMING = re.compile(r"(\w+);(?:dur|desc)=([\d.]+)")
_WARM_UP_PART = 0.2


@dataclass(frozen=True)
class LoadResult:
    clients: int
    requests: int
    refused: int
    images_per_second: float
    latency_ms: dict[str, float]
    """The latency at each percentile."""
    stage_ms: dict[str, float]
    """Each stage's mean time. `other` is what the server does not see: the network, and this program."""
    batch_size: float


async def measure(
    url: str, ca_file: str | None, tag: str, photos: list[bytes], clients: int, seconds: float
) -> LoadResult:
    """Measures a model under load. Uses aiohttp, which leaves the server far more CPU than httpx does."""
    bodies = itertools.cycle(photos)
    start = time.perf_counter() + _WARM_UP_PART * seconds
    samples: list[list[float]] = []
    refused, last = 0, start

    async def client(session: aiohttp.ClientSession) -> None:
        nonlocal refused, last
        while (sent := time.perf_counter()) < start + seconds or not samples:
            async with session.post(f"{url}/predict/{quote(tag, safe='')}", data=next(bodies)) as reply:
                body = await reply.read()
            if reply.status == 429:
                refused += 1
                await asyncio.sleep(0.05)
            elif reply.status != 200:
                raise calls.failure(httpx.Response(reply.status, content=body), url)
            elif (now := time.perf_counter()) > start:
                timing, last = dict(_TIMING.findall(reply.headers["server-timing"])), now
                samples.append([1000 * (now - sent), *(float(timing[key]) for key in ("batch", *STAGES))])

    connector = aiohttp.TCPConnector(limit=0, ssl=trusted(url, ca_file))
    unlimited = aiohttp.ClientTimeout()
    try:
        async with aiohttp.ClientSession(
            connector=connector, headers=key_headers(), timeout=unlimited
        ) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))
    except aiohttp.ClientError as error:
        raise no_answer(url, error) from None
    latency, batch, *stages = np.array(samples).T
    means = {name: float(values.mean()) for name, values in zip(STAGES, stages, strict=True)}
    return LoadResult(
        clients=clients,
        requests=len(samples),
        refused=refused,
        images_per_second=len(samples) / (last - start),
        latency_ms={f"p{part}": float(np.percentile(latency, part)) for part in (50, 90, 99)},
        stage_ms=means | {"other": max(0, float(latency.mean()) - sum(means.values()))},
        batch_size=float(batch.mean()),
    )
