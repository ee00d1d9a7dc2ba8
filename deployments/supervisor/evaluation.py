"""Scores a new version, and the one that serves, on the photos of its `evaluation` settings."""

from collections.abc import Callable
from contextlib import aclosing

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.settings import EvaluationSettings
from deployments.evaluation.asking import ScoredVersion, answers
from deployments.evaluation.photos import NoImage, Photos
from deployments.evaluation.scores import SCORED_KINDS, Scores
from deployments.supervisor.verdicts import Verdict

_CLIENTS = 2  # few, since callers use the same replicas
_MOST_UNUSABLE = 0.1


async def evaluate(
    settings: EvaluationSettings,
    new: ScoredVersion,
    baseline: ScoredVersion | None,
    let_load: Callable[[], None],
) -> Verdict:
    """Scores both versions. The baseline goes first, since it may have to stop to make room."""
    if new.kind not in SCORED_KINDS:
        raise LoadError(
            f"It answers with {new.kind}, and only classes and text have an accuracy. Remove `evaluation`."
        )
    photos, before = Photos(settings.photos, settings.labels), None
    if baseline and baseline.kind == new.kind:
        try:
            before = baseline.version, (await _score(baseline, photos, strict=False)).accuracy
        except TagserveError as error:
            if settings.max_drop is not None:  # else a version that is broken must not block its repair
                message = f"Version {baseline.version}, which `max_drop` compares it with, has no score."
                raise LoadError(f"{message} {error}") from None
    let_load()
    scores = await _score(new, photos, strict=True)
    return Verdict.of(settings, scores.accuracy, scores.photos, before)


async def _score(scored: ScoredVersion, photos: Photos, strict: bool) -> Scores:
    scores = await Scores.start(scored, photos, strict)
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
    return scores
