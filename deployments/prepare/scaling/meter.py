"""Shows pixels to a model under any recipe, and reads what they cause inside it."""

import numpy as np

from deployments.contract.manifest import Endpoint, Recipe
from deployments.contract.signature import Tensors
from deployments.contract.tensors import pad_rows
from deployments.images.feeds import with_constants
from deployments.images.scale import to_input
from deployments.outputs import dequantized, row_of
from deployments.prepare.formats.base import ModelFacts, OpenModel
from deployments.prepare.samples import sample_extra_inputs


class Meter:
    def __init__(self, model: OpenModel, facts: ModelFacts, endpoint: Endpoint) -> None:
        assert endpoint.recipe is not None
        self._model = model
        self._endpoint = endpoint
        self.last_op = facts.last_op
        norm = facts.first_batch_norm(endpoint.recipe.input)
        # A batch norm that was never trained still has its initial numbers, and shows nothing.
        self.batch_norm = norm if norm and (norm.mean.any() or np.ptp(norm.variance)) else None

    def inputs(self, pixels: np.ndarray, recipe: Recipe) -> Tensors:
        inputs = {recipe.input: to_input(pixels[None], recipe)} | sample_extra_inputs(0, self._endpoint)
        fixed = self._endpoint.signature.fixed_rows
        return with_constants(pad_rows(inputs, fixed) if fixed else inputs, self._endpoint)

    def outputs(self, pixels: np.ndarray, recipe: Recipe) -> Tensors:
        signature = self._endpoint.signature
        return dequantized(
            row_of(self._model.run(signature, self.inputs(pixels, recipe)), signature, 0), signature
        )

    def distance(self, pictures: list[np.ndarray], recipe: Recipe) -> float:
        """Measures how far these pictures are from what the first batch norm saw in training."""
        assert self.batch_norm is not None
        mean, variance = self.batch_norm.mean, self.batch_norm.variance
        live = variance > 1e-4 * variance.max()  # training kills some channels
        seen_mean, seen_square = np.mean([self._moments(each, recipe) for each in pictures], axis=0)[:, live]
        shift = np.abs(seen_mean - mean[live]) / np.sqrt(variance[live])
        spread = np.abs(np.log(np.maximum(seen_square - seen_mean**2, 1e-12) / variance[live])) / 2
        return float(np.nan_to_num((shift + spread).mean(), nan=np.inf))

    def _moments(self, pixels: np.ndarray, recipe: Recipe) -> np.ndarray:
        """Returns the moments of the first batch norm's input, as [(mean, mean square), channel]."""
        assert self.batch_norm is not None
        values, channels = self.batch_norm.input_for(self.inputs(pixels, recipe)), len(self.batch_norm.mean)
        is_last = values.shape[-1] == channels and not (
            recipe.layout == "chw" and values.shape[1] == channels
        )
        flat = np.moveaxis(values, -1 if is_last else 1, -1).reshape(-1, channels).astype(np.float64)
        return np.array([flat.mean(axis=0), (flat**2).mean(axis=0)])
