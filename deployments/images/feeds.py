"""Builds what an engine is fed: from an image, and with the constants that a signature needs."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image as Pillow

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Recipe
from deployments.contract.request import Image
from deployments.contract.signature import Signature, Tensors
from deployments.contract.tensors import check_tensors
from deployments.images.decode import decode, opened
from deployments.images.resize import Frame, fit
from deployments.images.scale import to_input
from deployments.snapshots import hooks


@dataclass(slots=True)
class ImageFeed:
    inputs: Tensors
    frame: Frame | None = None
    pixels: bool = False
    """Whether the image input holds uint8 pixels, for the engine to scale."""


def feed_image(
    image: Image,
    signature: Signature,
    recipe: Recipe,
    user: hooks.Hooks,
    max_pixels: float,
    as_pixels: bool = False,
    header: Pillow.Image | None = None,
) -> ImageFeed:
    """Turns an image into a model's inputs. `header` is the image, if it is already `opened`."""
    header = header or opened(image, max_pixels)
    if recipe.feed in ("bytes", "base64"):
        return _encoded(image, header, recipe)
    if recipe.feed == "hook" and user.preprocess:
        decoded = decode(header, recipe, max_pixels)
        return ImageFeed(_from_hook(user.preprocess(decoded.image), signature, recipe))
    pixels, frame = fit(decode(header, recipe, max_pixels), recipe, max_pixels)
    if as_pixels and pixels.dtype == np.uint8:
        return ImageFeed({recipe.input: pixels[None]}, frame, pixels=True)
    return ImageFeed({recipe.input: to_input(pixels[None], recipe)}, frame)


def with_constants(inputs: Tensors, endpoint: Endpoint, pixels: bool = False) -> Tensors:
    """Adds the inputs that the caller left out, sized for this batch."""
    signature = endpoint.signature
    complete = dict(inputs)
    rows = next((len(array) for array in inputs.values() if array.ndim), 1)
    for name in endpoint.recipe.fillers if endpoint.recipe else ():
        spec = signature.inputs[name]
        complete.setdefault(
            name, np.zeros([rows, *(side or 1 for side in (spec.shape or ())[1:])], spec.numpy_dtype)
        )
    for name, constant in signature.constants.items():
        if name in inputs:
            continue
        value = constant.value
        if constant.width_rule and endpoint.recipe:
            offset, divisor = constant.width_rule
            value = (image_width(inputs, endpoint.recipe, pixels) + offset) // divisor
        dtype = signature.inputs[name].numpy_dtype
        complete[name] = np.full(rows, value, dtype) if constant.per_row else np.array(value, dtype)
    return complete


def image_width(inputs: Tensors, recipe: Recipe, pixels: bool = False) -> int:
    shape = inputs[recipe.input].shape
    layout = "hwc" if pixels else recipe.layout
    axes = layout if recipe.channel_axis or pixels else layout.replace("c", "")
    return int(shape[axes.find("w") - len(axes)]) if len(shape) >= len(axes) else 0


def _encoded(image: Image, header: Pillow.Image, recipe: Recipe) -> ImageFeed:
    if isinstance(image, np.ndarray):
        buffer = io.BytesIO()
        header.save(buffer, "PNG", compress_level=1)
        image = buffer.getvalue()
    size = header.size
    data = base64.urlsafe_b64encode(image) if recipe.feed == "base64" else image
    tensor = np.array([data] if recipe.batch_axis else data, object)
    return ImageFeed({recipe.input: tensor}, Frame.whole(size))


def _from_hook(result: object, signature: Signature, recipe: Recipe) -> Tensors:
    named = result if isinstance(result, dict) else {recipe.input: result}
    try:
        inputs = {}
        for name, value in named.items():
            # A copy, since a hook may fill the same array again before this one has run.
            array, spec = np.array(value), signature.inputs.get(name)
            whole = spec is not None and spec.shape is not None and len(spec.shape) == array.ndim
            inputs[name] = array if whole else array[None]
        return check_tensors(inputs, signature)
    except (TagserveError, ValueError) as error:
        message = f"`preprocess` returned something that the model does not take. {error}"
        raise TagserveError("model_error", message) from None
