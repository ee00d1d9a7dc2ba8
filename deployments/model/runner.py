"""An item's way through a replica: checked and decoded alone, run in a batch, read alone."""

import json
import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError, listing
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.request import Answer, Item, Prediction
from deployments.contract.signature import Tensors
from deployments.contract.tensors import (
    check_rows,
    common_rows,
    count_rows,
    in_parts,
    join_rows,
    pad_rows,
    take_rows,
)
from deployments.engines.base import Executor
from deployments.images.feeds import feed_image, with_constants
from deployments.images.resize import Frame
from deployments.images.scale import to_input
from deployments.outputs import read_row, row_of, unpadded
from deployments.outputs.preview import preview
from deployments.snapshots import hooks

logger = logging.getLogger("ray.serve")  # whose file Ray's dashboard shows

Outcome = Answer | TagserveError


@dataclass(slots=True)
class Feed:
    """An item that is ready for the engine."""

    item: Item
    inputs: Tensors
    by_rows: bool
    """False when the inputs can only be run whole and alone."""
    frame: Frame | None
    pixels: bool
    decode_seconds: float
    deadline: float

    @property
    def rows(self) -> int:
        """Counted from the arrays, so that it can't differ from what joins a batch. 0 unless `by_rows`."""
        return common_rows(self.inputs) if self.by_rows else 0


class Runner:
    """Safe to call from several threads at once."""

    def __init__(
        self,
        manifest: Manifest,
        executor: Executor,
        user: hooks.Hooks,
        max_batch: int,
        max_pixels: float,
    ) -> None:
        self._endpoints = manifest.endpoints
        self._executor = executor
        self._user = user
        self._max_pixels = max_pixels
        self.max_batch = max_batch
        """Shrinks for good when the device runs out of memory."""

    def decode(self, item: Item) -> Feed | TagserveError:
        start = time.perf_counter()
        deadline = start + item.seconds_left
        endpoint = self._endpoints[item.signature]
        signature, recipe = endpoint.signature, endpoint.recipe
        if isinstance(item.payload, dict):
            by_rows = count_rows(item.payload, signature) is not None
            return Feed(item, item.payload, by_rows, None, False, 0, deadline)
        assert recipe is not None, "the router sends images only where there is a recipe"
        as_pixels = self._executor.takes_pixels(item.signature)
        try:
            fed = feed_image(item.payload, signature, recipe, self._user, self._max_pixels, as_pixels)
        except Exception as error:
            return _as_outcome(error)
        if signature.rowwise and common_rows(fed.inputs) != 1:
            shapes = listing(f"{name!r} {list(array.shape)}" for name, array in fed.inputs.items())
            message = f"`preprocess` must return one row for each image, but for this one gave {shapes}."
            return TagserveError("model_error", f"{message} Fix the module.")
        seconds = time.perf_counter() - start
        return Feed(item, fed.inputs, signature.rowwise, fed.frame, fed.pixels, seconds, deadline)

    def run(self, feeds: list[Feed]) -> list[Outcome]:
        """Feeds share a call only when their signatures, shapes and types are the same."""
        alike: dict[object, list[Feed]] = defaultdict(list)
        now = time.perf_counter()
        for feed in (feed for feed in feeds if feed.deadline > now):
            shapes = tuple((name, array.shape[1:]) for name, array in feed.inputs.items())
            shares = feed.by_rows and self._endpoints[feed.item.signature].signature.batchable
            alike[(feed.item.signature, feed.pixels, shapes) if shares else id(feed)].append(feed)
        outcomes = {
            id(feed): outcome
            for batch in alike.values()
            for feed, outcome in zip(batch, self._run_batch(batch), strict=True)
        }
        late = TagserveError("deadline_exceeded", "The deadline passed before the model was free.")
        return [outcomes.get(id(feed), late) for feed in feeds]

    def answer(self, item: Item) -> Answer:
        """One item, start to end."""
        feed = self.decode(item)
        outcome = self.run([feed])[0] if isinstance(feed, Feed) else feed
        if isinstance(outcome, TagserveError):
            raise outcome
        return outcome

    def _run_batch(self, batch: list[Feed]) -> list[Outcome]:
        first = batch[0]
        start = time.perf_counter()
        try:
            outputs, batch_rows = self._compute(first, join_rows([feed.inputs for feed in batch]))
            own_outputs = _split(outputs, batch)
        except Exception as raised:
            if len(batch) > 1:
                # Halving finds the culprit in few calls, and its neighbours get their answers.
                half = len(batch) // 2
                return self._run_batch(batch[:half]) + self._run_batch(batch[half:])
            error = _as_outcome(raised)
            blames_image = not isinstance(first.item.payload, dict) and error.code == "bad_tensor"
            return [TagserveError("bad_image", error.message) if blames_image else error]
        seconds = time.perf_counter() - start

        outcomes: list[Outcome] = []
        for feed, own in zip(batch, own_outputs, strict=True):
            try:
                outcomes.append(Answer(self._read(feed, own), feed.decode_seconds, seconds, batch_rows))
            except Exception as error:
                outcomes.append(_as_outcome(error))
        return outcomes

    def _compute(self, first: Feed, inputs: Tensors) -> tuple[Tensors, int]:
        """The outputs, and the most rows that ran in one call."""
        signature = self._endpoints[first.item.signature].signature
        while True:
            step = min(common_rows(inputs), signature.fixed_rows or self.max_batch) if first.by_rows else 1
            try:
                if not first.by_rows:
                    return self._call(first, inputs), step
                parts = []
                for part in in_parts(inputs, step):
                    rows = common_rows(part)
                    outputs = check_rows(self._call(first, part), signature.fixed_rows or rows)
                    parts.append(take_rows(outputs, 0, rows))
                return join_rows(parts, signature.outputs), step
            except MemoryError:
                if step <= 1 or signature.fixed_rows:
                    message = "The model ran out of memory on this input alone. Send a smaller one"
                    raise TagserveError("too_large", f"{message}, or raise its `gpu` share.") from None
                self.max_batch = min(self.max_batch, step // 2)

    def _call(self, feed: Feed, inputs: Tensors) -> Tensors:
        endpoint = self._endpoints[feed.item.signature]
        fixed = endpoint.signature.fixed_rows
        if fixed and (feed.by_rows or not isinstance(feed.item.payload, dict)):
            inputs = pad_rows(inputs, fixed)
        inputs = with_constants(inputs, endpoint, feed.pixels)
        return self._executor.run(feed.item.signature, inputs, feed.pixels)

    def _read(self, feed: Feed, outputs: Tensors) -> list[Prediction]:
        item, endpoint = feed.item, self._endpoints[feed.item.signature]
        if isinstance(item.payload, dict) and (item.raw or not feed.rows):
            return [{"outputs": unpadded(outputs, endpoint.signature)}]
        rows = (row_of(outputs, endpoint.signature, index) for index in range(feed.rows or 1))
        predictions = [self._predict(row, endpoint, feed) for row in rows]
        if item.preview and (recipe := endpoint.recipe):
            fed = feed.inputs.get(recipe.input)
            if feed.pixels:
                fed = to_input(feed.inputs[recipe.input], recipe)
            predictions[0]["preview"] = preview(fed, recipe, feed.frame)
        return predictions

    def _predict(self, row: Tensors, endpoint: Endpoint, feed: Feed) -> Prediction:
        if feed.item.raw:
            return {"outputs": row}
        if endpoint.readout.kind == "hook" and self._user.postprocess:
            return _as_prediction(hooks.call(self._user.postprocess, row))
        try:
            return read_row(row, endpoint, feed.item.top_k, feed.frame)
        except (ValueError, TypeError, IndexError) as error:
            message = f"The outputs can't be read as {endpoint.readout.kind} ({error})."
            raise TagserveError("model_error", f"{message} See them with raw=true.") from None


def _split(outputs: Tensors, batch: list[Feed]) -> list[Tensors]:
    """Gives each feed as many rows as it brought."""
    if not batch[0].by_rows:
        return [outputs]
    edges = list(accumulate((feed.rows for feed in batch), initial=0))
    check_rows(outputs, edges[-1])
    return [take_rows(outputs, start, stop) for start, stop in pairwise(edges)]


def _as_outcome(error: Exception) -> TagserveError:
    """Whatever one item raises is that item's alone."""
    if isinstance(error, TagserveError):
        return error
    logger.error("The model failed on an item.", exc_info=error)
    message = f"The model failed on this input with {type(error).__name__}."
    return TagserveError("model_error", f"{message} The replica's log says why.")


def _as_prediction(result: Any) -> Prediction:
    """As plain JSON values, which is all that a router can be sure to unpickle and send."""
    try:
        plain = json.loads(json.dumps(result, default=lambda value: np.asarray(value).tolist()))
    except (TypeError, ValueError, RecursionError):
        message = "`postprocess` must return what JSON can hold, or NumPy arrays of it."
        raise TagserveError("model_error", message) from None
    return plain if isinstance(plain, dict) and "error" not in plain else {"result": plain}
