"""The inputs that travel beside an image, as a caller wrote them."""

import json
import math
from contextlib import suppress
from typing import Any

import numpy as np

from deployments.codecs.json_reader import LongList, to_array
from deployments.contract.errors import TagserveError, listing
from deployments.contract.manifest import Endpoint
from deployments.contract.request import Request
from deployments.contract.signature import Tensors, TensorSpec, shape_text
from deployments.contract.tensors import as_tensors, cast
from deployments.dispatch.parameters import unknown_parameter


def extra_inputs_by_image(request: Request, endpoint: Endpoint) -> list[Tensors | None]:
    recipe, specs, count = endpoint.recipe, endpoint.signature.inputs, len(request.images)
    needed = recipe.others if recipe and request.tensors is None else ()
    if not (needed or request.extra_inputs):
        return [None] * count
    for name in request.extra_inputs:
        if name not in (*needed, "threshold") and not (recipe and name in recipe.fillers):
            raise unknown_parameter(name, ("threshold", *needed))
    if missing := [f"{name!r} ({specs[name]})" for name in needed if name not in request.extra_inputs]:
        raise TagserveError(
            "bad_request",
            f"{request.tag} needs {listing(missing)} beside each image. Send it as a parameter of that "
            "name, or give it a value under `graph.constants` in the model's settings.",
        )
    rows = {name: _rows(name, request.extra_inputs[name], specs[name], count) for name in needed}
    return [{name: each[at : at + 1] for name, each in rows.items()} or None for at in range(count)]


def threshold_of(request: Request, endpoint: Endpoint) -> float | None:
    """Returns the request's `threshold`, unless the model has an input of that name, which then gets it."""
    given = request.extra_inputs.get("threshold")
    if given is None or (endpoint.recipe and "threshold" in endpoint.recipe.others):
        return None
    with suppress(ValueError, TypeError):
        if math.isfinite(threshold := float(given)):
            return threshold
    raise TagserveError("bad_request", f"threshold takes a number, not {str(given)[:100]!r}.")


def _rows(name: str, value: Any, spec: TensorSpec, count: int) -> np.ndarray:
    try:
        if isinstance(value, str) and spec.dtype != "string":
            value = json.loads(value)
    except (ValueError, RecursionError):
        message = f"{name!r} takes {spec}, not {value[:100]!r}. Write a number, or a list as in JSON."
        raise TagserveError("bad_tensor", message) from None
    array = (
        to_array(value, spec.numpy_dtype) if isinstance(value, LongList) else as_tensors({name: value})[name]
    )
    given, shape = array.shape, spec.shape or ()
    if spec.dtype != "string" and not (array.dtype.kind in "biuf" and np.isfinite(array).all()):
        raise TagserveError("bad_tensor", f"{name!r} takes {spec}. Send finite numbers.")
    is_one_each = given == (count,) and set(shape[1:]) == {1}
    ones = (1,) * (len(shape) - array.ndim)
    array = cast(name, array, spec).reshape(given + ones if is_one_each else ones + given)
    if len(array) not in (1, count) or not spec.fits((shape[0] or 1, *array.shape[1:])):
        message = f"{name!r} takes {spec}; this request has {shape_text(given)} for {count} images."
        raise TagserveError("bad_tensor", f"{message} Send one row for all of them, or one for each.")
    return np.broadcast_to(array, (count, *array.shape[1:]))
