"""What TensorFlow Serving's calls mean, whether they come as JSON or as messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from deployments.contract.errors import TagserveError, listing
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.protos import Message
from deployments.contract.protos import tf_serving as messages
from deployments.contract.request import Request, Result
from deployments.contract.signature import Tensors
from deployments.contract.states import FAILED
from deployments.contract.table import ModelEntry, Table
from deployments.contract.tensor_protos import type_name, write_shape, write_tensor
from deployments.dispatch.admission import Receipt
from deployments.dispatch.dispatcher import Dispatcher
from deployments.router.protocols.tensors import fill

_STATES = {"preparing": "LOADING", "loading": "LOADING", "draining": "UNLOADING"}


def request_for(spec: Message, timeout: float | None) -> Request:
    if not spec.name:
        raise TagserveError("bad_request", "Missing ModelSpec, or its name. Name the model.")
    return Request(
        spec.name,
        version=spec.version.value if spec.HasField("version") else None,
        version_label=spec.version_label or None,
        signature=spec.signature_name or None,
        timeout=timeout,
    )


@contextmanager
def worded_as_there(request: Request) -> Iterator[None]:
    """Clients match TensorFlow Serving's own words, so errors begin with them."""
    try:
        yield
    except TagserveError as error:
        if error.code in ("unknown_model", "unknown_version", "not_ready", "load_failed"):
            asked = f"Latest({request.tag[:200]})"
            asked = asked if request.version is None else f"Specific({request.tag[:200]}, {request.version})"
            raise TagserveError(error.code, f"Servable not found for request: {asked}. {error}") from None
        if error.code == "unknown_label":
            raise TagserveError(error.code, f"Unrecognized servable version label. {error}") from None
        raise


async def run(
    dispatcher: Dispatcher,
    request: Request,
    receipt: Receipt,
    read: Callable[[Endpoint], Tensors],
    size: float,
) -> Result:
    asked = request.signature

    def complete(manifest: Manifest) -> None:
        name, known = asked or manifest.tf_serving_default, _signature_names(manifest)
        if name not in known:
            raise TagserveError(
                "unknown_signature",
                f'Serving signature key "{name[:200]}" not found. '
                f"It is not found in signature def, which has: {listing(known)}.",
            )
        request.signature, endpoint = known[name], manifest.endpoints[known[name]]
        fill(request, endpoint, read(endpoint))

    return await dispatcher.dispatch(request, receipt, complete, size)


def _signature_names(manifest: Manifest) -> dict[str, str]:
    """Maps each accepted name to its signature. A Keras 3 file has both names that its export would."""
    also = {"serve": manifest.default_signature} if manifest.format.startswith("Keras 3") else {}
    return also | {name: name for name in manifest.endpoints}


def check_names(names: set[str], endpoint: Endpoint) -> None:
    signature = endpoint.signature
    fillers = endpoint.recipe.fillers if endpoint.recipe else ()
    if not signature.required.keys() - set(fillers) <= names <= signature.inputs.keys():
        given = listing(name[:200] for name in sorted(names))
        raise TagserveError(
            "bad_tensor",
            "input size does not match signature, or an input tensor alias not found in signature. "
            f"It takes {listing(signature.required)}; this request has {given}.",
        )


def answering_spec(result: Result) -> Message:
    return messages.ModelSpec(
        name=result.tag, version={"value": result.version}, signature_name=result.signature
    )


def classes_of(result: Result, count: int) -> list[list[tuple[bytes, np.float32]]]:
    outputs = result.outputs()
    labels, scores = outputs.get("classes"), outputs.get("scores")
    shapes = {array.shape for array in (labels, scores) if array is not None}
    shape = shapes.pop() if len(shapes) == 1 else ()
    typed = (labels is None or labels.dtype == object) and (scores is None or scores.dtype.kind == "f")
    if len(shape) != 2 or shape[0] != count or not typed:
        raise _unfit(
            result, "Classify", "strings in `classes`, floats in `scores` or both, as [examples, classes]"
        )
    labels = np.full(shape, b"", object) if labels is None else labels
    scores = np.zeros(shape, np.float32) if scores is None else scores.astype(np.float32)
    return [list(zip(*row, strict=True)) for row in zip(labels, scores, strict=True)]


def regressions_of(result: Result, count: int) -> np.ndarray:
    values = result.outputs().get("outputs")
    if values is None or values.shape not in ((count,), (count, 1)) or values.dtype.kind != "f":
        raise _unfit(result, "Regress", "one float per example in `outputs`")
    return values.reshape(-1).astype(np.float32)


def _unfit(result: Result, call: str, needs: str) -> TagserveError:
    has = listing(f"{name!r} ({spec})" for name, spec in result.endpoint.signature.outputs.items())
    message = (
        f"{call} needs {needs}, but {result.signature} gives {has}. Name another signature, or call Predict."
    )
    return TagserveError("bad_request", message)


def status(table: Table, request: Request) -> Message:
    """Returns a model's versions and their states. As in TensorFlow Serving, a label is ignored."""
    entry = table.models.get(request.tag)
    if entry is None:
        message = f"Could not find any versions of model {request.tag[:200]}."
        raise TagserveError("unknown_model", f"{message} The tags are: {listing(table.models)}.")
    known = {*entry.ended, *(each.version for each in entry.versions)}
    if request.version not in (None, *known):
        raise TagserveError(
            "unknown_version", f"Could not find version {request.version} of model {request.tag}."
        )
    versions = sorted(known, reverse=True) if request.version is None else [request.version]
    return messages.GetModelStatusResponse(model_version_status=[_status(entry, each) for each in versions])


def _status(entry: ModelEntry, version: int) -> dict[str, object]:
    newest = next((each for each in entry.versions if each.version == version), None)
    if version in entry.routes and not entry.routes[version].problem:
        return {"version": version, "state": "AVAILABLE", "status": {}}
    failed = newest is not None and newest.state in FAILED
    problem = {"error_code": "UNKNOWN", "error_message": newest.reason} if newest and failed else {}
    return {
        "version": version,
        "state": _STATES.get(newest.state, "END") if newest else "END",
        "status": problem,
    }


def metadata(dispatcher: Dispatcher, request: Request) -> tuple[Message, Message]:
    """Returns the spec of the version that would answer, and its signatures."""
    with worded_as_there(request):
        version, route = dispatcher.resolver.resolve(
            request.tag, request.version, request.version_label, count=False
        )
    signatures = messages.SignatureDefMap()
    for name, real in _signature_names(route.manifest).items():
        signature, written = route.manifest.endpoints[real].signature, signatures.signature_def[name]
        written.method_name = signature.method
        for specs, infos in ((signature.inputs, written.inputs), (signature.outputs, written.outputs)):
            for key, spec in specs.items():
                infos[key].name, infos[key].dtype = spec.graph_name, type_name(spec.dtype)
                infos[key].tensor_shape.SetInParent()
                write_shape(spec.shape, infos[key].tensor_shape)
        for key, constant in signature.constants.items():
            if not (constant.per_row or signature.inputs[key].dtype == "string"):
                write_tensor(
                    np.array(constant.value, signature.inputs[key].numpy_dtype), written.defaults[key]
                )
    return messages.ModelSpec(name=request.tag, version={"value": version}), signatures
