"""What pictures show of the scale that a model was trained on. `benchmarks.scales` measures how well."""

from dataclasses import dataclass

import numpy as np

from deployments.contract.manifest import Recipe
from deployments.prepare.scaling.meter import Meter, distances
from deployments.prepare.scaling.options import RecipeOption

Pictures = dict[str, list[np.ndarray]]

BY_BATCH_NORM, BY_SCORES = "its first batch norm", "its scores on sample pictures"

# Distances from a batch norm's statistics. Our pictures are not those of training, so none is 0.
_CLOSE, _PLAUSIBLE = 0.6, 1.2
_CLEARLY_FARTHER, _NOISE = 1.3, 0.08
# How much logits vary from photo to photo.
_BLIND, _SEEING = 0.15, 0.4
# Fitted on other models than those that the benchmark trains by default.
_MOST_GROWTH, _LEAST_SIGHT = 2.3, {"dark drawings": 0.97, "light drawings": 0.83}
_LEAST_CHANCE = 1e-38


@dataclass(frozen=True)
class ScaleEstimate:
    option: RecipeOption | None
    """The option that fits; None when the evidence is not clear."""
    origin: str
    reason: str
    is_sure: bool = False


def by_batch_norm(
    meter: Meter, recipe: Recipe, options: list[RecipeOption], present: RecipeOption, sets: Pictures
) -> ScaleEstimate:
    """Estimates the scale from the mean and the variance that the first batch norm saw in training."""
    norm = meter.batch_norm
    assert norm is not None

    def distance(option: RecipeOption, pictures: list[np.ndarray]) -> float:
        moments = np.array([meter.moments(each, option.applied(recipe)) for each in pictures])
        evenly = np.full((1, len(pictures)), 1 / len(pictures))
        return float(distances(moments, evenly, norm.mean, norm.variance)[0])

    # ImageNet's numbers go only with photos.
    fits = [
        min(
            distance(each, sets[name])
            for name in sets
            if "mean" not in each.settings or "drawings" not in name
        )
        for each in options
    ]
    best = min(fits)
    near = [each for each, fit in zip(options, fits, strict=True) if fit <= best * _CLEARLY_FARTHER + _NOISE]
    names = " and ".join(each.scaling for each in near)
    if best > _PLAUSIBLE:
        return ScaleEstimate(
            None, BY_BATCH_NORM, "No usual scale fits what its first batch norm saw in training."
        )
    if len(near) > 1:
        reason = f"What its first batch norm saw in training fits {names} about equally."
        return ScaleEstimate(None if present in near else near[0], BY_BATCH_NORM, reason)
    runner_up = sorted(fits)[1]
    reason = (
        f"What its first batch norm saw in training fits {names} "
        f"(a distance of {best:.2f}, against {runner_up:.2f} for the next)."
    )
    if not recipe.invert and distance(near[0], sets["light drawings"]) == best:
        reason += " It learned from light on dark, so for dark on light set `image: {invert: true}`."
    return ScaleEstimate(
        near[0], BY_BATCH_NORM, reason, is_sure=best < _CLOSE and runner_up > 2 * best + _NOISE
    )


def by_scores(
    meter: Meter,
    recipe: Recipe,
    options: list[RecipeOption],
    present: RecipeOption,
    sets: Pictures,
    output: str,
) -> ScaleEstimate | None:
    """Estimates the scale from scores: too small a scale makes them alike, and too large saturates them."""
    named = {each.scaling: each for each in options}

    def logits(trying: Recipe, pictures: list[np.ndarray]) -> np.ndarray:
        chances = np.array([meter.outputs(each, trying)[output] for each in pictures], np.float64)
        if meter.last_op(output) == "sigmoid":
            chances = np.stack([chances, 1 - chances], axis=-1)
        logs = np.log(np.maximum(chances, _LEAST_CHANCE))
        return np.asarray(logs - logs.mean(axis=-1, keepdims=True))

    small, large = (named[name].applied(recipe) for name in ("0..1", "0..255"))
    photos = sets["photos"] + sets.get("its own pictures", [])
    # A model that was never trained has no biases, so it has no scale of its own.
    if _size(logits(large.model_copy(update={"std": (1e12,)}), photos[:1])) < 1e-4:
        return None
    at_present = logits(present.applied(recipe), photos)
    if _spread(at_present) < _BLIND and present.settings["scale"] != "0..255":
        at_large = logits(large, photos)
        if _spread(at_large) > max(_SEEING, 20 * _spread(at_present)) and not _is_saturated(at_large):
            reason = (
                f"It tells photos apart at 0..255, and gives them all the same scores at {present.scaling}."
            )
            return ScaleEstimate(named["0..255"], BY_SCORES, reason)
    if _is_saturated(at_present) and present.settings["scale"] == "0..255":
        at_small = logits(small, photos)
        if _spread(at_small) > 2 * _SEEING and not _is_saturated(at_small):
            reason = f"It tells photos apart at 0..1, and its scores are only 0 or 1 at {present.scaling}."
            return ScaleEstimate(named["0..1"], BY_SCORES, reason)
    is_classifier = meter.last_op(output) == "softmax" and set(at_present.shape[1:-1]) <= {1}
    if _is_saturated(at_present):
        return ScaleEstimate(
            None,
            BY_SCORES,
            "Its scores on sample photos are only 0 or 1, which is a sign of too large a scale.",
        )
    if recipe.confidence != "guessed" or not is_classifier or _spread(at_present) < _SEEING:
        return None

    # A classifier that never met a negative pixel either ignores those or is thrown by them. One that
    # did tells drawings apart as well at -1..1 as at 0..2, and its logits grow only with the contrast.
    centred, shifted = named["-1..1"].applied(recipe), small.model_copy(update={"std": (0.5,)})
    is_at_home = _size(logits(centred, photos)) < _MOST_GROWTH * _size(at_present)
    for name, least in _LEAST_SIGHT.items():
        own = logits(centred, sets[name])
        is_at_home &= 2 < _size(own) < 16 and _spread(own) > least * _spread(logits(shifted, sets[name]))
    if is_at_home:
        return ScaleEstimate(
            named["-1..1"], BY_SCORES, "It treats negative pixels as if it had met them in training."
        )
    return ScaleEstimate(None, BY_SCORES, "Its scores on sample pictures fit that, but don't rule out -1..1.")


def _spread(logits: np.ndarray) -> float:
    return float(np.sqrt(logits.var(axis=0).mean()))


def _size(logits: np.ndarray) -> float:
    return float(np.sqrt((logits**2).mean()))


def _is_saturated(logits: np.ndarray) -> bool:
    """Whether, for most pictures, some chance is too small for float32."""
    return bool((np.ptp(logits, axis=-1) > 80).mean() > 0.7)
