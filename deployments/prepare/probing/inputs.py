"""Finds a form of input that a signature runs on."""

import re
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError, TagserveError, listing
from deployments.contract.manifest import Endpoint
from deployments.contract.settings import Settings
from deployments.contract.signature import Constant, Signature
from deployments.engines.compare import difference
from deployments.prepare import recipes
from deployments.prepare.constants import find_sequence_length, given_constants
from deployments.prepare.formats.base import ModelFacts
from deployments.prepare.probing.calls import ProbeCalls, changed
from deployments.prepare.samples import OPEN_SIDE
from deployments.snapshots.hooks import Hooks

# For graphs that declare no size: those of well-known networks, the commonest first.
_SIDES = (224, 160, 299, 256, 128, 112, 96, 64, 48, 32, 28, 227, 416, 512)
_HIDDEN_BATCH_SIZES = (2, 4, 8, 10, 16, 32, 50, 64, 100, 128)
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)
_FOR_TRAINING = re.compile(r"(?i)label|target|truth|y_true|length")


class InputSearch:
    def __init__(
        self, calls: ProbeCalls, facts: ModelFacts, signature: Signature, settings: Settings, user: Hooks
    ) -> None:
        self._calls = calls
        self._facts = facts
        self._settings = settings
        self._user = user
        self._signature = changed(signature, constants=given_constants(signature, settings.graph))
        self._lengths = [name for name in self._signature.required if facts.is_sequence_length(name)]
        self._failure: TagserveError | None = None

    def find(self, metadata: dict[str, Any], reads_text: bool, notes: list[str]) -> tuple[Endpoint, bool]:
        """Returns an endpoint with the input that works, and whether any did. Adds to `notes`."""
        name = recipes.image_input(self._signature, self._settings.image, self._lengths)
        found = self._first_that_runs(name, metadata, reads_text, notes) or self._without_images()
        if found is None or found.recipe is None:
            notes += self._explain_no_images()
        return found or Endpoint(signature=self._signature), found is not None

    def _first_that_runs(
        self, name: str | None, metadata: dict[str, Any], reads_text: bool, notes: list[str]
    ) -> Endpoint | None:
        image = self._settings.image
        if self._user.preprocess and self._signature.required:
            options = [recipes.hook_recipe(name or next(iter(self._signature.required)), image)]
        elif name:
            options = recipes.candidates(
                name, self._signature.inputs[name], image, self._facts, metadata, reads_text
            )
        else:
            return None
        for side, recipe in product(_SIDES, options):
            if side != _SIDES[0] and (recipe.feed != "pixels" or None not in recipe.size):
                continue
            size = (recipe.size[0] or side, recipe.size[1] or side)
            if found := self._with_other_inputs(
                Endpoint(signature=self._signature, recipe=recipe, probe_size=size)
            ):
                return self._settle_size(found, notes)
        return None

    def _with_other_inputs(self, endpoint: Endpoint) -> Endpoint | None:
        """Tries an endpoint with its extra inputs. Those for training that change no output get zeros."""
        recipe = endpoint.recipe
        assert recipe is not None
        names = [name for name in self._signature.required if name not in (recipe.input, *self._lengths)]
        if recipe.feed == "hook" or not names:
            return self._try(endpoint)
        fillers = tuple(filter(_FOR_TRAINING.search, names))
        others = tuple(name for name in names if name not in fillers)
        if fillers and (
            found := self._try(changed(endpoint, recipe=changed(recipe, others=others, fillers=fillers)))
        ):
            inputs, outputs = self._calls.run(found, self._calls.sample(found, 0))
            with suppress(TagserveError):
                ones = {name: np.ones_like(inputs[name]) for name in fillers}
                if not difference(self._calls.run(found, inputs | ones)[1], outputs, 0):
                    return found
        return self._try(changed(endpoint, recipe=changed(recipe, others=tuple(names))))

    def _without_images(self) -> Endpoint | None:
        specs = self._signature.required.values()
        if not (self._failure and self._is_certain()):
            if any(spec.dtype == "string" or spec.shape is None for spec in specs):
                return None
            for side in (OPEN_SIDE, 4 * OPEN_SIDE) if self._has_open_sides() else (OPEN_SIDE,):
                if found := self._try(Endpoint(signature=self._signature, probe_size=(side, side))):
                    return self._with_multiple(found) if self._has_open_sides() else found
            if not self._is_certain() or self._facts.has_state:
                return None
        raise LoadError(
            f"The model loads, but can't run here. {self._failure} Check that it answers a call outside "
            "the server, and save it again from there."
        )

    def _has_open_sides(self) -> bool:
        """Whether an input of four or more axes has an open side, as a volume or a film may."""
        return any(
            len(spec.shape) > 3 and None in spec.shape[1:]
            for spec in self._signature.required.values()
            if spec.shape
        )

    def _with_multiple(self, endpoint: Endpoint) -> Endpoint:
        """Finds the number that open sides must divide by, as for a U-Net, which halves and doubles them."""
        recipe, (height, width) = endpoint.recipe, endpoint.probe_size
        fixed = recipe.size if recipe else (None, None)
        for step in _MULTIPLES:
            if any(side % step for side, given in zip((height, width), fixed, strict=True) if not given):
                break
            larger = changed(endpoint, probe_size=(fixed[0] or height + step, fixed[1] or width + step))
            with suppress(TagserveError):
                self._calls.run(larger, self._calls.sample(larger, 0))
                signature = changed(endpoint.signature, side_multiple=step)
                return changed(
                    endpoint, signature=signature, recipe=recipe and changed(recipe, side_multiple=step)
                )
        return endpoint

    def _is_certain(self) -> bool:
        """Whether the probe was surely of the right form, so that its failure is the model's."""
        declared = all(
            spec.numpy_dtype.kind == "f" and spec.shape and None not in spec.shape[1:]
            for spec in self._signature.required.values()
        )
        return declared or self._user.preprocess is not None

    def _try(self, endpoint: Endpoint) -> Endpoint | None:
        """Returns the endpoint with the batch size and lengths that it needs to run, or None if none work."""
        specs = list(endpoint.signature.required.values())
        batched = endpoint.recipe.batch_axis if endpoint.recipe else all(spec.shape for spec in specs)
        declared = next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)
        hidden = _HIDDEN_BATCH_SIZES if batched and not declared and self._is_certain() else ()
        for fixed in (declared if batched else None, *hidden):
            sized = changed(endpoint, signature=changed(endpoint.signature, fixed_rows=fixed))
            try:
                if sized.recipe and sized.recipe.feed == "pixels":
                    sized = self._with_lengths(sized)
                self._calls.run(sized, self._calls.sample(sized, 0))
            except TagserveError as error:
                self._failure = self._failure or error
            else:
                return sized
        return None

    def _with_lengths(self, endpoint: Endpoint) -> Endpoint:
        if not self._lengths:
            return endpoint

        def with_constant(constant: Constant) -> Endpoint:
            constants = endpoint.signature.constants | dict.fromkeys(self._lengths, constant)
            return changed(endpoint, signature=changed(endpoint.signature, constants=constants))

        def steps(width: int) -> int:
            trying = with_constant(Constant(value=1, per_row=True))
            trying = changed(trying, probe_size=(endpoint.probe_size[0], width))
            inputs, outputs = self._calls.run(trying, self._calls.sample(trying, 0))
            if (scores := self._facts.ctc_scores(inputs)) is not None:
                return len(scores)
            rows = endpoint.signature.fixed_rows or 1
            shapes = [value.shape for value in outputs.values() if value.ndim == 3]
            return next((shape[0] * shape[1] // rows for shape in shapes), 0)

        fixed_width = endpoint.recipe is not None and endpoint.recipe.size[1] is not None
        return with_constant(find_sequence_length(steps, endpoint.probe_size[1], fixed_width, self._lengths))

    def _settle_size(self, endpoint: Endpoint, notes: list[str]) -> Endpoint:
        """Finds which sizes a graph of open size takes, since it may still run at only one."""
        recipe = endpoint.recipe
        if recipe is None or recipe.feed != "pixels" or None not in recipe.size:
            return endpoint
        if self._calls.larger(endpoint) or self._settings.image.resize == "none":
            return self._with_multiple(endpoint)
        height, width = endpoint.probe_size
        notes.append(
            f"The model declares no image size but does not take every one, so {height}x{width} "
            "is guessed. Set `image.size` to the size that it was trained on."
        )
        resize = self._settings.image.resize or "stretch"
        return changed(endpoint, recipe=changed(recipe, size=endpoint.probe_size, resize=resize))

    def _explain_no_images(self) -> list[str]:
        takes = listing(f"{name!r} ({spec})" for name, spec in self._signature.required.items())
        why = (f"It takes {takes}." if self._signature.required else "It needs no input.") + (
            f" {self._failure}" if self._failure else ""
        )
        if len(self._signature.required) > 1:
            why += " To send it images, name their input under `image.input`, and give each input"
            why += " that has no batch axis a value under `graph.constants`."
        if self._settings.image.model_dump(exclude_none=True):
            raise LoadError(f"The settings describe an image, but none fits the model. {why}")
        return [f"It takes tensors only, not images. {why}"]
