"""What the protocols that carry only tensors have in common."""

import base64
from contextlib import suppress
from typing import Any

import numpy as np

from deployments.codecs.json_reader import from_base64
from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.request import Request, Result
from deployments.contract.signature import Tensors

_TO_WEB_SAFE = bytes.maketrans(b"+/", b"-_")


def decodes_for(endpoint: Endpoint, name: str) -> bool:
    """Says whether strings sent to this input are images that we decode, rather than the model."""
    recipe = endpoint.recipe
    if recipe is None or recipe.input != name:
        return False
    return recipe.feed == "steps" or endpoint.signature.inputs[name].dtype != "string"


def check_type(endpoint: Endpoint, name: str, sent: np.dtype[Any]) -> None:
    """Refuses a tensor whose stated type differs. A cast would let bytes pass for scaled pixels."""
    spec = endpoint.signature.inputs[name]
    if sent != spec.numpy_dtype and not (sent.kind == "O" and decodes_for(endpoint, name)):
        got = "strings" if sent.kind == "O" else sent.name
        raise TagserveError("bad_tensor", f"{name!r} takes {spec}; this request has {got}. Send that type.")


def fill(request: Request, endpoint: Endpoint, tensors: Tensors) -> None:
    """Puts the tensors in the request, as images if they hold files. It is answered with raw outputs."""
    request.raw = True
    recipe = endpoint.recipe
    name = recipe.input if recipe else ""
    has_strings = name in tensors and tensors[name].dtype == object
    if has_strings and decodes_for(endpoint, name):
        if not tensors[name].size:
            raise TagserveError("bad_tensor", f"{name!r} is empty. Send at least one image.")
        request.images, request.tensors = [_image(data) for data in tensors[name].flat], None
        request.extra_inputs = {other: array for other, array in tensors.items() if other != name}
    elif has_strings and recipe and recipe.feed == "base64":
        request.tensors = tensors | {name: np.vectorize(_web_safe, [object])(tensors[name])}
    else:
        request.tensors = tensors


def reply_size(result: Result) -> int:
    """Estimates the work of writing a reply, for `offload_if_large`."""
    return result.size // 4 + 128 * len(result.predictions)


def _is_text(data: bytes) -> bool:
    """Says whether data is text, and so base64: no image file is, and some clients can send no bytes."""
    return data[:64].isascii() and data[:64].decode().isprintable()


def _image(data: bytes) -> bytes:
    with suppress(ValueError):
        return from_base64(data.decode("ascii")) if _is_text(data) else data
    return data


def _web_safe(data: bytes) -> bytes:
    """Converts to URL-safe base64, the only kind that TensorFlow decodes."""
    return data.translate(_TO_WEB_SAFE, b"\r\n") if _is_text(data) else base64.urlsafe_b64encode(data)
