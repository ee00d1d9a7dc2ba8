"""Ranks candidate recipes by their measurements. No model, no I/O.

Accuracy on a few dozen photos is too coarse to find a recipe. But a batch norm remembers the
mean and variance that it saw in training, which gives away the scale without any label; the
likelihood of the answers then settles the order of the colours.
"""

from dataclasses import dataclass

import numpy as np

from deployments.prepare.scaling import meter
from deployments.prepare.scaling.options import RecipeOption

_RESAMPLES = 200
_SURE = 0.9
# Photos differ from the training set, so statistics that are about as far off tell nothing.
_CLEARLY_FARTHER = 1.25
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class RecipeScore:
    candidate: RecipeOption
    moments: np.ndarray | None
    """[photo, (mean, mean square), channel] at the first batch norm."""
    log_likelihoods: np.ndarray | None
    """For each photo, the log-likelihood of the right class, or with no labels of the likeliest one."""
    accuracy: float | None = None


@dataclass(frozen=True)
class Ranked:
    candidate: RecipeOption
    distance: float | None
    log_likelihood: float | None
    accuracy: float | None
    tied: bool
    """Whether the photos can't tell this recipe from the best."""
    gave_way: bool = False
    """Whether it differs from the best only by an unusual order of colours, and did no better."""


def rank(
    measurements: list[RecipeScore], trained: tuple[np.ndarray, np.ndarray] | None, labelled: bool
) -> list[Ranked]:
    """Returns the recipes, best first. `trained` is the batch norm's own mean and variance."""
    count = len(measurements)
    if trained:
        distances = np.array([_distances(each.moments, *trained) for each in measurements])
        by_scaling = np.array(
            [
                distances[[other.candidate.scaling == each.candidate.scaling for other in measurements]].min(
                    axis=0
                )
                for each in measurements
            ]
        )
        plausible = _near_best(by_scaling)
    else:
        distances = by_scaling = np.zeros((count, 1))
        plausible = np.ones(count, bool)

    if measurements[0].log_likelihoods is None:
        order = np.argsort(distances[:, 0], kind="stable")
        tied = _near_best(distances)
    else:
        scores = np.array([each.log_likelihoods for each in measurements], float)
        # Too large a scale makes a model sure of nonsense, so only labels can judge the scale.
        first_key = np.where(plausible, 0, by_scaling[:, 0]) if labelled else by_scaling[:, 0]
        order = np.lexsort((-scores.mean(axis=1), first_key))
        best = measurements[order[0]].candidate.scaling
        comparable = np.array([labelled or each.candidate.scaling == best for each in measurements])
        tied = plausible & ~(comparable & _clearly_below(scores, scores[order[0]]))
    options = [each.candidate for each in measurements]
    twins = [at for at in order if tied[at] and options[at].scaling == options[order[0]].scaling]
    twins = [at for at in twins if "color" in options[at].settings]
    first = next((at for at in twins if options[at].is_usual), order[0])
    return [
        Ranked(
            candidate=measurements[at].candidate,
            distance=float(distances[at, 0]) if trained else None,
            log_likelihood=_mean(measurements[at].log_likelihoods),
            accuracy=measurements[at].accuracy,
            tied=bool(tied[at] and at != first and at not in twins),
            gave_way=at != first and at in twins,
        )
        for at in [first, *(at for at in order if at != first)]
    ]


def clearly_better(usual: RecipeScore, others: list[RecipeScore]) -> RecipeScore | None:
    """Returns the best of `others`, if it makes the right classes clearly likelier than `usual` does."""
    scores = np.array([each.log_likelihoods for each in (usual, *others)], float)
    best = int(scores.mean(axis=1).argmax())
    return others[best - 1] if _clearly_below(scores, scores[best])[0] else None


def _distances(moments: np.ndarray | None, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Returns the distances from the batch norm's statistics: over all photos, then over resamples."""
    assert moments is not None
    photos = len(moments)
    draws = np.random.default_rng(0).multinomial(photos, np.full(photos, 1 / photos), _RESAMPLES)
    weights = np.vstack([np.ones(photos), draws]) / photos
    return meter.distances(moments, weights, mean, variance)


def _near_best(distances: np.ndarray) -> np.ndarray:
    best = distances[distances[:, 0].argmin()]
    loses = (distances > best).mean(axis=1) >= _SURE
    return np.asarray(~(loses & (distances[:, 0] > _CLEARLY_FARTHER * best[0])))


def _clearly_below(scores: np.ndarray, best: np.ndarray) -> np.ndarray:
    gaps = best - scores
    error = gaps.std(axis=1, ddof=1) / np.sqrt(gaps.shape[1])
    return np.asarray(gaps.mean(axis=1) > _STANDARD_ERRORS * error + 1e-6)


def _mean(values: np.ndarray | None) -> float | None:
    return None if values is None else float(values.mean())
