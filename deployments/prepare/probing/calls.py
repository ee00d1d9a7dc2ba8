"""Calls a model on made-up inputs."""

import math
from contextlib import suppress
from typing import Any, TypeVar

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.signature import Frozen, Tensors
from deployments.contract.tensors import pad_rows
from deployments.images.feeds import feed_image, with_constants
from deployments.prepare.formats.base import OpenModel
from deployments.prepare.samples import sample_extra_inputs, sample_image, sample_tensors
from deployments.prepare.scaling.pictures import PHOTOS
from deployments.snapshots.hooks import Hooks

Pair = tuple[Tensors, Tensors]
"""Complete inputs, with their outputs."""
Model = TypeVar("Model", bound=Frozen)


def changed(model: Model, **changes: Any) -> Model:
    return model.model_copy(update=changes)


class ProbeCalls:
    def __init__(self, model: OpenModel, user: Hooks) -> None:
        self._model = model
        self._user = user

    def sample(self, endpoint: Endpoint, seed: int) -> Tensors:
        if endpoint.recipe is None:
            tensors = sample_tensors(seed, endpoint.signature.required, endpoint.probe_size[0])
            fixed = endpoint.signature.fixed_rows
            same = all(array.shape[:1] == (fixed,) for array in tensors.values())
            return {name: array[:1] for name, array in tensors.items()} if same else tensors
        return self._inputs(endpoint, sample_image(seed, *endpoint.probe_size), seed)

    def on_photos(self, endpoint: Endpoint) -> list[Tensors]:
        """Returns the outputs for those of our sample photos that the model takes."""
        outputs = []
        for photo in PHOTOS if endpoint.recipe else ():
            with suppress(TagserveError):
                outputs.append(self.run(endpoint, self._inputs(endpoint, photo.read_bytes(), 0))[1])
        return outputs

    def _inputs(self, endpoint: Endpoint, image: bytes, seed: int) -> Tensors:
        assert endpoint.recipe is not None
        fed = feed_image(image, endpoint.signature, endpoint.recipe, self._user, math.inf)
        return fed.inputs | sample_extra_inputs(seed, endpoint)

    def run(self, endpoint: Endpoint, inputs: Tensors) -> Pair:
        fixed = endpoint.signature.fixed_rows
        if fixed and len({len(array) for array in inputs.values()}) == 1:
            inputs = pad_rows(inputs, fixed)
        complete = with_constants(inputs, endpoint)
        return complete, self._model.run(endpoint.signature, complete)

    def larger(self, endpoint: Endpoint) -> Pair | None:
        """Runs a probe that is larger along the recipe's open sides. Returns None if the model refuses it."""
        assert endpoint.recipe is not None
        sides = zip(endpoint.recipe.size, endpoint.probe_size, (1.5, 2), strict=True)
        height, width = (fixed or 32 * math.ceil(side * by / 32) for fixed, side, by in sides)
        larger = changed(endpoint, probe_size=(height, width))
        try:
            return self.run(larger, self.sample(larger, 1))
        except TagserveError:
            return None
