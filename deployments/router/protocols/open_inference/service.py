"""What the protocol's calls mean, whether they come as JSON or as messages."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version as installed
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError, listing
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.model_config import Change
from deployments.contract.request import Request, Result
from deployments.contract.signature import Shape, Tensors, TensorSpec
from deployments.contract.table import Table
from deployments.dispatch.admission import Receipt
from deployments.dispatch.dispatcher import Dispatcher
from deployments.dispatch.items import find_signature
from deployments.router.core import Core
from deployments.router.protocols.open_inference.tensors import datatype_of, dtype_of, shaped
from deployments.router.protocols.tensors import check_type, fill

_STATES = {
    "ready": "READY",
    "idle": "READY",
    "failed": "UNAVAILABLE",
    "missing": "UNAVAILABLE",
    "draining": "UNLOADING",
}
_PLATFORMS = {"ONNX": "onnxruntime_onnx", "TFLite": "tensorflow_lite"}
_FORMATS = {"hwc": "FORMAT_NHWC", "chw": "FORMAT_NCHW"}


@dataclass(frozen=True)
class Input:
    name: str
    datatype: str
    shape: list[int]
    read: Callable[[np.dtype[Any]], np.ndarray]
    """Gives its values, in any shape."""


@dataclass(frozen=True)
class RequestedOutput:
    name: str
    classes: int = 0
    binary: bool | None = None


def request_for(name: str, version: str, parameters: dict[str, Any], timeout: float | None) -> Request:
    """Builds a request. Triton's `timeout` is in microseconds; `signature` and `version_label` are ours."""
    if version and not (version.isascii() and version.isdecimal() and len(version) < 20):
        raise TagserveError("bad_request", f"A version is a whole number, not {version[:40]!r}.")
    signature = parameter(parameters, "signature", str)
    label = parameter(parameters, "version_label", str)
    microseconds = parameter(parameters, "timeout", int)
    timeout = min(microseconds / 1e6, timeout or 1e8) if microseconds and microseconds < 1e14 else timeout
    return Request(
        name,
        version=int(version) if version else None,
        version_label=label,
        signature=signature,
        timeout=timeout,
    )


def refuse_shared_memory(parameters: dict[str, Any]) -> None:
    if "shared_memory_region" in parameters:
        raise TagserveError("unsupported", "Shared memory is not supported. Send tensors in the request.")


def parameter(parameters: dict[str, Any], name: str, kind: type) -> Any:
    refuse_shared_memory(parameters)
    value = parameters.get(name)
    if value is not None and (type(value) is not kind or (isinstance(value, int) and value < 0)):
        expected = {int: "a whole number, not negative", bool: "true or false", str: "text"}[kind]
        raise TagserveError("bad_request", f"The parameter {name} takes {expected}.")
    return value


async def infer(
    dispatcher: Dispatcher,
    request: Request,
    receipt: Receipt,
    inputs: Callable[[Endpoint], list[Input]],
    outputs: list[RequestedOutput],
    size: float,
) -> Result:
    def complete(manifest: Manifest) -> None:
        endpoint = find_signature(manifest, request)[1]
        given, signature = inputs(endpoint), endpoint.signature
        _check_names([each.name for each in given], signature.inputs, "input")
        _check_names([each.name for each in outputs], signature.outputs, "output")
        types = {each.name: dtype_of(each.name, each.datatype) for each in given}
        for each in given:
            check_type(endpoint, each.name, types[each.name])
        try:
            dispatcher.limits.check_tensors((each.name, each.shape, types[each.name]) for each in given)
        except TagserveError as error:  # to Triton's clients, this is an invalid argument like any other
            raise TagserveError("bad_tensor", error.message) from None
        fill(
            request,
            endpoint,
            {each.name: shaped(each.name, each.read(types[each.name]), each.shape) for each in given},
        )

    return await dispatcher.dispatch(request, receipt, complete, size)


def chosen_outputs(result: Result, asked: list[RequestedOutput]) -> Tensors:
    outputs = result.outputs()
    return {
        each.name: _classified(result.endpoint, each, outputs[each.name])
        if each.classes
        else outputs[each.name]
        for each in asked
    } or outputs


def _check_names(names: list[str], known: dict[str, TensorSpec], kind: str) -> None:
    if unknown := [name[:200] for name in names if name not in known]:
        raise TagserveError(
            "bad_tensor", f"The model has no {kind} {listing(unknown)}. It has: {listing(known)}."
        )
    if len(set(names)) < len(names):
        raise TagserveError("bad_tensor", f"An {kind} is named twice. Name each once.")


def _classified(endpoint: Endpoint, asked: RequestedOutput, scores: np.ndarray) -> np.ndarray:
    """Writes each class as `score:index:label`, best first, with no activation applied."""
    if scores.dtype.kind not in "iuf" or not scores.size:
        raise TagserveError("bad_request", f"{asked.name!r} holds no scores to classify. Ask for it plainly.")
    batched = scores.ndim > 1 or (scores.ndim == 1 and asked.name in endpoint.signature.row_outputs)
    rows = scores.reshape(len(scores) if batched else 1, -1)
    if np.isnan(rows).any():
        raise TagserveError(
            "model_error", f"{asked.name!r} holds NaN, so it has no best class. Ask for it plainly."
        )
    readout = endpoint.readout
    is_read = asked.name == readout.tensor
    if is_read and readout.kind == "classes" and readout.classes:
        message = f"{asked.name!r} is sorted already, and {readout.classes!r} has its classes."
        raise TagserveError("bad_request", f"{message} Ask for both plainly.")
    labels = readout.labels if is_read and rows.shape[1] > 1 else {}
    best = np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, : asked.classes].tolist()
    style = "f" if scores.dtype.kind == "f" else "d"
    texts = [
        [f"{row[index]:{style}}:{index}:{labels.get(index, index)}".encode() for index in indices]
        for row, indices in zip(rows, best, strict=True)
    ]
    return np.array(texts if batched else texts[0], object)


def server_metadata() -> dict[str, Any]:
    extensions = [
        "binary_tensor_data",
        "classification",
        "model_configuration",
        "model_repository",
        "statistics",
    ]
    return {"name": "tagserve", "version": installed("tagserve"), "extensions": extensions}


def is_ready(dispatcher: Dispatcher, request: Request) -> bool:
    try:
        return not dispatcher.resolver.resolve(request.tag, request.version, count=False)[1].problem
    except TagserveError:
        return False


def model_metadata(dispatcher: Dispatcher, request: Request) -> dict[str, Any]:
    manifest = dispatcher.resolver.resolve(request.tag, request.version, count=False)[1].manifest
    versions = dispatcher.table.models[request.tag].routes if request.version is None else [request.version]

    def tensors(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "datatype": datatype_of(spec.dtype), "shape": _sides(spec.shape)}
            for name, spec in specs.items()
        ]

    return {
        "name": request.tag,
        "versions": [str(version) for version in sorted(versions)],
        "platform": _platform(manifest),
        "inputs": tensors(manifest.default.signature.required),
        "outputs": tensors(manifest.default.signature.outputs),
    }


def model_config(dispatcher: Dispatcher, request: Request) -> dict[str, Any]:
    route = dispatcher.resolver.resolve(request.tag, request.version, count=False)[1]
    signature, recipe = route.manifest.default.signature, route.manifest.default.recipe
    specs = (*signature.required.values(), *signature.outputs.values())
    # Triton's config leaves out the batch axis, and says instead how long it may be.
    batched = signature.batchable and all(spec.shape and spec.shape[0] is None for spec in specs)

    def tensor(name: str, spec: TensorSpec) -> dict[str, Any]:
        kind = "STRING" if spec.dtype == "string" else datatype_of(spec.dtype)
        return {"name": name, "data_type": f"TYPE_{kind}", "dims": _sides(spec.shape)[int(batched) :]}

    def layout(name: str) -> str:
        pixels = recipe and recipe.input == name and recipe.feed == "pixels" and recipe.channel_axis
        return _FORMATS.get(recipe.layout if recipe and pixels else "", "FORMAT_NONE")

    return {
        "name": request.tag,
        "platform": _platform(route.manifest),
        "max_batch_size": route.max_batch if batched else 0,
        "input": [tensor(name, spec) | {"format": layout(name)} for name, spec in signature.required.items()],
        "output": [tensor(name, spec) for name, spec in signature.outputs.items()],
    }


def _sides(shape: Shape | None) -> list[int]:
    return [-1] if shape is None else [-1 if side is None else side for side in shape]


def _platform(manifest: Manifest) -> str:
    tensorflow = "tensorflow_graphdef" if "frozen" in manifest.format else "tensorflow_savedmodel"
    return "ensemble" if manifest.steps else _PLATFORMS.get(manifest.format, tensorflow)


def index(table: Table, only_ready: bool) -> list[dict[str, str]]:
    models = [
        {
            "name": tag,
            "version": str(each.version),
            "state": _STATES.get(each.state, "LOADING"),
            "reason": each.reason or "",
        }
        for tag, entry in table.models.items()
        for each in entry.versions
    ]
    models += [{"name": tag, "state": "UNAVAILABLE", "reason": "unloaded"} for tag in table.unloaded]
    return [model for model in models if model["state"] == "READY" or not only_ready]


async def load(core: Core, name: str, parameters: list[str]) -> None:
    if any(key == "config" or key.startswith("file:") for key in parameters):
        message = "Models and their configs can't be uploaded. Put the files in the models folder."
        raise TagserveError("bad_request", message)
    await core.supervisor.control(Change(load=name))
