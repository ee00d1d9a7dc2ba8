"""`GRPCInferenceService`."""

import math
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.model_config import Change
from deployments.contract.protos import Message
from deployments.contract.protos import open_inference as messages
from deployments.contract.request import Request, Result
from deployments.dispatch.offload import offload_if_large
from deployments.router.core import Core
from deployments.router.listeners.grpc import Call, Method
from deployments.router.protocols.open_inference import service
from deployments.router.protocols.open_inference.service import Input, RequestedOutput, parameter
from deployments.router.protocols.open_inference.statistics import statistics
from deployments.router.protocols.open_inference.tensors import datatype_of, from_bytes, to_bytes
from deployments.router.protocols.tensors import reply_size

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


class OpenInferenceGrpc:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._dispatcher = core.dispatcher
        methods = {
            "ServerLive": Method(messages.Empty, self._live, needs_key=False),
            "ServerReady": Method(messages.Empty, self._ready, needs_key=False),
            "ServerMetadata": Method(messages.Empty, self._server_metadata),
            "ModelReady": Method(messages.ModelRequest, self._model_ready),
            "ModelMetadata": Method(messages.ModelRequest, self._model_metadata),
            "ModelConfig": Method(messages.ModelRequest, self._model_config),
            "ModelStatistics": Method(messages.ModelRequest, self._statistics),
            "ModelInfer": Method(messages.InferRequest, self._infer),
            "ModelStreamInfer": Method(messages.InferRequest, self._infer, in_stream=_in_stream),
            "RepositoryIndex": Method(messages.IndexRequest, self._index),
            "RepositoryModelLoad": Method(messages.RepositoryRequest, self._load),
            "RepositoryModelUnload": Method(messages.RepositoryRequest, self._unload),
        }
        self.methods = {f"/inference.GRPCInferenceService/{name}": each for name, each in methods.items()}

    async def _live(self, message: Message, call: Call) -> Message:
        return messages.ReadyResponse(ready=True)

    async def _ready(self, message: Message, call: Call) -> Message:
        return messages.ReadyResponse(ready=self._dispatcher.table.ready)

    async def _server_metadata(self, message: Message, call: Call) -> Message:
        return messages.ServerMetadata(**service.server_metadata())

    async def _model_ready(self, message: Message, call: Call) -> Message:
        return messages.ReadyResponse(ready=service.is_ready(self._dispatcher, _about(message)))

    async def _model_metadata(self, message: Message, call: Call) -> Message:
        return messages.ModelMetadata(**service.model_metadata(self._dispatcher, _about(message)))

    async def _model_config(self, message: Message, call: Call) -> Message:
        return messages.ModelConfigResponse(config=service.model_config(self._dispatcher, _about(message)))

    async def _statistics(self, message: Message, call: Call) -> Message:
        return messages.StatisticsResponse(**await statistics(self._core, _about(message)))

    async def _infer(self, message: Message, call: Call) -> Message:
        with self._dispatcher.receive(message.model_name) as receipt:
            receipt.add(call.size)
            request = service.request_for(
                message.model_name, message.model_version, _parameters(message), call.timeout
            )
            outputs = await offload_if_large(len(message.outputs) * 256, _outputs, message)
            result = await service.infer(
                self._dispatcher, request, receipt, lambda _: _inputs(message), outputs, call.size
            )
        return await offload_if_large(reply_size(result), _reply, result, outputs, message.id)

    async def _index(self, message: Message, call: Call) -> Message:
        return messages.IndexResponse(models=service.index(self._dispatcher.table, message.ready))

    async def _load(self, message: Message, call: Call) -> Message:
        self._core.check_may_control(call.key)
        await service.load(self._core, message.model_name, list(message.parameters))
        return messages.Empty()

    async def _unload(self, message: Message, call: Call) -> Message:
        self._core.check_may_control(call.key)
        await self._core.supervisor.control(Change(unload=message.model_name))
        return messages.Empty()


def _about(message: Message) -> Request:
    return service.request_for(message.name, message.version, {}, None)


def _parameters(holder: Message) -> dict[str, Any]:
    return {
        name: getattr(each, each.WhichOneof("choice") or "bool_param")
        for name, each in holder.parameters.items()
    }


def _inputs(message: Message) -> list[Input]:
    raw = list(message.raw_input_contents)
    for tensor in message.inputs:
        service.refuse_shared_memory(_parameters(tensor))
    if raw and (
        len(raw) != len(message.inputs) or any(each.contents.ListFields() for each in message.inputs)
    ):
        text = "raw_input_contents needs one entry for each input, and none of them may have contents."
        raise TagserveError("bad_request", text)
    return [_input(tensor, raw[at] if raw else None) for at, tensor in enumerate(message.inputs)]


def _input(tensor: Message, raw: bytes | None) -> Input:
    def read(dtype: np.dtype[Any]) -> np.ndarray:
        if raw is not None:
            return from_bytes(tensor.name, raw, dtype, math.prod(tensor.shape))
        if tensor.datatype not in _CONTENTS:
            raise TagserveError("bad_tensor", f"{tensor.datatype} can be sent only in raw_input_contents.")
        values = getattr(tensor.contents, _CONTENTS[tensor.datatype])
        try:
            return np.fromiter(values, dtype, len(values))
        except OverflowError:
            raise TagserveError(
                "bad_tensor", f"{tensor.name!r} has values that don't fit in its type."
            ) from None

    return Input(tensor.name, tensor.datatype, list(tensor.shape), read)


def _outputs(message: Message) -> list[RequestedOutput]:
    return [
        RequestedOutput(each.name, parameter(_parameters(each), "classification", int) or 0)
        for each in message.outputs
    ]


def _reply(result: Result, asked: list[RequestedOutput], request_id: str) -> Message:
    """Always raw: tritonclient ignores typed contents."""
    reply = messages.InferResponse(model_name=result.tag, model_version=str(result.version), id=request_id)
    for name, array in service.chosen_outputs(result, asked).items():
        reply.outputs.add(name=name, datatype=datatype_of(array.dtype.name), shape=array.shape)
        reply.raw_output_contents.append(to_bytes(array))
    return reply


def _in_stream(outcome: Message | TagserveError, request: Message | None) -> Message:
    if isinstance(outcome, TagserveError):
        about = {} if request is None else {"id": request.id}
        return messages.StreamResponse(error_message=outcome.message, infer_response=about)
    return messages.StreamResponse(infer_response=outcome)
