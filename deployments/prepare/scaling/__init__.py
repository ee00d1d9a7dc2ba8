"""Settles a model's scale and colour order, or else lists the candidates that are left."""

from contextlib import suppress
from typing import Any

from deployments.contract.errors import TagserveError
from deployments.contract.findings import agreed
from deployments.contract.manifest import Endpoint, Recipe
from deployments.contract.settings import ImageSettings
from deployments.prepare.companions import Companions
from deployments.prepare.formats.base import ModelFacts, OpenModel
from deployments.prepare.integers import quantization_for
from deployments.prepare.presets import is_from_teachable_machine
from deployments.prepare.scaling.decision import Decision, decide_color, decide_scale, scales_in
from deployments.prepare.scaling.evidence import OWN_RESCALING, Behaviour, by_batch_norm, by_scores, own_scale
from deployments.prepare.scaling.meter import Meter
from deployments.prepare.scaling.options import (
    RecipeCandidate,
    applied,
    distinct,
    scale_of,
    usual_scales,
)
from deployments.prepare.scaling.pictures import picture_sets

_MOST_SCALES = 8
_TWICE = (
    "The model rescales pixels itself, and the settings scale them too, so it happens "
    "twice. Unless it was trained that way, set `image: {scale: 0..255}`."
)


def settle_scale(
    model: OpenModel, facts: ModelFacts, endpoint: Endpoint, settings: ImageSettings, companions: Companions
) -> Endpoint:
    recipe = endpoint.recipe
    if recipe is None or recipe.feed != "pixels":
        return endpoint
    meter, hints = Meter(model, facts, endpoint), companions.hints
    own, present = own_scale(meter, facts, recipe, endpoint.probe_size), scale_of(recipe)
    is_twice = own == {"scale": "0..255"} and present not in (own, {"scale": "raw"})
    # Metadata that gives a scale is the author's last word, so it is not weighed against code.
    is_taught = recipe.channels == 3 and is_from_teachable_machine(facts.layer_names)
    is_described = (is_taught or "scale" in companions.stated.image) and not is_twice
    findings = [] if is_described else hints.about(recipe)
    has_order = (
        recipe.channels != 3 or settings.color or settings.preset or "color" in companions.stated.image
    )
    color = decide_color([] if has_order else findings)
    remarks: list[str] = []
    # A file beside the model may describe the one that it was made from, so its own rescaling wins.
    if settings.states_scale or (recipe.confidence == "known" and not is_twice):
        scale = Decision([present], recipe.origin)
    else:
        usual = usual_scales(recipe)
        tried = distinct([*usual, *scales_in(findings)])[:_MOST_SCALES]
        behaviour = _behaviour(
            meter, facts, endpoint, applied(color.candidates[0], recipe), tried, companions
        )
        behaviour.known = ({OWN_RESCALING: own} if own else {}) | behaviour.known
        scale, remarks = decide_scale(usual, findings, behaviour, hints.scale), behaviour.remarks

    given = settings.model_dump(
        exclude_none=True, include={"color", "invert", "filter", "resize", "crop_fraction"}
    )
    resizing = agreed(findings, "resize") if recipe.resize != "none" else {}
    candidates = [_both(a, b, given) for a in scale.candidates[:_MOST_SCALES] for b in color.candidates]
    recipe = applied(resizing | candidates[0] | given, recipe)
    is_known = scale.origin and color.origin
    about: dict[str, Any] = {
        "origin": scale.origin if is_known else "unknown",
        "confidence": "known" if is_known else "unknown",
        "evidence": " ".join(filter(None, [scale.why_unknown, *remarks, color.why_unknown])) or None,
        "quantization": quantization_for(endpoint.signature.inputs[recipe.input], recipe),
    }
    changes = {
        "warnings": (_TWICE,) if settings.states_scale and is_twice else (),
        "candidates": () if is_known else tuple(candidates),
    }
    return endpoint.model_copy(update={"recipe": recipe.model_copy(update=about)} | changes)


def _both(scale: RecipeCandidate, color: RecipeCandidate, given: dict[str, Any]) -> RecipeCandidate:
    return {key: value for key, value in (scale | color).items() if key not in given}


def _behaviour(
    meter: Meter,
    facts: ModelFacts,
    endpoint: Endpoint,
    recipe: Recipe,
    candidates: list[RecipeCandidate],
    companions: Companions,
) -> Behaviour:
    found = Behaviour()
    scores = [name for name in endpoint.signature.outputs if facts.last_op(name) in ("softmax", "sigmoid")]
    with suppress(TagserveError):  # a model may refuse pixels that are out of its range
        sets = (
            picture_sets(recipe, endpoint.probe_size, companions.pictures)
            if meter.batch_norm or scores
            else {}
        )
        if meter.batch_norm:
            found = by_batch_norm(meter, facts, recipe, candidates, sets)
        if scores and not found.ruled_out:
            more = by_scores(meter, recipe, candidates, sets, scores[0])
            found = Behaviour(found.known, more.ruled_out, found.remarks + more.remarks)
    return found
