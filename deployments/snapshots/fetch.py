"""Gets a snapshot onto this node through Ray, so that nodes need no shared disk."""

import asyncio
from contextlib import ExitStack
from typing import Any

from deployments.contract.errors import LoadError
from deployments.snapshots.cache import Cache, publish, writing
from deployments.snapshots.snapshot import is_whole

CHUNK_BYTES = 32 * 2**20


async def fetch_snapshot(cache: Cache, key: str, supervisor: Any) -> None:
    folder = cache.snapshot(key).folder
    if await asyncio.to_thread(is_whole, folder):
        return
    # On the Supervisor's node this call rebuilds the same folder, so it must come before the lock.
    sizes: dict[str, int] = await supervisor.snapshot_files.remote(key)
    with writing(), ExitStack() as stack:
        await asyncio.to_thread(stack.enter_context, cache.building(key))
        if await asyncio.to_thread(is_whole, folder):
            return
        copy = stack.enter_context(cache.scratch()) / key
        for name, size in sizes.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with (copy / name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(await supervisor.snapshot_chunk.remote(key, name, offset))
        if not await asyncio.to_thread(is_whole, copy):
            raise LoadError("The model's snapshot was damaged on its way to this node.")
        publish(copy, folder)
