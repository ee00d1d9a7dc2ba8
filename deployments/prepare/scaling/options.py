"""The recipes that models are usually trained with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from deployments.contract.manifest import Recipe
from deployments.prepare.presets import CONVENTIONS


@dataclass(frozen=True)
class RecipeOption:
    scaling: str
    """The name of the scale with its mean and deviation. Options that share it differ in colour."""
    name: str
    settings: dict[str, Any]
    is_usual: bool = True
    """Whether its colours are those that this scaling mostly goes with."""

    def applied(self, recipe: Recipe) -> Recipe:
        return recipe.model_copy(update={"mean": (0.0,), "std": (1.0,)} | self.settings)


def recipe_options(recipe: Recipe) -> Iterator[RecipeOption]:
    scalings: dict[str, dict[str, Any]] = {"0..255": {"scale": "0..255"}}
    if np.dtype(recipe.dtype).kind == "f":
        scalings |= {scale: {"scale": scale} for scale in ("0..1", "-1..1")}
        if recipe.channels == 3:
            caffe = CONVENTIONS["caffe"]
            scalings["0..1, ImageNet mean and std"] = CONVENTIONS["torch"]
            scalings["0..255 less ImageNet mean"] = {"scale": caffe["scale"], "mean": caffe["mean"][::-1]}
    for scaling, values in scalings.items():
        if recipe.channels != 3:
            yield RecipeOption(scaling, scaling, values | {"invert": False})
            yield RecipeOption(scaling, f"{scaling}, inverted", values | {"invert": True}, False)
            continue
        is_caffe = values.keys() == {"scale", "mean"}
        reversed_values = {key: value[::-1] for key, value in values.items() if key != "scale"}
        yield RecipeOption(scaling, f"rgb, {scaling}", values | {"color": "rgb"}, not is_caffe)
        yield RecipeOption(scaling, f"bgr, {scaling}", values | reversed_values | {"color": "bgr"}, is_caffe)
