"""Answers a pipeline's items, through a dispatcher of its own."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from deployments.codecs.json_writer import to_json
from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.request import Item, ItemResult, MemoryRequest, Outcome, Pinned, Retired
from deployments.contract.table import CALLS_PER_PIPELINE_REPLICA, Route
from deployments.dispatch.dispatcher import Dispatcher
from deployments.images.decode import opened, upright_pixels
from deployments.model.costs import decoding_bytes
from deployments.model.outcomes import as_outcome, check_example, with_original
from deployments.model.threads import Threads
from deployments.monitoring.monitor import Monitor
from deployments.pipeline.calls import StepCalls, VersionGone
from deployments.pipeline.chain import Chain
from deployments.snapshots.hooks import guarded, import_module
from deployments.snapshots.snapshot import Snapshot

_POLL_SECONDS = 0.01
# The pixels stay until the last step, and copies of them travel to the models.
_HELD_PER_DECODED_BYTE = 1.5


class PipelineRunner:
    def __init__(
        self,
        tag: str,
        snapshot: Snapshot,
        dispatcher: Dispatcher,
        monitor: Monitor,
        cores: int,
        max_pixels: float,
    ) -> None:
        self._tag, self._snapshot, self._steps = tag, snapshot, snapshot.manifest.steps
        self._dispatcher, self._monitor, self._max_pixels = dispatcher, monitor, max_pixels
        self.threads = Threads(cores + 1, "steps")  # so that one slow function does not hold up all cutting
        self._functions = _functions(snapshot)

    async def run(self, item: Item) -> Outcome | MemoryRequest | Retired:
        try:
            return await self._run(item)
        except VersionGone:
            return Retired()
        except Exception as error:
            return as_outcome(error)

    async def _run(self, item: Item) -> ItemResult | MemoryRequest | TagserveError:
        assert item.pinned and not isinstance(item.payload, dict)
        start = time.monotonic()
        header = await self.threads.run(opened, item.payload, self._max_pixels)
        size = _HELD_PER_DECODED_BYTE * decoding_bytes(header.size)
        if size > max(item.granted, item.allowance / CALLS_PER_PIPELINE_REPLICA):
            return MemoryRequest(size, size, "An image of {}x{}".format(*header.size))
        pixels = await self.threads.run(upright_pixels, header)
        decoded = time.monotonic()
        while self._dispatcher.table.number < item.pinned.table_number:
            await asyncio.sleep(_POLL_SECONDS)
        calls = StepCalls(self._dispatcher, self._monitor, self._tag, item.pinned, start + item.seconds_left)
        chain = Chain(pixels, item, calls, self.threads, self._functions)
        prediction = await chain.run(self._steps)
        if item.raw:
            prediction = {"outputs": {"prediction": np.array(to_json(prediction), object)}}
        answer = ItemResult([prediction], decoded - start, time.monotonic() - decoded, 1)
        answer.versions, answer.steps = calls.ran, chain.seconds
        if item.preview == "all":
            return await self.threads.run(with_original, item, answer, chain.readout)
        return answer

    async def answer(self, image: bytes) -> Outcome:
        """Runs one image with the versions that serve now, whatever memory it takes."""
        route = Route("", None, self._snapshot.manifest, 1)
        while True:
            item = Item("", image, 1, raw=False, rows=1, size=len(image), granted=math.inf)
            try:
                item.pinned = Pinned(self._dispatcher.resolver.pin(route, {}), 0, "")
            except TagserveError as error:
                return error
            if isinstance(outcome := await self.run(item), Outcome):
                return outcome

    async def check_examples(self) -> None:
        for file, expected in self._snapshot.settings.examples.items():
            outcome = await self.answer((self._snapshot.folder / file).read_bytes())
            if isinstance(outcome, TagserveError) and outcome.code == "unknown_preprocessing":
                return  # it answers no photos, and says why
            check_example(
                file, expected, outcome.predictions[0] if isinstance(outcome, ItemResult) else outcome
            )


def _functions(snapshot: Snapshot) -> dict[str, Callable[..., Any]]:
    modules, functions = {}, {}
    for number, step in enumerate(snapshot.manifest.steps, 1):
        if step.python:
            file, _, name = step.python.rpartition(":")
            try:
                if file not in modules:
                    modules[file] = import_module(snapshot.folder / file)
                if not callable(function := getattr(modules[file], name, None)):
                    raise LoadError(f"The file has no function {name}. Define it, or correct the name.")
            except LoadError as error:
                raise LoadError(f"Step {number} ({step}): {error}") from None
            functions[step.python] = guarded(function)
    return functions
