"""Finds the settings that can't be applied to a model, so that nobody relies on one."""

from collections.abc import Iterator

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Manifest, Readout
from deployments.contract.settings import Section, Settings
from deployments.prepare.formats.base import Converted

# No answer is wrong for the lack of these. Labels that fit nothing are judged where they are read.
_HARMLESS = {"image.fast_decode", "image.pad_color", "output.labels", "output.tensor", "trust_code"}
_SCORED = {"kind", "tensor", "labels", "activation", "threshold"}
_PLACED = {"box_format", "box_units", "nms"}
_YOLO = _SCORED - {"activation"} | _PLACED | {"layout", "task"}
# The `output` settings that a readout uses, by the layout of its boxes or else by its kind.
_READ = {
    "classes": _SCORED | {"classes"},
    "text": {"kind", "tensor", "labels", "activation", "alphabet", "blank"},
    "boxes": _SCORED | _PLACED | {"scores", "classes", "landmarks", "landmark_format"},
    "yolov5": _YOLO,
    "yolov8": _YOLO,
    "end2end": _YOLO,
    "db": _SCORED | {"layout"},
    "mask": _SCORED,
    "image": {"kind", "tensor", "scale"},
    "raw": {"kind", "labels"},
    "hook": set(),
}


def check_unused(settings: Settings, manifest: Manifest, converted: Converted) -> list[str]:
    """Raises for a setting that would have changed answers, and gives warnings about the others."""
    warnings = []
    for keys, why in _unused(settings, manifest, converted):
        if needed := [key for key in keys if key not in _HARMLESS]:
            raise LoadError(f"The setting {listing(needed)} can't be applied, because {why}. Remove it.")
        warnings += [f"The setting {listing(keys)} has no effect, because {why}. Remove it."] if keys else []
    return warnings


def _unused(settings: Settings, manifest: Manifest, converted: Converted) -> Iterator[tuple[list[str], str]]:
    recipe, readout = manifest.default.recipe, manifest.default.readout
    image, output = _given(settings.image), _given(settings.output)
    if recipe and recipe.feed != "pixels":
        read = {"input", "color", "background"} if recipe.feed == "hook" else {"input"}
        yield _keys("image", image - read), f"preprocessing is left to {recipe.origin}"
    elif recipe:
        idle = {"crop_fraction"} if "crop" not in recipe.resize else set()
        idle |= {"pad_color"} if recipe.resize != "pad" else set()
        idle |= {"fast_decode"} if recipe.resize == "none" else set()
        idle |= {"resize"} if recipe.resize != settings.image.resize else set()
        why = f"`image.resize` is `{recipe.resize}`"
        yield (
            _keys("image", image & idle),
            why if any(recipe.size) else "there is no `image.size` to resize to",
        )
    if settings.output.activation == "none":  # `none` is also true of a readout that uses no activation
        output.remove("activation")
    if readout.task == "pose":
        output.discard("landmark_format")
    if settings.output.kind != "raw":  # which turns the other keys off on purpose
        yield _keys("output", output - _READ[readout.layout or readout.kind]), _how_it_is_read(readout)
    if readout.kind == "boxes" and not (readout.scores or readout.layout):
        yield _keys("output", output & {"threshold", "activation"}), "`output.scores` names no output"
    given = {
        "graph.inputs": settings.graph.inputs,
        "graph.outputs": settings.graph.outputs,
        "lambdas": settings.lambdas,
        "trust_code": settings.trust_code,
    }
    unread = [key for key, value in given.items() if value and key not in converted.applied]
    yield unread, f"it is not supported for this model ({manifest.format})"


def _how_it_is_read(readout: Readout) -> str:
    if readout.kind == "hook":
        return "`postprocess` makes the answer"
    return f"the output is read as `{readout.layout or readout.kind}` (see `output.kind`)"


def _given(section: Section) -> set[str]:
    return set(section.model_dump(exclude_none=True))


def _keys(section: str, keys: set[str]) -> list[str]:
    return [f"{section}.{key}" for key in sorted(keys)]
