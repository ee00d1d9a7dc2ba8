"""Scans the models folder again and again, and keeps what it says once that has stopped changing."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from deployments.contract.errors import cause_of
from deployments.contract.model_config import Change
from deployments.contract.source import TagSources
from deployments.sources.catalog import Catalog
from deployments.sources.settling import Settler, pause_after_scan, unread_warning

logger = logging.getLogger(__name__)

_SCANS_TO_SETTLE = 2
_ROUND_SECONDS = 1.0
_CATCH_UP_POLL_SECONDS = 0.1
# A bucket may never stop changing.
_LONGEST_CATCH_UP_SECONDS = 60


class Watcher:
    def __init__(
        self,
        catalog: Catalog,
        wanted: dict[str, TagSources] | None,
        on_change: Callable[[], None],
        failure_level: int,
    ) -> None:
        self.wanted = wanted
        """What is to be served. It is None until a scan has succeeded."""
        self.problem: str | None = None
        self._catalog = catalog
        self._on_change, self._failure_level = on_change, failure_level
        self._settler = Settler(wanted)
        self._scanning = asyncio.Lock()
        self._scans_begun = self._scans_ended = self._waiting = 0

    async def keep_scanning(self) -> None:
        scanned_at = -math.inf
        while True:
            async with self._scanning:
                began, cpu = time.monotonic(), time.process_time()
                changed = await asyncio.to_thread(self._catalog.follow_config_file, time.time())
                every = self._catalog.poll_seconds
                is_due = every and (self._waiting or began - scanned_at >= every)
                if is_due or changed or not self._scans_ended or self.wanted is None:
                    await self._scan(changed)
                    scanned_at = began
                # Neither waiting for a bucket nor the work of other threads is the scan's own.
                cost = min(time.monotonic() - began, time.process_time() - cpu)
            await asyncio.sleep(pause_after_scan(min(every or _ROUND_SECONDS, _ROUND_SECONDS), cost))

    async def apply(self, change: Change) -> set[str]:
        """Applies a caller's change at once, and returns the tags that it touches."""
        async with self._scanning:
            tags = await asyncio.to_thread(self._catalog.apply, change)
            await self._scan(tags)
        return tags

    async def catch_up(self) -> None:
        """Scans without the usual pause until `wanted` shows what is in the folder now."""
        enough, until = self._scans_begun + _SCANS_TO_SETTLE, time.monotonic() + _LONGEST_CATCH_UP_SECONDS
        self._waiting += 1
        try:
            while self._catalog.poll_seconds and (
                self._scans_ended < enough or (self._settler.is_uploading and time.monotonic() < until)
            ):
                await asyncio.sleep(_CATCH_UP_POLL_SECONDS)
        finally:
            self._waiting -= 1

    async def _scan(self, at_once: set[str]) -> None:
        wanted: dict[str, TagSources] | None
        catalog = self._catalog
        self._scans_begun += 1
        try:
            found = await asyncio.to_thread(catalog.scan)
            wanted = self._settler.settle(found, time.time(), at_once, catalog.unread)
            problem = " ".join(filter(None, (catalog.problem, unread_warning(catalog.unread)))) or None
        except Exception as error:
            wanted, problem = self.wanted, f"The models folder can't be read: {cause_of(error)}."
        self._scans_ended += 1
        if problem and problem != self.problem:
            logger.log(self._failure_level, "%s", problem)
        elif self.problem and not problem:
            logger.info("The models can be read again.")
        if (wanted, problem) != (self.wanted, self.problem):
            self.wanted, self.problem = wanted, problem
            self._on_change()
