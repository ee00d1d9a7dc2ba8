"""The gate's photos: a digest of what they hold, and a version's score on them."""

import asyncio
import hashlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass

from deployments.contract.errors import LoadError
from deployments.contract.settings import EvaluationSettings
from deployments.evaluation.asking import ScoredVersion, answers
from deployments.evaluation.photos import NoImage, Photos
from deployments.evaluation.scores import Scores
from deployments.evaluation.truth import UnknownLabel

_CLIENTS = 2  # few, since callers use the same replicas
_READERS = 8
_LOOK_SECONDS, _LONGEST_SECONDS = 10, 600
_LISTING_SHARE = 0.02  # of the time, so that a large folder or a bucket is listed less often
_MOST_UNUSABLE = 0.1


@dataclass(frozen=True)
class Score:
    accuracy: float
    photos: int
    misfit: str | None = None
    """Why some labels fit none of the model's classes. Their photos count as wrong."""


class Holdout:
    """Keeps a digest of the photos' names, contents and labels."""

    def __init__(self, gate: EvaluationSettings, on_change: Callable[[], None] = lambda: None) -> None:
        self.gate, self._on_change = gate, on_change
        self.digest: str | None = None
        """None until the photos have been read, and while they can't be."""
        self.problem: str | None = None
        self._listed: object = None
        self._looking = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        self._looked_at, self._pause = -math.inf, 0.0

    def watch(self, now: float) -> None:
        """Starts another look if one is due."""
        if now - self._looked_at >= self._pause and (self._task is None or self._task.done()):
            self._looked_at, self._task = now, asyncio.create_task(self.look())

    async def look(self) -> None:
        async with self._looking:
            before = self.digest, self.problem
            try:
                self.digest, self.problem = await asyncio.to_thread(self._read), None
            except LoadError as error:
                self.digest, self.problem, self._listed = None, error.message, None
            if (self.digest, self.problem) != before:
                self._on_change()

    def _read(self) -> str | None:
        began, self._pause = time.monotonic(), _LOOK_SECONDS
        photos = Photos(self.gate.photos, self.gate.labels)
        stamps, table = dict(photos.stamped()), photos.table()
        self._pause = min(max(_LOOK_SECONDS, (time.monotonic() - began) / _LISTING_SHARE), _LONGEST_SECONDS)
        if (stamps, table) == self._listed:
            return self.digest

        def hashed(name: str) -> str:
            data = photos.read(name)
            return hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else ""

        with ThreadPoolExecutor(_READERS) as pool:
            facts = sorted(zip(stamps, pool.map(hashed, stamps), strict=True)), table and table[1]
        self._listed = stamps, table
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


async def score(scored: ScoredVersion, gate: EvaluationSettings) -> Score:
    photos, misfit = Photos(gate.photos, gate.labels), None
    try:
        scores = await Scores.start(scored, photos, strict=True)
    except UnknownLabel as error:
        scores, misfit = await Scores.start(scored, photos, strict=False), error.message
    labelled, unusable, example = (name for name in photos if scores.truth(name) is not None), 0, ""
    async with aclosing(answers(photos, labelled, [scored.ask], _CLIENTS)) as answered:
        async for name, (answer,) in answered:
            if isinstance(answer, NoImage):
                unusable, example = unusable + 1, f"{name}: {answer}"
            else:
                scores.add(name, answer)
    if unusable > _MOST_UNUSABLE * (unusable + scores.photos):
        raise LoadError(
            f"{unusable} of the photos are no images. Replace or remove them, beginning with {example}"
        )
    if not scores.photos:
        raise LoadError(
            f"No photo in {photos.name} is labelled. Put them in a folder per class, or add labels.csv."
        )
    return Score(scores.accuracy, scores.photos, misfit)
