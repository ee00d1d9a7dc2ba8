"""The body of an inference over HTTP: JSON, which tensors' bytes may follow."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from deployments.codecs.json_reader import as_list, read_object, to_array
from deployments.codecs.json_writer import array_json, to_json
from deployments.contract.errors import TagserveError
from deployments.contract.limits import Limits
from deployments.contract.manifest import Endpoint
from deployments.contract.request import Result
from deployments.router.protocols.open_inference import service
from deployments.router.protocols.open_inference.service import Input, RequestedOutput, parameter
from deployments.router.protocols.open_inference.tensors import datatype_of, from_bytes, to_bytes

JSON_LENGTH = "inference-header-content-length"


@dataclass(frozen=True)
class Inference:
    inputs: Callable[[Endpoint], list[Input]]
    outputs: list[RequestedOutput] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    binary: bool = True
    id: str | None = None


def read_inference(data: bytes, json_length: str | None, limits: Limits) -> Inference:
    if json_length is not None and not (
        json_length.isascii()
        and json_length.isdecimal()
        and len(json_length) < 19
        and int(json_length) <= len(data)
    ):
        raise _malformed(
            "Inference-Header-Content-Length must be the length of the JSON that opens the body."
        )
    if json_length is not None and not int(json_length):
        return Inference(partial(_bare_input, data))
    at, view = len(data) if json_length is None else int(json_length), memoryview(data)
    body = read_object(view[:at], limits)
    inputs = []
    for each in _objects(body.get("inputs"), "inputs"):
        name, datatype, shape = (
            each.get("name"),
            each.get("datatype"),
            as_list(each.get("shape"), "An input's shape"),
        )
        if not (
            isinstance(name, str) and isinstance(datatype, str) and all(type(side) is int for side in shape)
        ):
            raise _malformed("Each input needs a name, a datatype and a shape of whole numbers.")
        size = parameter(_parameters(each), "binary_data_size", int)
        if (size is None) == ("data" not in each):
            raise _malformed(f"{name[:200]!r} needs either data or the parameter binary_data_size.")
        if size is None:
            inputs.append(Input(name, datatype, shape, partial(to_array, each["data"])))
        else:
            inputs.append(_from_bytes(name, datatype, shape, view[at : at + size]))
            at += size
    if at != len(data):
        raise _malformed("The bytes after the JSON don't add up to the inputs' binary_data_size.")
    if (request_id := body.get("id")) is not None and not (
        isinstance(request_id, str) and request_id.isprintable()
    ):
        raise _malformed("id must be printable text.")
    parameters = _parameters(body)
    outputs = [_output(each) for each in _objects(body.get("outputs") or [], "outputs")]
    binary = bool(parameter(parameters, "binary_data_output", bool))
    return Inference(lambda endpoint: inputs, outputs, parameters, binary, request_id)


def write_inference(result: Result, asked: Inference) -> tuple[bytes, list[bytes]]:
    """Returns the reply's JSON, and the binary tensors that follow it."""
    binary = {each.name: each.binary for each in asked.outputs if each.binary is not None}
    outputs: list[dict[str, Any]] = []
    blobs = []
    for name, array in service.chosen_outputs(result, asked.outputs).items():
        output = {"name": name, "datatype": datatype_of(array.dtype.name), "shape": array.shape}
        if binary.get(name, asked.binary):
            blobs.append(to_bytes(array))
            outputs.append(output | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            outputs.append(output | {"data": array_json(array.reshape(-1), bare_nan=True)})
    reply = {"model_name": result.tag, "model_version": str(result.version), "outputs": outputs}
    return to_json(reply if asked.id is None else reply | {"id": asked.id}), blobs


def _bare_input(data: bytes, endpoint: Endpoint) -> list[Input]:
    """Reads a body that is nothing but one row of the only input, or one image."""
    if not (name := endpoint.signature.only_input):
        raise _malformed("A body with no JSON fits only a model of one input. Name the inputs in JSON.")
    spec = endpoint.signature.inputs[name]
    sides = list(spec.shape or (None,))
    if len(sides) > 1 and sides[0] is None:
        sides[0] = 1
    fixed = math.prod(side for side in sides if side) * spec.numpy_dtype.itemsize
    # By its length alone, one photo in thousands would pass for pixels.
    is_photo = data.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n"))
    if spec.dtype == "string" or (endpoint.recipe and (is_photo or len(data) != fixed)):
        shape = [1] * len(spec.shape) if spec.dtype == "string" and spec.shape is not None else [1]
        return [Input(name, "BYTES", shape, lambda dtype: np.array([data], object))]
    if sides.count(None) > 1:
        raise _malformed(
            f"{name!r} takes {spec}, whose sizes can't be told from a length. Give them in JSON."
        )
    shape = [len(data) // fixed if side is None else side for side in sides]
    return [_from_bytes(name, datatype_of(spec.dtype), shape, memoryview(data))]


def _from_bytes(name: str, datatype: str, shape: list[int], data: memoryview) -> Input:
    return Input(name, datatype, shape, lambda dtype: from_bytes(name, data, dtype, math.prod(shape)))


def _output(asked: dict[str, Any]) -> RequestedOutput:
    if not isinstance(asked.get("name"), str):
        raise _malformed("Each output needs a name.")
    given = _parameters(asked)
    return RequestedOutput(
        asked["name"], parameter(given, "classification", int) or 0, parameter(given, "binary_data", bool)
    )


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise _malformed(f"{name} must be a list of objects.")
    return value


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    given = holder.get("parameters") or {}
    if not isinstance(given, dict):
        raise _malformed("parameters must be an object.")
    return given


def _malformed(message: str) -> TagserveError:
    return TagserveError("bad_request", message)
