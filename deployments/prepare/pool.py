"""Prepares sources in the background, a few at a time, and keeps their snapshots pinned."""

import asyncio
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from deployments.contract.errors import LoadError
from deployments.contract.source import Source
from deployments.machine import hardware
from deployments.prepare.staging import prepare_source
from deployments.snapshots.cache import Cache, CacheError
from deployments.snapshots.fetch import CHUNK_BYTES
from deployments.snapshots.snapshot import Snapshot, files, is_whole

_MOST_AT_ONCE = 4  # each takes about a gigabyte


class Preparer:
    def __init__(self, cache: Cache, max_bytes: float) -> None:
        self._cache = cache
        self._max_bytes = max_bytes
        self.slots = min(_MOST_AT_ONCE, hardware.usable_cores())
        self._pool = ThreadPoolExecutor(self.slots, "prepare")
        self._pins: dict[str, IO[bytes]] = {}

    async def prepare(self, source: Source) -> Snapshot:
        """Prepares a source and pins its snapshot. Cancelling this ends the work too."""
        unwanted = threading.Event()
        try:
            snapshot, pin = await asyncio.wrap_future(self._pool.submit(self._prepare, source, unwanted))
        finally:
            unwanted.set()
        self._pins.setdefault(snapshot.key, pin)
        return snapshot

    def keep_only(self, keys: set[str]) -> None:
        for key in self._pins.keys() - keys:
            self._pins.pop(key).close()
        for key in keys - self._pins.keys():
            with suppress(CacheError):  # the next `reconcile` tries again
                self._pins[key] = self._cache.pin(key)

    async def files(self, key: str, source: Source) -> dict[str, int]:
        """Returns the names and sizes of a snapshot's files, after rebuilding it if it is damaged."""
        folder = self._cache.snapshot(key).folder
        if not await asyncio.to_thread(is_whole, folder):
            try:
                rebuilt = (await self.prepare(source)).key
            except CacheError:
                raise
            except LoadError:
                rebuilt = None
            if rebuilt != key:
                raise LoadError(
                    "Its snapshot in the cache is damaged, and the files that it was made from "
                    "are gone. Put a working model in the folder."
                )
        return {name: (folder / name).stat().st_size for name in files(folder)}

    def chunk(self, key: str, name: str, offset: int) -> bytes:
        folder = self._cache.snapshot(key).folder
        if key not in self._pins or name not in files(folder):
            raise LoadError("No such file is in a snapshot that is being served.")
        with (folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def _prepare(self, source: Source, unwanted: threading.Event) -> tuple[Snapshot, IO[bytes]]:
        def check_cancelled() -> None:
            if unwanted.is_set():
                raise CancelledError

        try:
            return prepare_source(source, self._cache, check_cancelled)
        finally:
            with suppress(CacheError, OSError):  # after a failure too, since it may make room
                self._cache.trim(self._max_bytes)
