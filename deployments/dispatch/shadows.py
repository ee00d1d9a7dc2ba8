"""Sends copies of answered requests to a shadow version, and counts how often it agrees."""

import asyncio
import contextvars
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

from deployments.captures.capturer import Capturer
from deployments.contract.errors import TagserveError
from deployments.contract.request import MOST_BEST, PredictionOrError, Request, Result
from deployments.evaluation.agreement import agree
from deployments.monitoring import trace
from deployments.monitoring.metrics import MetricsRecorder, labels_of

logger = logging.getLogger(__name__)

_MOST_BYTES = 32 * 2**20
_COPIES_AT_ONCE = 2
_TIMEOUT_SECONDS = 60
# While callers wait, a shadow rests this many times as long as it has worked.
_REST, _LONGEST_REST_SECONDS = 9, 30


class Shadows:
    def __init__(
        self, dispatch: Callable[[Request], Awaitable[Result]], recorder: MetricsRecorder, capturer: Capturer
    ) -> None:
        self._dispatch, self._recorder, self._capturer = dispatch, recorder, capturer
        self._copies: dict[str, set[asyncio.Task[None]]] = {}
        self._rested_at: dict[str, float] = {}

    def offer(
        self, request: Request, result: Result, size: int, shadow: int, revision: str, others_wait: bool
    ) -> None:
        """Returns at once. `size` is the bytes of the request's inputs."""
        copies = self._copies.setdefault(request.tag, set())
        rests = bool(copies) or time.monotonic() < self._rested_at.get(request.tag, 0)
        is_large = result.rows > MOST_BEST or size + result.size > _MOST_BYTES
        if is_large or len(copies) >= _COPIES_AT_ONCE or (others_wait and rests):
            self._recorder.count_shadow(labels_of(request.tag, shadow), revision, "dropped", result.rows)
            return
        copy = replace(request, version=shadow, timeout=_TIMEOUT_SECONDS, versions={}, is_live_step=False)
        # In a context of its own, so that nothing of it reaches the caller's trace.
        comparison = self._compare(copy, revision, result, trace.current().id)
        task = asyncio.create_task(comparison, context=contextvars.Context())
        copies.add(task)
        task.add_done_callback(copies.discard)

    async def _compare(self, copy: Request, revision: str, served: Result, request_id: str) -> None:
        labels, start = labels_of(copy.tag, copy.version), time.monotonic()
        trace.CURRENT.set(own := trace.Trace("shadow", ""))
        try:
            result = await self._dispatch(copy)
            self._recorder.count_classes(labels, result)
            outcomes, differing = await asyncio.to_thread(_outcomes, served, result)
            self._capturer.offer_disagreements(served, result, differing, request_id)
        except TagserveError as error:
            outcomes = Counter({"dropped" if error.code == "overloaded" else "failed": served.rows})
            logger.warning("The shadow failed: %s", error, extra={"model": copy.tag, "version": copy.version})
        finally:
            own.release()
        for outcome, images in outcomes.items():
            self._recorder.count_shadow(labels, revision, outcome, images)
        now = time.monotonic()
        self._rested_at[copy.tag] = now + min(_REST * (now - start), _LONGEST_REST_SECONDS)


def _outcomes(served: Result, shadowed: Result) -> tuple[Counter[str], list[int]]:
    """Counts the images by outcome. Also returns the places in `answered` of those that differed."""
    both = served, shadowed
    if may_be_kept := all(each.answered for each in both):
        ours, theirs = ([image.prediction for image in each.answered] for each in both)
    else:
        by_class = all(len(each.best) == each.rows for each in both)
        ours, theirs = (_best_only(each) if by_class else each.predictions for each in both)
    if len(ours) != len(theirs):
        return Counter(differed=served.rows), []
    # One raw prediction holds all the rows of a tensor.
    outcomes, rows, differing = Counter[str](), max(1, served.rows // len(ours)), []
    for at, (one, two) in enumerate(zip(ours, theirs, strict=True)):
        if not isinstance(one, TagserveError):
            outcome = (
                "failed" if isinstance(two, TagserveError) else "agreed" if agree(one, two) else "differed"
            )
            outcomes[outcome] += rows
            if may_be_kept and outcome == "differed":
                differing.append(at)
    return outcomes, differing


def _best_only(result: Result) -> list[PredictionOrError]:
    best = ({"classes": [{"label": label}]} for label, _ in result.best)
    if not result.from_images:
        return list(best)
    return [each if isinstance(each, TagserveError) else next(best) for each in result.predictions]
