"""Settles the scale of a model's pixels by what the model shows, and says how sure that is."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Recipe
from deployments.contract.settings import ImageSettings, Scale
from deployments.prepare.formats.base import ModelFacts, OpenModel
from deployments.prepare.scaling.evidence import BY_SCORES, ScaleEstimate, by_batch_norm, by_scores
from deployments.prepare.scaling.meter import Meter
from deployments.prepare.scaling.options import RecipeOption, recipe_options
from deployments.prepare.scaling.pictures import picture_sets

_OWN_RESCALING = "the model's own rescaling"
_CURE = (
    "State it in the model's settings, as in `image: {scale: -1..1}`, or find it with `tagserve calibrate`."
)
# Published backbones take these scales. Their batch norms stay frozen in fine-tuning, whatever is fed.
_OF_BACKBONES = ("-1..1", "0..1, ImageNet mean and std", "0..255 less ImageNet mean")


def settle_scale(
    model: OpenModel, facts: ModelFacts, endpoint: Endpoint, settings: ImageSettings, pictures: list[Path]
) -> tuple[Endpoint, list[str]]:
    """Returns the endpoint with its scale settled, and warnings for the model's description."""
    recipe = endpoint.recipe
    if recipe is None or recipe.feed != "pixels":
        return endpoint, []
    meter = Meter(model, facts, endpoint)
    own = _own_scale(meter, facts, recipe, endpoint.probe_size)
    if settings.states_scale:
        return _with(endpoint, recipe, _scaled_twice(recipe, own)), []
    # A file beside the model may describe the one that it was made from, so its own rescaling wins.
    if recipe.confidence not in ("guessed", "assumed") and not _scaled_twice(recipe, own):
        return endpoint, []
    if own:
        plain = {"mean": (0.0,), "std": (1.0,), "color": settings.color or recipe.color.replace("bgr", "rgb")}
        about = {"scale": own, "origin": _OWN_RESCALING, "confidence": "likely"}
        recipe = recipe.model_copy(update=plain | about)
    if np.dtype(recipe.dtype).kind != "f":
        return _said(endpoint, recipe, settings)
    is_doubted = False
    with suppress(TagserveError):  # a model may refuse pixels that are out of its range
        options = [each for each in recipe_options(recipe) if each.is_usual]
        sets = picture_sets(recipe, endpoint.probe_size, pictures)
        present = next((each for each in options if _numbers(each.applied(recipe)) == _numbers(recipe)), None)
        scores = next(
            (name for name in endpoint.signature.outputs if facts.last_op(name) in ("softmax", "sigmoid")),
            None,
        )
        estimate = None
        if present and meter.batch_norm:
            estimate = by_batch_norm(meter, recipe, options, present, sets)
        elif present and scores:
            estimate = by_scores(meter, recipe, options, present, sets, scores)
        if estimate and present:
            recipe, is_doubted = _after(estimate, recipe, present, settings), estimate.option is None
    if recipe.origin == _OWN_RESCALING and not is_doubted:
        return _with(endpoint, recipe, []), []
    return _said(endpoint, recipe, settings)


def _own_scale(meter: Meter, facts: ModelFacts, recipe: Recipe, size: tuple[int, int]) -> Scale | None:
    """Finds the range of pixels that the model's first arithmetic implies, by feeding it flat images."""
    plain = recipe.model_copy(update={"scale": "0..255", "mean": (0.0,), "std": (1.0,), "invert": False})
    flat = [meter.inputs(np.full((*size, recipe.channels), level, np.uint8), plain) for level in (0, 1)]
    for fetch in facts.first_arithmetic(recipe.input) if np.dtype(recipe.dtype).kind == "f" else ():
        try:
            low, high = (float(np.median(fetch(each))) for each in flat)
        except TagserveError:
            continue
        if gain := abs(high - low):
            centre = -low / (high - low)  # the pixel that it turns into 0
            if 50 <= 1 / gain <= 300 or 16 <= abs(centre) <= 256:
                return "0..255"
            if 0.05 < centre < 0.95 or np.isclose(gain, (2, 255)).any():
                return "0..1"
    return None


def _scaled_twice(recipe: Recipe, own: Scale | None) -> list[str]:
    scales = recipe.scale not in ("0..255", "raw") or any(recipe.mean) or set(recipe.std) != {1}
    warning = (
        "The model rescales pixels itself, and the settings scale them too, so it happens "
        "twice. Unless it was trained that way, set `image: {scale: 0..255}`."
    )
    return [warning] if own == "0..255" and scales else []


def _numbers(recipe: Recipe) -> tuple[object, ...]:
    return recipe.scale, recipe.mean, recipe.std


def _after(estimate: ScaleEstimate, recipe: Recipe, present: RecipeOption, settings: ImageSettings) -> Recipe:
    recipe = recipe.model_copy(update={"evidence": estimate.reason})
    option = estimate.option
    # A family's batch norms agree with its recipe even where fine-tuning used another.
    if option is None or (option == present and recipe.confidence == "assumed"):
        return recipe
    is_sure = estimate.is_sure and not (recipe.channels == 3 and option.scaling in _OF_BACKBONES)
    if option != present or recipe.confidence == "guessed":
        given = settings.model_dump(exclude_none=True, include={"color", "invert"})
        recipe = option.applied(recipe).model_copy(update=given | {"origin": estimate.origin})
    return recipe.model_copy(update={"confidence": "sure" if is_sure else "likely"})


def _said(endpoint: Endpoint, recipe: Recipe, settings: ImageSettings) -> tuple[Endpoint, list[str]]:
    numbers = f"{recipe.color} pixels scaled to {recipe.scale}"
    if any(recipe.mean):
        numbers += f", with a mean of {list(recipe.mean)} and a deviation of {list(recipe.std)}"
    evidence = f" {recipe.evidence}" if recipe.evidence else ""
    if recipe.confidence == "guessed":
        warning = f"Preprocessing is guessed: {numbers}.{evidence} A wrong guess gives wrong answers. {_CURE}"
        return _with(endpoint, recipe, [warning]), []
    if recipe.confidence == "assumed" or recipe.origin == _OWN_RESCALING:
        doubt = "But it may have been trained with another."
        said = f"Preprocessing is assumed from {recipe.origin}: {numbers}. {doubt}{evidence} {_CURE}"
    else:
        colours = "" if settings.color or recipe.channels != 3 else " The order of the colours is assumed."
        said = f"Preprocessing is inferred, and {recipe.confidence}: {numbers}.{evidence}{colours} {_CURE}"
    # Scores are weaker evidence than a batch norm, so each answer gets the warning, as for a guess.
    if recipe.origin == BY_SCORES:
        return _with(endpoint, recipe, [said]), []
    return _with(endpoint, recipe, []), [said]


def _with(endpoint: Endpoint, recipe: Recipe, warnings: list[str]) -> Endpoint:
    return endpoint.model_copy(update={"recipe": recipe, "warnings": tuple(warnings)})
