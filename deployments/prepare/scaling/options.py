"""The scales that models are usually trained with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from deployments.contract.manifest import Recipe
from deployments.images.scale import gain_and_offset
from deployments.prepare.presets import CONVENTIONS

RecipeCandidate = dict[str, Any]
"""`image` settings that give a scale, and perhaps a colour order or an inversion."""

SCALE_KEYS = ("scale", "mean", "std")
TORCH, CAFFE = (
    {key: list(value) if isinstance(value, tuple) else value for key, value in CONVENTIONS[name].items()}
    for name in ("torch", "caffe")
)
MNIST = {"scale": "0..1", "mean": [0.1307], "std": [0.3081]}
# x / 127 - 1 and (x - 128) / 128 are -1..1 for any purpose.
_ALIKE = 0.02


def usual_scales(recipe: Recipe) -> list[RecipeCandidate]:
    """Returns them with the commonest first."""
    if np.dtype(recipe.dtype).kind != "f" and not recipe.quantization:
        return [{"scale": "0..255"}]
    plain: list[RecipeCandidate] = [{"scale": scale} for scale in ("0..1", "0..255", "-1..1")]
    return plain + {1: [MNIST], 3: [TORCH, CAFFE]}.get(recipe.channels, [])


def applied(candidate: RecipeCandidate, recipe: Recipe) -> Recipe:
    plain = {"mean": [0.0], "std": [1.0]} if "scale" in candidate else {}
    values = {
        key: tuple(each) if isinstance(each, list) else each for key, each in (plain | candidate).items()
    }
    return recipe.model_copy(update=values)


def scale_of(recipe: Recipe) -> RecipeCandidate:
    centring = {"mean": list(recipe.mean)} if any(recipe.mean) else {}
    return {"scale": recipe.scale} | centring | ({"std": list(recipe.std)} if set(recipe.std) != {1} else {})


def are_alike(a: RecipeCandidate, b: RecipeCandidate) -> bool:
    """Whether two candidates scale pixels to about the same range."""

    def ends(candidate: RecipeCandidate) -> np.ndarray:
        numbers = {key: candidate[key] for key in SCALE_KEYS if key in candidate}
        gain, offset = gain_and_offset(applied(numbers, Recipe(input="")))
        return np.array([offset, offset + 255 * gain])

    return bool(np.abs(ends(a) - ends(b)).max() <= _ALIKE * np.ptp(ends(a)))


def distinct(
    candidates: list[RecipeCandidate],
    are_same: Callable[[RecipeCandidate, RecipeCandidate], bool] = are_alike,
) -> list[RecipeCandidate]:
    """Keeps the first of those that are the same."""
    kept: list[RecipeCandidate] = []
    for candidate in candidates:
        if not any(are_same(candidate, each) for each in kept):
            kept.append(candidate)
    return kept
