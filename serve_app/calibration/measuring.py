"""Runs a model on photos under every usual recipe."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from deployments.contract.manifest import Recipe
from deployments.contract.tensors import pad_rows
from deployments.images.feeds import with_constants
from deployments.images.scale import to_input
from deployments.outputs import row_of
from deployments.outputs.classes import activate
from deployments.prepare.formats import find_format
from deployments.prepare.presets import CONVENTIONS
from deployments.snapshots.snapshot import Snapshot
from serve_app.calibration.ranking import Measurement, RecipeOption

_LEAST_PROBABILITY = 1e-9


def candidates(recipe: Recipe) -> Iterator[RecipeOption]:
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
            yield RecipeOption(scaling, f"{scaling}, inverted", values | {"invert": True})
            continue
        reversed_values = {key: value[::-1] for key, value in values.items() if key != "scale"}
        yield RecipeOption(scaling, f"rgb, {scaling}", values | {"color": "rgb"})
        yield RecipeOption(scaling, f"bgr, {scaling}", values | reversed_values | {"color": "bgr"})


class Measurer:
    def __init__(self, snapshot: Snapshot, recipe: Recipe) -> None:
        self._endpoint = snapshot.manifest.default
        self._recipe = recipe.model_copy(update={"mean": (0.0,), "std": (1.0,)})
        self._model = find_format(snapshot.manifest.opened_by).open(snapshot.model_folder)
        self._batch_norm = norm = self._model.facts(self._endpoint.signature).first_batch_norm(recipe.input)
        self.trained = (norm.mean, norm.variance) if norm else None

    def measure(
        self, candidate: RecipeOption, photos: list[np.ndarray], truth: list[int] | None
    ) -> Measurement:
        recipe = self._recipe.model_copy(update=candidate.settings)
        moments, scores = zip(*(self._run(pixels, recipe) for pixels in photos), strict=True)
        likelihoods = accuracy = None
        if scores[0] is not None:
            table = np.nan_to_num(np.array(scores))
            chosen = table[np.arange(len(table)), truth] if truth else table.max(axis=1)
            likelihoods = np.log(np.maximum(chosen, _LEAST_PROBABILITY))
            accuracy = float((table.argmax(axis=1) == truth).mean()) if truth else None
        return Measurement(candidate, np.array(moments) if self.trained else None, likelihoods, accuracy)

    def _run(self, pixels: np.ndarray, recipe: Recipe) -> tuple[np.ndarray | None, np.ndarray | None]:
        signature, readout = self._endpoint.signature, self._endpoint.readout
        inputs = {recipe.input: to_input(pixels[None], recipe)}
        if signature.fixed_rows:
            inputs = pad_rows(inputs, signature.fixed_rows)
        inputs = with_constants(inputs, self._endpoint)
        moments = scores = None
        if self._batch_norm:
            values, channels = self._batch_norm.input_for(inputs), len(self._batch_norm.mean)
            axis = -1 if values.shape[-1] == channels else 1
            flat = np.moveaxis(values, axis, -1).reshape(-1, channels).astype(np.float64)
            moments = np.array([flat.mean(axis=0), (flat**2).mean(axis=0)])
        if readout.kind == "classes":
            row = row_of(self._model.run(signature, inputs), signature, 0)[readout.tensor]
            scores = activate(row.reshape(-1), readout.activation)
            scores = np.array([1 - scores[0], scores[0]]) if len(scores) == 1 else scores
        return moments, scores
