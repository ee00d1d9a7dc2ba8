"""Finds the settings that have no effect on a model, so that nobody relies on one."""

from collections.abc import Iterator

from deployments.contract.manifest import Manifest
from deployments.contract.settings import OutputSettings, Section, Settings
from deployments.prepare.formats.base import Format

_ALWAYS = {"kind", "tensor"}
_READ_BY_KIND = {
    "classes": _ALWAYS | {"labels", "activation", "threshold"},
    "text": _ALWAYS | {"labels", "alphabet", "blank"},
    "boxes": set(OutputSettings.model_fields) - {"alphabet", "blank", "scale"},
    "mask": _ALWAYS | {"labels", "activation", "threshold"},
    "image": _ALWAYS | {"scale"},
    "raw": {"kind", "labels"},  # labels that fit nothing have a warning of their own
    "hook": set(),
}


def unused_settings(settings: Settings, manifest: Manifest, model_format: Format) -> list[str]:
    return [
        f"The setting {', '.join(keys)} has no effect, because {why}. Remove it."
        for keys, why in _unused(settings, manifest, model_format)
        if keys
    ]


def _unused(settings: Settings, manifest: Manifest, model_format: Format) -> Iterator[tuple[list[str], str]]:
    recipe, readout = manifest.default.recipe, manifest.default.readout
    image, output = _given(settings.image), _given(settings.output)
    if recipe and recipe.feed != "pixels":
        read = {"input", "color", "background"} if recipe.feed == "hook" else {"input"}
        yield _keys("image", image - read), f"preprocessing is left to {recipe.origin}"
    elif recipe:
        idle = {"crop_fraction"} if recipe.resize != "crop" else set()
        idle |= {"pad_color"} if recipe.resize != "pad" else set()
        idle |= {"fast_decode"} if recipe.resize == "none" else set()
        idle |= {"resize"} if recipe.resize != settings.image.resize else set()
        yield _keys("image", image & idle), f"its way to resize is `{recipe.resize}`"
    why = (
        "`postprocess` makes the answer"
        if readout.kind == "hook"
        else f"its output is read as `{readout.kind}`"
    )
    yield _keys("output", output - _READ_BY_KIND[readout.kind]), why
    given = {
        "graph.inputs": settings.graph.inputs,
        "graph.outputs": settings.graph.outputs,
        "lambdas": settings.lambdas,
        "trust_code": settings.trust_code,
    }
    unread = [key for key, value in given.items() if value and key not in model_format.reads]
    yield unread, f"its format is {manifest.format}"


def _given(section: Section) -> set[str]:
    return set(section.model_dump(exclude_none=True))


def _keys(section: str, keys: set[str]) -> list[str]:
    return [f"{section}.{key}" for key in sorted(keys)]
