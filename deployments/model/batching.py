"""Feeds a runner from Serve's batch queue. All but the lightest work is done off the event loop."""

import asyncio
import gc
import logging
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

from ray import serve

from deployments.contract.errors import TagserveError
from deployments.contract.request import Item, MemoryRequest, Outcome
from deployments.contract.tensors import count_bytes
from deployments.machine import memory
from deployments.model.feed import Feed
from deployments.model.runner import Runner
from deployments.model.startup import Started
from deployments.model.threads import Threads
from deployments.ray_compat import internals

logger = logging.getLogger(__name__)

# Less than this is decoded sooner than it could be shared out among threads.
_WORTH_A_THREAD_BYTES = 16_384
# For a light model, work up to these takes less time than handing it to a thread and back.
_LIGHT_INPUT_BYTES, _LIGHT_ALLOWANCE = 128 * 1024, 2**20
_TIDY_SECONDS = 5


class Batcher:
    def __init__(self, started: Started, cores: int, wait_seconds: float) -> None:
        self._runner, self._is_light = started.runner, started.is_light
        self._cores = cores
        # Separate pools, so that the next batch is decoded while this one runs.
        self._decoders = Threads(cores, "decode")
        self._runners = Threads(started.batches_at_once, "engine")
        self._large_begun = self._large_ended = 0
        most = started.runner.max_batch

        def count_rows(groups: list[list[Feed]]) -> int:
            # Serve refuses an entry over the limit, and can lose its loop doing so. The runner
            # splits such a group, so here it just fills the batch.
            return sum(min(most, sum(feed.rows or most for feed in group)) for group in groups)

        @serve.batch(
            max_batch_size=most,
            batch_wait_timeout_s=wait_seconds,
            max_concurrent_batches=started.batches_at_once,
            batch_size_fn=count_rows,
        )
        async def run_batch(groups: list[list[Feed]]) -> list[list[Outcome]]:
            feeds = [feed for group in groups for feed in group]
            is_light = (
                self._is_light and sum(count_bytes(feed.inputs) for feed in feeds) <= _LIGHT_INPUT_BYTES
            )
            run = self._runner.run
            outcomes = iter(run(feeds) if is_light else await self._runners.run(run, feeds))
            return [list(islice(outcomes, len(group))) for group in groups]

        self._run_batch: Any = run_batch

    async def run(self, items: list[Item]) -> list[Outcome | MemoryRequest]:
        if not any(item.granted for item in items):
            return await self._run(items)
        self._large_begun += 1
        try:
            return await self._run(items)
        finally:
            self._large_ended += 1
            # Memory is given back before the router grants it to another item, maybe on another thread.
            if any(item.granted > item.allowance for item in items):
                await asyncio.to_thread(memory.give_back)

    async def keep_tidying(self, renew: Callable[[], Runner] | None) -> None:
        """Frees memory in quiet spells. After large inputs it reloads the engine, to drop its buffers."""
        tidier, tidied = memory.Tidier(), 0

        def let_go() -> None:
            try:
                self._runner = renew() if renew else self._runner
            except Exception:  # the present engine still serves
                logger.exception("The model could not be loaded afresh.")
            gc.collect()

        while True:
            before = self._large_ended
            await asyncio.sleep(_TIDY_SECONDS)
            if self._large_begun == before:
                await asyncio.to_thread(tidier.tidy, let_go if before > tidied else None)
                tidied = before

    async def _run(self, items: list[Item]) -> list[Outcome | MemoryRequest]:
        decoded = self._decode_light(items) if self._is_light else []
        decoded += await self._decode(items[len(decoded) :])
        feeds = [feed for feed in decoded if isinstance(feed, Feed)]
        answers = await self._run_batch(feeds) if feeds else []
        for at, feed in enumerate(feeds):
            if feed.item.preview == "all":
                answers[at] = await self._decoders.run(self._runner.add_original, feed.item, answers[at])
        feeds.clear()  # Serve keeps its last batch until the next one comes
        outcomes = iter(answers)
        return [next(outcomes) if isinstance(feed, Feed) else feed for feed in decoded]

    async def problem(self, hang_seconds: float) -> str | None:
        """Returns why this replica will never answer again, or None if it is healthy."""
        if not await internals.is_batching_alive(self._run_batch):
            return "The batching loop has ended."
        if self._decoders.hangs(hang_seconds) or self._runners.hangs(hang_seconds):
            return f"The model has not returned for {hang_seconds:g} s."
        return None

    def _decode_light(self, items: list[Item]) -> list[Feed | MemoryRequest | TagserveError]:
        """Decodes items on the event loop, up to the first whose header shows that it is large."""
        if sum(item.size + item.granted for item in items) > _WORTH_A_THREAD_BYTES:
            return []
        feeds = (self._runner.decode(item, _LIGHT_ALLOWANCE) for item in items)
        return list(takewhile(lambda feed: not isinstance(feed, MemoryRequest), feeds))

    async def _decode(self, items: list[Item]) -> list[Feed | MemoryRequest | TagserveError]:
        def decode(part: list[Item]) -> list[Feed | MemoryRequest | TagserveError]:
            return [self._runner.decode(item) for item in part]

        size = sum(item.size for item in items if _is_encoded(item))
        if not size:
            return decode(items)
        threads = min(self._cores, len(items), 1 + size // _WORTH_A_THREAD_BYTES)
        if threads == 1:
            return await self._decoders.run(decode, items)
        step = -(-len(items) // threads)
        parts = [items[start : start + step] for start in range(0, len(items), step)]
        done = await asyncio.gather(*(self._decoders.run(decode, part) for part in parts))
        return [feed for part in done for feed in part]


def _is_encoded(item: Item) -> bool:
    return not isinstance(item.payload, dict) or any(each.dtype == object for each in item.payload.values())
