"""`PredictionService` and `ModelService`."""

import math
from collections.abc import Callable
from typing import Any

from deployments.contract.errors import LoadError, TagserveError, listing
from deployments.contract.manifest import Endpoint
from deployments.contract.model_config import Change, read_configs
from deployments.contract.protos import Message
from deployments.contract.protos import tf_serving as messages
from deployments.contract.request import Request, Result
from deployments.contract.signature import Tensors
from deployments.contract.tensor_protos import (
    feed_examples,
    read_examples,
    read_tensors,
    shape_of,
    write_tensor,
)
from deployments.dispatch.offload import offload_if_large
from deployments.router.core import Core
from deployments.router.listeners.grpc import Call, Method
from deployments.router.protocols.tensors import check_type, reply_size
from deployments.router.protocols.tf_serving import service

_STATUS = {"unknown_signature": "FAILED_PRECONDITION", "not_ready": "NOT_FOUND", "load_failed": "NOT_FOUND"}
_SIGNATURES_TYPE = "type.googleapis.com/tensorflow.serving.SignatureDefMap"


class TfServingGrpc:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._dispatcher = core.dispatcher
        calls = {
            "PredictionService/Predict": (messages.PredictRequest, self._predict),
            "PredictionService/Classify": (messages.ExamplesRequest, self._classify),
            "PredictionService/Regress": (messages.ExamplesRequest, self._regress),
            "PredictionService/MultiInference": (messages.MultiInferenceRequest, self._multi_inference),
            "PredictionService/GetModelMetadata": (messages.GetModelMetadataRequest, self._metadata),
            "ModelService/GetModelStatus": (messages.GetModelStatusRequest, self._status),
        }
        self.methods = {f"/tensorflow.serving.{name}": Method(*each, _STATUS) for name, each in calls.items()}
        self.methods["/tensorflow.serving.ModelService/HandleReloadConfigRequest"] = Method(
            messages.ReloadConfigRequest, self._reload, {"load_failed": "UNKNOWN"}
        )

    async def _predict(self, message: Message, call: Call) -> Message:
        wanted = list(message.output_filter)

        def read(endpoint: Endpoint) -> Tensors:
            service.check_names(set(message.inputs), endpoint)
            _check_filter(wanted, endpoint)
            tensors = read_tensors(message.inputs, self._dispatcher.limits)
            for name, array in tensors.items():
                check_type(endpoint, name, array.dtype)
            return tensors

        def write(result: Result) -> Message:
            reply, outputs = (
                messages.PredictResponse(model_spec=service.answering_spec(result)),
                result.outputs(),
            )
            for name in wanted or outputs:
                write_tensor(outputs[name], reply.outputs[name])
            return reply

        # A few bytes may stand for many values.
        declared = sum(abs(math.prod(shape_of(tensor)[:8])) for tensor in message.inputs.values())
        request = service.request_for(message.model_spec, call.timeout)
        result = await self._run(request, read, call, call.size + declared)
        return await offload_if_large(reply_size(result), write, result)

    async def _classify(self, message: Message, call: Call) -> Message:
        spec, result = await self._examples(message.model_spec, message.input, call, _classifications)
        return messages.ClassificationResponse(model_spec=spec, result=result)

    async def _regress(self, message: Message, call: Call) -> Message:
        spec, result = await self._examples(message.model_spec, message.input, call, _regressions)
        return messages.RegressionResponse(model_spec=spec, result=result)

    async def _multi_inference(self, message: Message, call: Call) -> Message:
        specs = [task.model_spec for task in message.tasks]
        if len({spec.name for spec in specs}) != 1:
            raise TagserveError(
                "bad_request", "MultiInference needs at least one task, and all for one model."
            )
        if len({spec.signature_name or "serving_default" for spec in specs}) < len(specs):
            raise TagserveError("bad_request", "Duplicate evaluation of signature. Name each only once.")
        reply = messages.MultiInferenceResponse()
        for task in message.tasks:
            if task.method_name not in _METHODS:
                raise TagserveError(
                    "unsupported", f"A task's method_name must be one of {listing(_METHODS)}."
                )
            field, write = _METHODS[task.method_name]
            for first in reply.results[:1]:  # one version answers them all
                task.model_spec.version.CopyFrom(first.model_spec.version)
            spec, result = await self._examples(task.model_spec, message.input, call, write)
            reply.results.add(model_spec=spec, **{field: result})
        return reply

    async def _metadata(self, message: Message, call: Call) -> Message:
        request = service.request_for(message.model_spec, None)
        if set(message.metadata_field) != {"signature_def"}:
            raise TagserveError("bad_request", "metadata_field must be `signature_def`, and nothing else.")
        spec, signatures = service.metadata(self._dispatcher, request)
        packed = {"type_url": _SIGNATURES_TYPE, "value": signatures.SerializeToString()}
        return messages.GetModelMetadataResponse(model_spec=spec, metadata={"signature_def": packed})

    async def _status(self, message: Message, call: Call) -> Message:
        return service.status(self._dispatcher.table, service.request_for(message.model_spec, None))

    async def _reload(self, message: Message, call: Call) -> Message:
        self._core.check_may_control(call.key)
        try:
            configs = read_configs(message.config)
        except LoadError as error:
            raise TagserveError("bad_request", error.message) from None
        await self._core.supervisor.control(Change(configs))
        return messages.ReloadConfigResponse(status={})

    async def _examples(
        self, spec: Message, given: Message, call: Call, write: Callable[[Result, int], Any]
    ) -> tuple[Message, Any]:
        def joined() -> list[bytes]:
            listed = given.example_list_with_context
            self._dispatcher.limits.check_body(len(listed.context) * len(listed.examples))
            return read_examples(given)

        request, examples = (
            service.request_for(spec, call.timeout),
            await offload_if_large(16 * call.size, joined),
        )
        result = await self._run(
            request, lambda each: feed_examples(examples, each.signature), call, 16 * call.size
        )
        return service.answering_spec(result), await offload_if_large(
            16 * reply_size(result), write, result, len(examples)
        )

    async def _run(
        self, request: Request, read: Callable[[Endpoint], Tensors], call: Call, work: float
    ) -> Result:
        with service.worded_as_there(request), self._dispatcher.receive(request.tag) as receipt:
            receipt.add(call.size)
            return await service.run(self._dispatcher, request, receipt, read, work)


def _check_filter(wanted: list[str], endpoint: Endpoint) -> None:
    outputs = endpoint.signature.outputs
    if unknown := [name[:200] for name in wanted if name not in outputs]:
        message = (
            f"output tensor alias not found in signature: {listing(unknown)}. It has: {listing(outputs)}."
        )
        raise TagserveError("bad_request", message)
    if len(set(wanted)) < len(wanted):
        raise TagserveError("bad_request", "duplicate output tensor alias in output_filter. Name each once.")


def _classifications(result: Result, count: int) -> Message:
    reply = messages.ClassificationResult()
    for row in service.classes_of(result, count):
        classes = [{"label": label.decode(errors="replace"), "score": float(score)} for label, score in row]
        reply.classifications.add(classes=classes)
    return reply


def _regressions(result: Result, count: int) -> Message:
    values = service.regressions_of(result, count).tolist()
    return messages.RegressionResult(regressions=[{"value": value} for value in values])


_METHODS = {
    "tensorflow/serving/classify": ("classification_result", _classifications),
    "tensorflow/serving/regress": ("regression_result", _regressions),
}
