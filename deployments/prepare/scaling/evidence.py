"""What a model shows of the scale that it was trained on. It can rule one out, but seldom proves one."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Recipe
from deployments.contract.question import in_words
from deployments.prepare.formats.base import Fetch, ModelFacts
from deployments.prepare.scaling.meter import Meter
from deployments.prepare.scaling.options import CAFFE, MNIST, TORCH, RecipeCandidate, applied, are_alike

Pictures = dict[str, list[np.ndarray]]

OWN_RESCALING, BATCH_NORM = "the model's own rescaling", "its first batch norm"

# Distances from a batch norm's statistics. Our pictures are not those of training, so none is 0.
_CLOSE, _PLAUSIBLE, _FAR, _NOISE = 0.6, 1.2, 4, 0.08
# Published backbones take these scales. Their batch norms stay frozen in fine-tuning, whatever is fed.
_OF_BACKBONES: list[RecipeCandidate] = [{"scale": "-1..1"}, TORCH, CAFFE]
_LEAST_BACKBONE_DEPTH = 10
_BACKBONE_STEM = re.compile(r"(?i)conv1_bn|bn_conv1|stem_bn")  # for a backbone that was cut short
# How much logits vary from photo to photo.
_BLIND, _SEEING = 0.15, 0.4
_LEAST_CHANCE = 1e-38
# A first layer passes on 0.1 to 2 times the size of its input, or 1/255 of that with a rescaling folded in.
_FOLDED_GAIN = 0.015


@dataclass
class Behaviour:
    known: dict[str, RecipeCandidate] = field(default_factory=dict)
    """The scale that each source in the model gives."""
    ruled_out: list[RecipeCandidate] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def own_scale(
    meter: Meter, facts: ModelFacts, recipe: Recipe, size: tuple[int, int]
) -> RecipeCandidate | None:
    """Finds the range of pixels that the model's first operations imply."""
    if np.dtype(recipe.dtype).kind != "f":
        return None
    plain, shape = applied({"scale": "0..255", "invert": False}, recipe), (*size, recipe.channels)

    def response(fetch: Fetch, pixels: np.ndarray) -> np.ndarray:
        return fetch(meter.inputs(pixels.astype(np.uint8), plain))

    for fetch in facts.first_arithmetic(recipe.input):
        with suppress(TagserveError):
            low, high = (float(np.median(response(fetch, np.full(shape, level)))) for level in (0, 1))
            if gain := abs(high - low):
                centre = -low / (high - low)  # the pixel that it turns into 0
                if 50 <= 1 / gain <= 300 or 16 <= abs(centre) <= 256:
                    return {"scale": "0..255"}
                if 0.05 < centre < 0.95 or np.isclose(gain, (2, 255)).any():
                    return {"scale": "0..1"}
    if first := facts.plain_first_layer(recipe.input):
        with suppress(TagserveError):
            noise = np.random.default_rng(0).integers(0, 256, shape)
            if 0 < _size(response(first, noise) - response(first, 0 * noise)) < _FOLDED_GAIN * _size(noise):
                return {"scale": "0..255"}
    return None


def by_batch_norm(
    meter: Meter, facts: ModelFacts, recipe: Recipe, candidates: list[RecipeCandidate], sets: Pictures
) -> Behaviour:
    """Compares what pictures cause at the first batch norm with what it saw in training."""

    def distance(candidate: RecipeCandidate) -> tuple[float, str]:
        # A dataset's own mean goes only with its sort of picture.
        unfit = "photos" if candidate == MNIST else "drawings" if "mean" in candidate else "?"
        trying = applied(candidate, recipe)
        return min((meter.distance(sets[name], trying), name) for name in sets if unfit not in name)

    fits = sorted(((*distance(each), each) for each in candidates), key=lambda fit: fit[0])
    (least, sort, best), runner_up = fits[0], fits[1][0]
    may_be_borrowed = recipe.channels == 3 and (
        facts.depth >= _LEAST_BACKBONE_DEPTH or any(map(_BACKBONE_STEM.search, facts.layer_names))
    )
    if least > _PLAUSIBLE or (may_be_borrowed and any(are_alike(best, each) for each in _OF_BACKBONES)):
        return Behaviour()
    found = Behaviour(ruled_out=[each for fit, _, each in fits if fit > _FAR])
    is_swapped = recipe.color == "rgb" and distance(best | {"color": "bgr"})[0] < least
    if least < _CLOSE and runner_up > 2 * least + _NOISE and not is_swapped:
        found.known[BATCH_NORM] = best
        found.remarks.append(
            f"Its first batch norm fits `{in_words(best)}`, "
            f"at a distance of {least:.2f} against {runner_up:.2f} for the next."
        )
    if sort == "light drawings" and not recipe.invert:
        found.remarks.append("It learned from light on dark, so for dark on light set `invert: true` too.")
    return found


def by_scores(
    meter: Meter, recipe: Recipe, candidates: list[RecipeCandidate], sets: Pictures, output: str
) -> Behaviour:
    """Rules out scales by the scores: too small a scale makes them alike, and too large saturates them."""
    photos = sets["photos"] + sets.get("its own pictures", [])

    def logits(candidate: RecipeCandidate, pictures: list[np.ndarray]) -> np.ndarray:
        trying = applied(candidate, recipe)
        chances = np.array([meter.outputs(each, trying)[output] for each in pictures], np.float64)
        if meter.last_op(output) == "sigmoid":
            chances = np.stack([chances, 1 - chances], axis=-1)
        logs = np.log(np.maximum(chances, _LEAST_CHANCE))
        return np.asarray(logs - logs.mean(axis=-1, keepdims=True))

    # A model that was never trained has no biases, so it has no scale of its own.
    if _size(logits({"scale": "0..255", "std": [1e12]}, photos[:1])) < 1e-4:
        return Behaviour()
    small, large = (logits({"scale": scale}, photos) for scale in ("0..1", "0..255"))
    spans = [255 / np.mean(each.get("std", 1)) if each["scale"] == "0..255" else 1 for each in candidates]
    if (
        _spread(small) < _BLIND
        and _spread(large) > max(_SEEING, 20 * _spread(small))
        and not _is_saturated(large)
    ):
        too_small = [each for each, span in zip(candidates, spans, strict=True) if span < 20]
        return Behaviour(
            {}, too_small, ["Small scales are ruled out: at 0..1, all photos get the same scores."]
        )
    if _is_saturated(large) and _spread(small) > _SEEING and not _is_saturated(small):
        too_large = [each for each, span in zip(candidates, spans, strict=True) if span >= 20]
        return Behaviour({}, too_large, ["0..255 is ruled out: its scores are then only 0 and 1."])
    return Behaviour()


def _spread(logits: np.ndarray) -> float:
    return float(np.sqrt(logits.var(axis=0).mean()))


def _size(values: np.ndarray) -> float:
    return float(np.sqrt((values**2.0).mean()))


def _is_saturated(logits: np.ndarray) -> bool:
    """Whether, for most pictures, some chance is too small for float32."""
    return bool((np.ptp(logits, axis=-1) > 80).mean() > 0.7)
