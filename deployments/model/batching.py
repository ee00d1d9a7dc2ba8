"""Feeds a runner from Serve's batch queue, off the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from ray import serve

from deployments.contract.errors import TagserveError
from deployments.contract.request import Item
from deployments.model.runner import Feed, Outcome, Runner
from deployments.ray_compat import internals

Value = TypeVar("Value")

# Less than this is decoded sooner than it could be shared out among threads.
_WORTH_A_THREAD_BYTES = 16_384


class Batcher:
    def __init__(self, runner: Runner, cores: int, concurrent_batches: int, wait_seconds: float) -> None:
        self._runner = runner
        self._cores = cores
        # Separate pools, so that the next batch is decoded while this one runs.
        self._decoders = ThreadPoolExecutor(cores, "decode")
        self._runners = ThreadPoolExecutor(concurrent_batches, "engine")
        self._started: dict[object, float] = {}
        most = runner.max_batch

        def count_rows(groups: list[list[Feed]]) -> int:
            # Serve refuses an entry over the limit, and can lose its loop doing so. The runner
            # splits such a group, so here it just fills the batch.
            return sum(min(most, sum(feed.rows or most for feed in group)) for group in groups)

        @serve.batch(
            max_batch_size=most,
            batch_wait_timeout_s=wait_seconds,
            max_concurrent_batches=concurrent_batches,
            batch_size_fn=count_rows,
        )
        async def run_batch(groups: list[list[Feed]]) -> list[list[Outcome]]:
            feeds = [feed for group in groups for feed in group]
            outcomes = iter(await self._in_thread(self._runners, runner.run, feeds))
            return [list(islice(outcomes, len(group))) for group in groups]

        self._run_batch: Any = run_batch

    async def run(self, items: list[Item]) -> list[Outcome]:
        decoded = await self._decode(items)
        feeds = [feed for feed in decoded if isinstance(feed, Feed)]
        outcomes = iter(await self._run_batch(feeds) if feeds else ())
        return [next(outcomes) if isinstance(feed, Feed) else feed for feed in decoded]

    async def problem(self, hang_seconds: float) -> str | None:
        """Why this replica will never answer again, if so."""
        if not await internals.is_batching_alive(self._run_batch):
            return "The batching loop has ended."
        if any(time.monotonic() - start > hang_seconds for start in list(self._started.values())):
            return f"The model has not returned for {hang_seconds:g} s."
        return None

    async def _decode(self, items: list[Item]) -> list[Feed | TagserveError]:
        def decode(part: list[Item]) -> list[Feed | TagserveError]:
            return [self._runner.decode(item) for item in part]

        size = sum(item.size for item in items if not isinstance(item.payload, dict))
        if not size:
            return decode(items)
        threads = min(self._cores, len(items), 1 + size // _WORTH_A_THREAD_BYTES)
        if threads == 1:
            return await self._in_thread(self._decoders, decode, items)
        step = -(-len(items) // threads)
        parts = [items[start : start + step] for start in range(0, len(items), step)]
        done = await asyncio.gather(*(self._in_thread(self._decoders, decode, part) for part in parts))
        return [feed for part in done for feed in part]

    def _in_thread(
        self, pool: ThreadPoolExecutor, work: Callable[[Any], Value], argument: Any
    ) -> asyncio.Future[Value]:
        def watched() -> Value:
            self._started[watched] = time.monotonic()
            try:
                return work(argument)
            finally:
                del self._started[watched]

        return asyncio.get_running_loop().run_in_executor(pool, watched)
