"""`/v2/...`"""

import re
import zlib
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from deployments.codecs.json_reader import read_object
from deployments.contract.errors import TagserveError
from deployments.contract.model_config import Change
from deployments.contract.request import Request, Result
from deployments.dispatch.offload import offload_if_large
from deployments.router.core import Core
from deployments.router.http.exchange import (
    check_may_control,
    read_body,
    read_small_body,
    timeout_of,
    while_connected,
)
from deployments.router.http.replies import JSON_TYPE, error_reply, json_reply
from deployments.router.protocols.open_inference import service
from deployments.router.protocols.open_inference.http_bodies import (
    JSON_LENGTH,
    Inference,
    read_inference,
    write_inference,
)
from deployments.router.protocols.open_inference.statistics import statistics
from deployments.router.protocols.tensors import reply_size

_MODEL = re.compile(r"(GET|POST) /v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/config|/stats|/infer|)")
_CONTROL = re.compile(r"POST /v2/repository/models/([^/]+)/(load|unload)")
_OTHER_EXTENSIONS = re.compile(r".*/(generate\w*|logging)|.*/(trace|\w+sharedmemory)/.*")
_STATUSES = {"overloaded": 503, "unknown_label": 400}
_WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
# Most clients accept compression unasked, and a small reply gains nothing from it.
_WORTH_COMPRESSING_BYTES = 256


class OpenInferenceRest:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._dispatcher = core.dispatcher

    def needs_key(self, path: str) -> bool:
        return path not in ("/v2/health/live", "/v2/health/ready")

    async def answer(self, http: HttpRequest, path: str) -> Response:
        route, table = f"{http.method} {path.rstrip('/')}", self._dispatcher.table
        if (found := _MODEL.fullmatch(route)) and (found[1] == "POST") == (found[4] == "/infer"):
            return await self._model(http, unquote(found[2]), found[3] or "", found[4])
        if found := _CONTROL.fullmatch(route):
            return await self._control(http, unquote(found[1]), found[2])
        match route:
            case "GET /v2":
                return json_reply(service.server_metadata())
            case "GET /v2/health/live":
                return json_reply({"live": True})
            case "GET /v2/health/ready":
                return _readiness({"ready": table.ready})
            case "POST /v2/repository/index":
                return json_reply(service.index(table, (await self._small_json(http)).get("ready") is True))
        code = "unsupported" if _OTHER_EXTENSIONS.fullmatch(route) else "not_found"
        raise TagserveError(code, f"There is no {route[:200]}. GET /v2 lists the extensions that there are.")

    def failure(self, error: TagserveError) -> Response:
        return error_reply(error, _STATUSES)

    async def _model(self, http: HttpRequest, name: str, version: str, action: str) -> Response:
        dispatcher = self._dispatcher
        if action == "/infer":
            return await self._infer(http, name, version)
        request = service.request_for(name, version, {}, None)
        if action == "/ready":
            return _readiness({"name": name, "ready": service.is_ready(dispatcher, request)})
        if action == "/stats":
            return json_reply(await statistics(self._core, request))
        # A model that is named stats keeps the address of its metadata.
        if (name, version, action) == ("stats", "", "") and name not in dispatcher.table.models:
            return json_reply(await statistics(self._core, Request("")))
        return json_reply((service.model_config if action else service.model_metadata)(dispatcher, request))

    async def _infer(self, http: HttpRequest, name: str, version: str) -> Response:
        dispatcher, json_length = self._dispatcher, http.headers.get(JSON_LENGTH)
        with dispatcher.receive(name) as receipt:
            data = await read_body(http, receipt)
            work = len(data) * (1 if json_length else 8)
            asked = await offload_if_large(work, read_inference, data, json_length, dispatcher.limits)
            request = service.request_for(name, version, asked.parameters, timeout_of(http))
            binary = [asked.binary if each.binary is None else each.binary for each in asked.outputs]
            request.as_json = not all(binary or [asked.binary])
            result = await while_connected(
                http, service.infer(dispatcher, request, receipt, asked.inputs, asked.outputs, work)
            )
        accepted = re.findall(
            r"\b(gzip|deflate)\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))", http.headers.get("accept-encoding", "")
        )
        return await offload_if_large(reply_size(result), _reply, result, asked, next(iter(accepted), None))

    async def _control(self, http: HttpRequest, name: str, action: str) -> Response:
        check_may_control(http, self._core)
        parameters = (await self._small_json(http)).get("parameters")
        if action == "load":
            await service.load(self._core, name, list(parameters) if isinstance(parameters, dict) else [])
        else:
            await self._core.supervisor.control(Change(unload=name))
        return json_reply({})

    async def _small_json(self, http: HttpRequest) -> dict[str, Any]:
        data = await read_small_body(http) or b"{}"
        return await offload_if_large(8 * len(data), read_object, data, self._dispatcher.limits)


def _readiness(verdict: dict[str, Any]) -> Response:
    """Clients look only at the status."""
    reply = json_reply(verdict)
    reply.status_code = 200 if verdict["ready"] else 400
    return reply


def _reply(result: Result, asked: Inference, encoding: str | None) -> Response:
    head, blobs = write_inference(result, asked)
    body, headers = b"".join([head, *blobs]), {JSON_LENGTH: str(len(head))} if blobs else {}
    if encoding and len(body) > _WORTH_COMPRESSING_BYTES:
        body = zlib.compress(body, 1, _WINDOW_BITS[encoding])
        headers["content-encoding"] = encoding
    return Response(body, 200, headers, "application/octet-stream" if blobs else JSON_TYPE)
