"""An item's way through a replica: checked and decoded alone, then run and read in a batch."""

import time
from collections import defaultdict

from deployments.contract.errors import TagserveError, listing
from deployments.contract.manifest import Manifest
from deployments.contract.request import Item, ItemResult, MemoryRequest, Outcome
from deployments.contract.signature import Tensors
from deployments.contract.tensors import (
    check_rows,
    common_rows,
    count_rows,
    join_rows,
    pad_rows,
    take_rows,
)
from deployments.engines.base import EngineBroken, Executor
from deployments.images.decode import opened
from deployments.images.feeds import feed_image, with_constants
from deployments.model.batch_limits import BatchLimits
from deployments.model.costs import Costs
from deployments.model.feed import Feed
from deployments.model.outcomes import as_outcome, with_original
from deployments.model.reader import Reader
from deployments.snapshots import hooks
from deployments.snapshots.snapshot import Probe

_MOST_PROBES_OUT_OF_MEMORY = 3


class Runner:
    """Decodes items, runs them in batches and reads their outputs. Safe to call from several threads."""

    def __init__(
        self,
        manifest: Manifest,
        executor: Executor,
        user: hooks.Hooks,
        max_batch: int,
        max_pixels: float,
        probe: Probe | None = None,
        costs: Costs | None = None,
    ) -> None:
        """After a failure `probe` is run, to tell a bad input from a broken engine."""
        self._probe = probe
        self._costs = costs or Costs(manifest, max_batch)
        self._probes_out_of_memory = self._calls_out_of_memory = 0
        self._limits = BatchLimits(max_batch, executor.tunes_each_shape)
        self._endpoints = manifest.endpoints
        self._executor = executor
        self._user = user
        self._reader = Reader(manifest.endpoints, user)
        self._max_pixels = max_pixels
        self.max_batch = max_batch

    def decode(self, item: Item, allowance: float | None = None) -> Feed | MemoryRequest | TagserveError:
        """Decodes an item, or asks for memory if it needs more than `allowance`, by default its own."""
        try:
            return self._decode(item, allowance or item.allowance)
        except Exception as error:
            return as_outcome(error)

    def _decode(self, item: Item, allowance: float) -> Feed | MemoryRequest:
        start = time.perf_counter()
        deadline = start + item.seconds_left
        endpoint, most = self._endpoints[item.signature], self._max_pixels
        signature, recipe = endpoint.signature, endpoint.recipe
        if isinstance(item.payload, dict):
            rows = count_rows(item.payload, signature) or 0
            needs = self._costs.of_tensors(item, allowance, endpoint, item.payload, most)
            return needs or Feed(item, item.payload, rows, None, False, 0, deadline)
        assert recipe is not None, "the router sends images only where there is a recipe"
        size = (header := opened(item.payload, most)).size
        if needs := self._costs.of_image(item, allowance, endpoint, size):
            return needs
        as_pixels = self._executor.takes_pixels(item.signature)
        fed = feed_image(item.payload, signature, recipe, self._user, most, as_pixels, header)
        if recipe.feed == "hook" and (
            needs := self._costs.of_image(item, allowance, endpoint, size, fed.inputs)
        ):
            return needs
        if signature.rowwise and not fed.pixels and common_rows(fed.inputs) != 1:
            shapes = listing(f"{name!r} {list(array.shape)}" for name, array in fed.inputs.items())
            message = f"`preprocess` must return one row for each image, but for this one gave {shapes}."
            raise TagserveError("model_error", f"{message} Fix the module.")
        seconds = time.perf_counter() - start
        return Feed(
            item,
            fed.inputs | item.extra_inputs if item.extra_inputs else fed.inputs,
            int(signature.rowwise),
            fed.frame,
            fed.pixels,
            seconds,
            deadline,
        )

    def run(self, feeds: list[Feed]) -> list[Outcome]:
        """Runs feeds and returns their outcomes. Those of one signature, shape and type share calls."""
        alike: dict[object, list[Feed]] = defaultdict(list)
        now = time.perf_counter()
        for feed in (feed for feed in feeds if feed.deadline > now):
            batchable = feed.rows and self._endpoints[feed.item.signature].signature.batchable
            alike[feed.shape if batchable else id(feed)].append(feed)
        outcomes = {
            id(feed): outcome
            for batch in alike.values()
            for feed, outcome in zip(batch, self._run_batch(batch), strict=True)
        }
        late = TagserveError("deadline_exceeded", "The deadline passed before the model was free.")
        return [outcomes.get(id(feed), late) for feed in feeds]

    def answer(self, item: Item) -> ItemResult:
        """Runs one item from start to end, whatever memory it takes. Raises if it fails."""
        feed = self.decode(item)
        outcome = self.run([feed])[0] if isinstance(feed, Feed) else feed
        if isinstance(outcome, TagserveError):
            raise outcome
        assert isinstance(outcome, ItemResult)
        return outcome

    def add_original(self, item: Item, outcome: Outcome) -> Outcome:
        return with_original(item, outcome, self._endpoints[item.signature].readout)

    def _run_batch(self, batch: list[Feed]) -> list[Outcome]:
        first = batch[0]
        start = time.perf_counter()
        try:
            outputs, batch_rows = self._compute(first, join_rows([feed.inputs for feed in batch]))
        except EngineBroken:
            raise
        except Exception as raised:
            if len(batch) > 1:
                # Halving finds the culprit in few calls, and its neighbours get their answers.
                half = len(batch) // 2
                return self._run_batch(batch[:half]) + self._run_batch(batch[half:])
            self._check_engine()
            return [self._blaming_input(as_outcome(raised), first)]
        seconds, self._probes_out_of_memory = time.perf_counter() - start, 0
        outcomes: list[Outcome] = [
            read
            if isinstance(read, TagserveError)
            else ItemResult(read[0], feed.decode_seconds, seconds, batch_rows, read[1], own_answers=read[2])
            for feed, read in zip(batch, self._reader.read(batch, outputs), strict=True)
        ]
        if result := next((each for each in outcomes if isinstance(each, ItemResult)), None):
            result.rechecked = self._executor.take_rechecked()
            result.out_of_memory, self._calls_out_of_memory = self._calls_out_of_memory, 0
        return outcomes

    def _blaming_input(self, error: TagserveError, feed: Feed) -> TagserveError:
        """Adds the caller's input size and a cure to a library's error about shapes, which names neither."""
        if error.code != "bad_tensor":
            return error
        if not isinstance(feed.item.payload, dict):
            advice = " Send another image."
            if feed.frame and feed.frame.target == feed.frame.original:
                advice = " The image was {}x{}. Send another, or set `image.size`.".format(*feed.frame.target)
            return TagserveError("bad_image", error.message + advice)
        signature = self._endpoints[feed.item.signature].signature
        sent = listing(f"{name!r} {list(array.shape)}" for name, array in feed.inputs.items())
        rule = (
            f"sides that divide by {signature.side_multiple}"
            if signature.side_multiple > 1
            else "what it was trained on"
        )
        return TagserveError("bad_tensor", f"{error} This request has {sent}. Send {rule}.")

    def _check_engine(self) -> None:
        try:
            if self._probe:
                self._executor.run(self._probe.signature, self._probe.inputs)
            self._probes_out_of_memory = 0
        except Exception as error:
            self._probes_out_of_memory += 1
            # Another batch may hold the memory just now; but a dead card can also say that it has none.
            if isinstance(error, MemoryError) and self._probes_out_of_memory < _MOST_PROBES_OUT_OF_MEMORY:
                return
            raise EngineBroken("It fails on an input that it ran when it started.") from error

    def _compute(self, first: Feed, inputs: Tensors) -> tuple[Tensors, int]:
        """Runs the inputs in parts, and returns the outputs and the most rows that ran in one call."""
        signature = self._endpoints[first.item.signature].signature
        fixed = signature.fixed_rows
        if not first.rows:
            is_image = not isinstance(first.item.payload, dict)
            return self._call(first, pad_rows(inputs, fixed) if fixed and is_image else inputs), 1
        parts, done, total = [], 0, common_rows(inputs)
        # An item of many large rows may have been granted the memory for only some at a time.
        needed, granted = self._costs.running(first.item.signature, first.inputs), first.item.granted
        most = max(1, int(first.rows * granted / needed)) if 0 < granted < needed else total
        while done < total:
            size = fixed or self._limits.next_size(first.shape, min(total - done, most))
            part = take_rows(inputs, done, done + size)
            try:
                outputs = check_rows(self._call(first, pad_rows(part, size)), size)
            except MemoryError:
                if size == 1 or fixed:
                    raise
                self._limits.shrink(first.shape, size)
                continue
            parts.append(take_rows(outputs, 0, common_rows(part)))
            done += common_rows(part)
        return join_rows(parts, signature.outputs), max(map(common_rows, parts))

    def _call(self, feed: Feed, inputs: Tensors) -> Tensors:
        inputs = with_constants(inputs, self._endpoints[feed.item.signature], feed.pixels)
        try:
            return self._executor.run(feed.item.signature, inputs, feed.pixels)
        except MemoryError:
            self._calls_out_of_memory += 1
            raise
