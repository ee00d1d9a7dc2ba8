"""Works out how images could reach a signature, from its shapes, its graph and the settings."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from PIL import ImageColor

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Recipe
from deployments.contract.settings import ImageSettings, Layout
from deployments.contract.signature import Shape, Signature, TensorSpec
from deployments.prepare.formats.base import ModelFacts
from deployments.prepare.integers import numbers_for_integers, quantization_for, takes_pixels
from deployments.prepare.presets import is_from_teachable_machine, preset
from deployments.prepare.scaling.options import SCALE_KEYS

_UNKNOWN: dict[str, Any] = {"confidence": "unknown"}
_CHANNELS = {"gray": 1, "rgb": 3, "bgr": 3, "rgba": 4}
_TEACHABLE_MACHINE = "Teachable Machine"
_LEAST_SIDE = 8
_IMAGE_NAME = re.compile(r"(?i)image|img|photo|jpe?g|png|bytes|b64")


@dataclass(frozen=True)
class _Geometry:
    layout: Layout
    channels: int | None
    size: tuple[int | None, int | None] = (None, None)
    batch_axis: bool = True
    channel_axis: bool = True


def image_input(signature: Signature, settings: ImageSettings, others: list[str]) -> str | None:
    """Finds the one input that an image would go to. `others` are known to be something else."""
    if settings.input and settings.input not in signature.inputs:
        names = listing(signature.inputs)
        raise LoadError(f"image.input: the model has no input {settings.input!r}. It has: {names}.")
    free = {name: spec for name, spec in signature.required.items() if name not in others}
    # Callers can send other inputs beside an image only if those have a row for each.
    if len(free) > 1 and not all(spec.shape and spec.shape[0] in (None, 1) for spec in free.values()):
        return None
    if settings.input:
        return settings.input if settings.input in free else None
    likely = [name for name, spec in free.items() if len(free) == 1 or _could_be_the_image(name, spec)]
    return likely[0] if len(likely) == 1 else None


def _could_be_the_image(name: str, spec: TensorSpec) -> bool:
    return bool(_IMAGE_NAME.search(name)) if spec.dtype == "string" else len(spec.shape or ()) == 4


def candidates(
    name: str,
    spec: TensorSpec,
    settings: ImageSettings,
    facts: ModelFacts,
    metadata: dict[str, Any],
    reads_text: bool,
) -> list[Recipe]:
    """Lists the recipes that may fit an input, likeliest first. Only running the model can confirm one.

    `metadata` holds the `image` settings that the author's files state.
    """
    if spec.dtype == "string":
        feeds: list[Any] = ["base64", "bytes"] if facts.decodes_base64 else ["bytes"]
        axes = (True, False) if spec.shape is None else (len(spec.shape) > 0,)
        origin = "the model, which decodes images itself"
        return [
            Recipe(input=name, dtype="string", feed=feed, batch_axis=axis, origin=origin)
            for feed in (feeds if facts.decodes_images else ())
            for axis in axes
        ]
    stated = bool(settings.model_dump(exclude_none=True))
    plausible = spec.numpy_dtype.kind == "f" or spec.dtype in ("uint8", "uint16") or spec.quantization
    if not (stated or plausible or len(spec.shape or ()) == 4):
        return []
    if spec.shape:
        shapes = _geometries(spec.shape, settings, stated, reads_text)
    else:
        shapes = _unknown_geometries(settings) if stated or facts.works_on_images else []
    wanted = _CHANNELS[settings.color] if settings.color else None
    return [
        _recipe(
            name, spec, replace(shape, channels=channels), settings, _numbers(spec, settings, facts, metadata)
        )
        for shape in shapes
        for channels in ((shape.channels,) if shape.channels else (wanted,) if wanted else (3, 1))
    ]


def hook_recipe(name: str, settings: ImageSettings) -> Recipe:
    kept = settings.model_dump(exclude_none=True, include={"color", "background"})
    return Recipe(input=name, feed="hook", resize="none", origin="the module's preprocess", **kept)


def _geometries(shape: Shape, settings: ImageSettings, stated: bool, text: bool) -> list[_Geometry]:
    layout = settings.layout
    if len(shape) <= 2 and layout in (None, "flat"):
        flat = _flat(shape[-1], settings) if len(shape) == 2 or stated else []
        if flat or layout:
            return [replace(each, batch_axis=len(shape) == 2) for each in flat]
    if len(shape) == 2:
        return [_planar(shape, layout, text, batch_axis=False)] if stated else []
    if len(shape) == 3:
        first, second, last = shape
        sequence = first is None and second is not None and not stated
        if layout != "chw" and last in (1, 3) and first != 1 and not sequence:
            return [_stacked(shape, layout or "hwc", text, batch_axis=False)]
        if first == 3 and layout in (None, "chw"):
            return [_stacked(shape, "chw", text, batch_axis=False)]
        roomy = all(side is None or side >= _LEAST_SIDE for side in shape[1:])
        return [_planar(shape[1:], layout, text)] if roomy or stated else []
    if len(shape) == 4 and layout != "flat":
        channels_first = shape[3] not in (1, 3, 4) and shape[1] in (1, 3, 4)
        found = _stacked(shape[1:], layout or ("chw" if channels_first else None), text)
        if shape[1:] == (None, None, None) and not layout:
            return [found, _stacked(shape[1:], "chw", text)]
        return [found] if found.channels in (None, 1, 3, 4) else []
    return []


def _stacked(shape: Shape, layout: Layout | None, text: bool, batch_axis: bool = True) -> _Geometry:
    if layout == "chw":
        return _Geometry("chw", shape[0], (shape[1], shape[2]), batch_axis)
    return replace(_planar(shape[:2], layout, text, batch_axis), channels=shape[2], channel_axis=True)


def _planar(shape: Shape, layout: Layout | None, text: bool, batch_axis: bool = True) -> _Geometry:
    first, second = shape
    # A line of text is wider than it is high, so a longer or open first axis is its width.
    if layout == "whc" or (layout is None and text and second and (first or math.inf) > second):
        return _Geometry("whc", 1, (second, first), batch_axis, channel_axis=False)
    return _Geometry("hwc", 1, (first, second), batch_axis, channel_axis=False)


def _flat(length: int | None, settings: ImageSettings) -> list[_Geometry]:
    height, width = settings.size or (None, None)
    if height and width:
        if length is None:
            return [_Geometry("flat", None, (height, width))]
        channels, rest = divmod(length, height * width)
        return [_Geometry("flat", channels, (height, width))] if not rest and channels in (1, 3) else []
    for channels in (1, 3):
        side = math.isqrt((length or 0) // channels)
        if side * side * channels == length and side >= _LEAST_SIDE:
            return [_Geometry("flat", channels, (side, side))]
    return []


def _unknown_geometries(settings: ImageSettings) -> list[_Geometry]:
    layouts: list[Layout] = [settings.layout] if settings.layout else ["hwc", "chw"]
    return [
        *(_Geometry(layout, None) for layout in layouts),
        _Geometry(layouts[0], None, batch_axis=False),
        *([_Geometry(layouts[0], 1, channel_axis=False)] if settings.color in (None, "gray") else []),
    ]


def _recipe(
    name: str, spec: TensorSpec, shape: _Geometry, settings: ImageSettings, base: dict[str, Any]
) -> Recipe:
    given = settings.model_dump(exclude_none=True, exclude={"preset", "input", "layout", "size"})
    color = {1: "gray", 4: "rgba"}.get(shape.channels or 3)
    is_taught = base.get("origin") == _TEACHABLE_MACHINE and not spec.quantization
    if color and (is_taught or len(base.get("mean", ())) == 3) and not settings.preset:
        base = _UNKNOWN  # a colour family's numbers say nothing about a grey variant
    values: dict[str, Any] = base | ({"color": color} if color else {}) | given
    size = _size(shape, settings)
    if (stated_size := values.pop("size", None)) and size == (None, None) and not settings.size:
        size = stated_size
    if size == (None, None):
        values["resize"] = "none"
    values.setdefault("pad_color", values.get("background", "black"))
    recipe = Recipe(
        input=name,
        dtype=spec.dtype,
        size=size,
        layout=shape.layout,
        batch_axis=shape.batch_axis,
        channel_axis=shape.channel_axis,
        **values,
    )
    _check(recipe, shape, spec)
    return recipe.model_copy(update={"quantization": quantization_for(spec, recipe)})


def _numbers(
    spec: TensorSpec, settings: ImageSettings, facts: ModelFacts, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Returns the scale and colours that apply unless the settings say otherwise, with their origin."""
    is_taught = is_from_teachable_machine(facts.layer_names)
    taught = preset("teachable_machine") | {"origin": _TEACHABLE_MACHINE} if is_taught else {}
    described = metadata | {"origin": "the model's metadata"} if "scale" in metadata else metadata | taught
    # What its files say of colours and resizing holds, whatever gives the scale.
    rest = {key: value for key, value in described.items() if key not in SCALE_KEYS}
    if settings.preset:
        return rest | preset(settings.preset) | {"origin": f"the preset {settings.preset}"}
    if settings.states_scale:
        # The size of a mean or a deviation shows which range it was measured in.
        large = any(abs(each) > 2 for each in [*(settings.mean or []), *(settings.std or [])])
        return rest | {"scale": "0..255" if large else "0..1", "origin": "the settings"}
    # Some converters calibrate on other numbers than the model was trained on, so its metadata wins.
    if spec.numpy_dtype.kind in "iu" and ("scale" not in metadata or takes_pixels(spec)):
        return rest | numbers_for_integers(spec) | ({"origin": _TEACHABLE_MACHINE} if taught else {})
    return described if "scale" in described else described | _UNKNOWN


def _size(shape: _Geometry, settings: ImageSettings) -> tuple[int | None, int | None]:
    asked = settings.size or (None, None)
    if any(fixed and side and fixed != side for fixed, side in zip(shape.size, asked, strict=True)):
        raise LoadError(
            f"image.size is {list(asked)}, but the model takes a height and width of "
            f"{list(shape.size)}. Remove `size`, or set `layout` if its axes are in another order."
        )
    return shape.size[0] or asked[0], shape.size[1] or asked[1]


def _check(recipe: Recipe, shape: _Geometry, spec: TensorSpec) -> None:
    if recipe.channels != shape.channels:
        raise LoadError(
            f"image.color is {recipe.color}, but the model's input is {spec}, with "
            f"{shape.channels} per pixel. Remove `color`, or correct `layout`."
        )
    for key, values in (("mean", recipe.mean), ("std", recipe.std)):
        if len(values) not in (1, recipe.channels):
            message = f"image.{key} has {len(values)} values. Give one, or one per channel"
            raise LoadError(f"{message} ({recipe.channels}).")
    for key, color in (("background", recipe.background), ("pad_color", recipe.pad_color)):
        try:
            ImageColor.getrgb(color)
        except ValueError:
            message = f"image.{key}: {color!r} is not a colour. Write a name, or '#rrggbb' in quotes."
            raise LoadError(message) from None
    if spec.numpy_dtype.kind in "iu" and not spec.quantization and recipe.scale in ("0..1", "-1..1"):
        message = f"The model's input is {spec.dtype}, which can't hold {recipe.scale}."
        raise LoadError(f"{message} Remove `image.scale` and `image.preset`.")
