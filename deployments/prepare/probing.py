"""Runs a signature on made-up inputs, to learn what it takes and whether batching is safe."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from deployments.contract.errors import LoadError, TagserveError, listing
from deployments.contract.manifest import Endpoint, Readout
from deployments.contract.settings import Settings
from deployments.contract.signature import Constant, Frozen, Signature, Tensors
from deployments.contract.tensors import join_rows, pad_rows
from deployments.engines.compare import difference
from deployments.images.feeds import feed_image, with_constants
from deployments.outputs import dequantized, row_of
from deployments.prepare import recipes
from deployments.prepare.companions import Companions
from deployments.prepare.constants import find_sequence_length, given_constants
from deployments.prepare.formats.base import Facts, OpenModel
from deployments.prepare.readouts import advice_for_raw, plan_readout
from deployments.prepare.readouts.evidence import Evidence
from deployments.prepare.samples import OPEN_SIDE, sample_image, sample_others, sample_tensors
from deployments.prepare.scaling import settle_scale
from deployments.snapshots.hooks import Hooks

# For graphs that declare no size: those of well-known networks, the commonest first.
_SIDES = (224, 160, 299, 256, 128, 112, 96, 64, 48, 32, 28, 227, 416, 512)
_HIDDEN_BATCH_SIZES = (2, 4, 8, 10, 16, 32, 50, 64, 100, 128)
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)
_FOR_TRAINING = re.compile(r"(?i)label|target|truth|y_true|length")
_ROWS = 3

Pair = tuple[Tensors, Tensors]
Model = TypeVar("Model", bound=Frozen)


@dataclass
class Findings:
    endpoint: Endpoint
    pairs: list[Pair] = field(default_factory=list)
    """Complete inputs, with their outputs."""
    random: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Prober:
    def __init__(
        self,
        model: OpenModel,
        facts: Facts,
        signature: Signature,
        settings: Settings,
        user: Hooks,
        companions: Companions,
    ) -> None:
        self._companions = companions
        self._model = model
        self._facts = facts
        self._settings = settings
        self._user = user
        self._signature = _with(signature, constants=given_constants(signature, settings.graph))
        self._lengths = [name for name in self._signature.required if facts.is_sequence_length(name)]
        self._failure: TagserveError | None = None

    def probe(self, folder: Path, reads_text: bool = False) -> Findings:
        """`folder` holds the files that the settings name."""
        notes: list[str] = []
        image, output = self._settings.image, self._settings.output
        name = recipes.image_input(self._signature, image, self._lengths)
        reads_text = reads_text or output.kind == "text" or bool(output.alphabet) or self._facts.decodes_ctc
        clues = recipes.Clues(self._facts, self._companions.recipe, reads_text)
        endpoint = self._first_that_runs(name, clues, notes) or self._without_images()
        if endpoint is None:
            notes = self._explain_no_images()
            warning = "No input could be made up for it, so it has never been run, and is not warmed up."
            return Findings(Endpoint(signature=self._signature), notes=notes, warnings=[warning])
        if endpoint.recipe is None:
            notes += self._explain_no_images()
        endpoint, assumed = settle_scale(self._model, self._facts, endpoint, image, self._companions.pictures)
        findings = self._study(endpoint)
        endpoint = findings.endpoint
        if findings.random:
            warning = "The model answers at random: the same input gave two different answers."
            endpoint = _with(endpoint, warnings=(*endpoint.warnings, warning))
        readout, warnings = self._readout(endpoint, findings.pairs[0], folder, notes)
        if readout.kind == "text" and not reads_text:  # its image may then lie the other way round
            return self.probe(folder, reads_text=True)
        findings.endpoint = _with(endpoint, readout=readout)
        findings.notes, findings.warnings = notes, assumed + warnings
        return findings

    def _first_that_runs(self, name: str | None, clues: recipes.Clues, notes: list[str]) -> Endpoint | None:
        image = self._settings.image
        if self._user.preprocess and self._signature.required:
            options = [recipes.hook_recipe(name or next(iter(self._signature.required)), image)]
        elif name:
            options = recipes.candidates(name, self._signature.inputs[name], image, clues)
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
        """An input that is named for training, and changes no output, is not asked of callers."""
        recipe = endpoint.recipe
        assert recipe is not None
        names = [name for name in self._signature.required if name not in (recipe.input, *self._lengths)]
        if recipe.feed == "hook" or not names:
            return self._try(endpoint)
        fillers = tuple(filter(_FOR_TRAINING.search, names))
        others = tuple(name for name in names if name not in fillers)
        if fillers and (
            found := self._try(_with(endpoint, recipe=_with(recipe, others=others, fillers=fillers)))
        ):
            inputs, outputs = self._run(found, self._sample(found, 0))
            with suppress(TagserveError):
                ones = {name: np.ones_like(inputs[name]) for name in fillers}
                if not difference(self._run(found, inputs | ones)[1], outputs, 0):
                    return found
        return self._try(_with(endpoint, recipe=_with(recipe, others=tuple(names))))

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
        """As a volume or a film has."""
        return any(
            len(spec.shape) > 3 and None in spec.shape[1:]
            for spec in self._signature.required.values()
            if spec.shape
        )

    def _with_multiple(self, endpoint: Endpoint) -> Endpoint:
        """A U-Net halves its sides and doubles them again, which only works out for some."""
        recipe, (height, width) = endpoint.recipe, endpoint.probe_size
        fixed = recipe.size if recipe else (None, None)
        for step in _MULTIPLES:
            if any(side % step for side, given in zip((height, width), fixed, strict=True) if not given):
                break
            larger = _with(endpoint, probe_size=(fixed[0] or height + step, fixed[1] or width + step))
            with suppress(TagserveError):
                self._run(larger, self._sample(larger, 0))
                signature = _with(endpoint.signature, side_multiple=step)
                return _with(
                    endpoint, signature=signature, recipe=recipe and _with(recipe, side_multiple=step)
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
        """The endpoint with what it needs to run, if it can be made to."""
        specs = list(endpoint.signature.required.values())
        batched = endpoint.recipe.batch_axis if endpoint.recipe else all(spec.shape for spec in specs)
        declared = next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)
        hidden = _HIDDEN_BATCH_SIZES if batched and not declared and self._is_certain() else ()
        for fixed in (declared if batched else None, *hidden):
            sized = _with(endpoint, signature=_with(endpoint.signature, fixed_rows=fixed))
            try:
                if sized.recipe and sized.recipe.feed == "pixels":
                    sized = self._with_lengths(sized)
                self._run(sized, self._sample(sized, 0))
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
            return _with(endpoint, signature=_with(endpoint.signature, constants=constants))

        def steps(width: int) -> int:
            trying = with_constant(Constant(value=1, per_row=True))
            trying = _with(trying, probe_size=(endpoint.probe_size[0], width))
            inputs, outputs = self._run(trying, self._sample(trying, 0))
            if (scores := self._facts.ctc_scores(inputs)) is not None:
                return len(scores)
            rows = endpoint.signature.fixed_rows or 1
            shapes = [value.shape for value in outputs.values() if value.ndim == 3]
            return next((shape[0] * shape[1] // rows for shape in shapes), 0)

        fixed_width = endpoint.recipe is not None and endpoint.recipe.size[1] is not None
        return with_constant(find_sequence_length(steps, endpoint.probe_size[1], fixed_width, self._lengths))

    def _settle_size(self, endpoint: Endpoint, notes: list[str]) -> Endpoint:
        """A graph that declares no size may still run at only one."""
        recipe = endpoint.recipe
        if recipe is None or recipe.feed != "pixels" or None not in recipe.size:
            return endpoint
        if self._runs_at(endpoint, 2) or self._settings.image.resize == "none":
            return self._with_multiple(endpoint)
        height, width = endpoint.probe_size
        notes.append(
            f"The model declares no image size but does not take every one, so {height}x{width} "
            "is guessed. Set `image.size` to the size that it was trained on."
        )
        resize = self._settings.image.resize or "stretch"
        return _with(endpoint, recipe=_with(recipe, size=endpoint.probe_size, resize=resize))

    def _runs_at(self, endpoint: Endpoint, factor: int) -> Pair | None:
        """The result of a larger probe, along the sides that the recipe leaves open."""
        assert endpoint.recipe is not None
        sides = zip(endpoint.recipe.size, endpoint.probe_size, (factor - 0.5, factor), strict=True)
        height, width = (fixed or 32 * math.ceil(side * by / 32) for fixed, side, by in sides)
        larger = _with(endpoint, probe_size=(height, width))
        try:
            return self._run(larger, self._sample(larger, 1))
        except TagserveError:
            return None

    def _study(self, endpoint: Endpoint) -> Findings:
        samples = [self._sample(endpoint, seed) for seed in range(_ROWS)]
        pairs = [self._run(endpoint, sample) for sample in samples]
        random = any(difference(self._run(endpoint, samples[0])[1], pairs[0][1]) for _ in range(6))
        recipe, signature = endpoint.recipe, endpoint.signature
        fed = pairs[0][0]
        learned: dict[str, Any] = {
            "strict_shapes": recipe is not None
            and not (recipe.others or recipe.fillers)
            and all(spec.fits(fed[name].shape) for name, spec in signature.required.items())
        }
        learned |= self._batching(endpoint, samples, pairs)
        if random:
            learned |= {"why_unbatched": "it answers at random", "rowwise": False}
        endpoint = _with(endpoint, signature=_with(signature, **learned))
        if recipe and recipe.feed == "pixels" and None in recipe.size:
            pairs += filter(None, [self._runs_at(endpoint, 2)])
        return Findings(endpoint, pairs, random)

    def _batching(self, endpoint: Endpoint, samples: list[Tensors], pairs: list[Pair]) -> dict[str, Any]:
        """Compares a batch with its rows alone. A batch that agrees is added to `pairs`."""
        signature = endpoint.signature
        fixed = signature.fixed_rows
        alone = [outputs for _, outputs in pairs]
        one_row = bool(samples[0]) and all(array.shape[:1] == (1,) for array in samples[0].values())
        if not one_row or (endpoint.recipe and not endpoint.recipe.batch_axis):
            return {"why_unbatched": "its input has no batch axis", "fixed_rows": None}
        count = min(fixed or _ROWS, _ROWS)
        try:
            batch = self._run(endpoint, join_rows(samples[:count]))
        except (TagserveError, ValueError):
            batch, count, fixed = pairs[0], 1, 1
        rowed = [
            name
            for name, array in batch[1].items()
            if array.shape[:1] == (fixed or count,) and alone[0][name].shape[:1] == (fixed or 1,)
        ]
        learned: dict[str, Any] = {"row_outputs": tuple(rowed), "fixed_rows": fixed}
        if others := [name for name in signature.outputs if name not in rowed]:
            return learned | {"why_unbatched": f"its output {others[0]!r} has no batch axis"}
        if self._facts.result_size_varies:
            return learned | {"why_unbatched": "the size of its outputs depends on the image"}
        rowed_signature = _with(signature, **learned)
        for index in range(count):
            in_batch = row_of(batch[1], rowed_signature, index)
            if how := difference(in_batch, row_of(alone[index], rowed_signature, 0)):
                return learned | {"why_unbatched": f"a batch changes its answers: {how}"}
        pairs.append(batch)
        why = f"its batch size is fixed at {fixed}" if fixed else None
        return learned | {"rowwise": True, "why_unbatched": why}

    def _readout(
        self, endpoint: Endpoint, pair: Pair, folder: Path, notes: list[str]
    ) -> tuple[Readout, list[str]]:
        if self._user.postprocess:
            return Readout(kind="hook"), []
        inputs, outputs = pair
        scores = self._facts.ctc_scores(inputs)
        evidence = Evidence(
            row=dequantized(row_of(outputs, endpoint.signature, 0), endpoint.signature),
            last_steps={name: self._facts.last_step(name) for name in outputs},
            recipe=endpoint.recipe,
            size=endpoint.probe_size,
            classes_skip_background=self._facts.classes_skip_background,
            ctc_classes=None if scores is None else scores.shape[-1],
        )
        readout, warnings = plan_readout(evidence, self._settings.output, folder, self._companions.labels)
        if readout.kind == "raw" and endpoint.recipe and not self._settings.output.kind:
            notes += advice_for_raw(evidence)
        return readout, warnings

    def _sample(self, endpoint: Endpoint, seed: int) -> Tensors:
        if endpoint.recipe is None:
            tensors = sample_tensors(seed, endpoint.signature.required, endpoint.probe_size[0])
            fixed = endpoint.signature.fixed_rows
            same = all(array.shape[:1] == (fixed,) for array in tensors.values())
            return {name: array[:1] for name, array in tensors.items()} if same else tensors
        image = sample_image(seed, *endpoint.probe_size)
        fed = feed_image(image, endpoint.signature, endpoint.recipe, self._user, math.inf)
        return fed.inputs | sample_others(seed, endpoint)

    def _run(self, endpoint: Endpoint, inputs: Tensors) -> Pair:
        fixed = endpoint.signature.fixed_rows
        if fixed and len({len(array) for array in inputs.values()}) == 1:
            inputs = pad_rows(inputs, fixed)
        complete = with_constants(inputs, endpoint)
        return complete, self._model.run(endpoint.signature, complete)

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


def _with(model: Model, **changes: Any) -> Model:
    return model.model_copy(update=changes)
