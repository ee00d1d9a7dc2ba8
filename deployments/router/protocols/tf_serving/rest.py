"""`/v1/models/...`"""

import re
from typing import Any
from urllib.parse import unquote

import numpy as np
from google.protobuf.json_format import MessageToDict
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from deployments.codecs.json_reader import read_object
from deployments.codecs.json_writer import array_json, to_json
from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.protos import Message
from deployments.contract.request import Request, Result
from deployments.contract.signature import Tensors
from deployments.contract.tensor_protos import feed_examples
from deployments.dispatch.offload import offload_if_large
from deployments.router.core import Core
from deployments.router.http.exchange import read_body, timeout_of, while_connected
from deployments.router.http.replies import JSON_TYPE, error_reply, json_reply
from deployments.router.protocols.tensors import reply_size
from deployments.router.protocols.tf_serving import service
from deployments.router.protocols.tf_serving.json_bodies import read_examples, read_inputs, write_outputs

_PATH = re.compile(
    r"(?i:/v1/models/)(?P<tag>[^/:]+)(?:(?i:/versions/)(?P<version>[0-9]+)|(?i:/labels/)(?P<label>[^/:]+))?"
    r"(?P<verb>:predict|:classify|:regress|/metadata|)"
)
_STATUSES = {"unknown_label": 400, "not_ready": 404, "load_failed": 404, "overloaded": 503}
# Outside its long lists of numbers, a byte of JSON takes far longer to read than a byte of a photo.
_JSON_WORK = 8


class TfServingRest:
    def __init__(self, core: Core) -> None:
        self._dispatcher = core.dispatcher

    def needs_key(self, path: str) -> bool:
        return True

    async def answer(self, http: HttpRequest, path: str) -> Response:
        found = _PATH.fullmatch(re.sub(r"%3[Aa](?=(predict|classify|regress)$)", ":", path))
        if not found or http.method != ("POST" if found["verb"].startswith(":") else "GET"):
            raise TagserveError(
                "bad_request",
                f"Malformed request: {http.method} {path[:200]}. Use GET /v1/models/NAME, "
                "GET /v1/models/NAME/metadata, or POST /v1/models/NAME:predict.",
            )
        digits = found["version"] and (found["version"].lstrip("0") or "0")
        if digits and (len(digits) > 19 or int(digits) >= 2**63):
            raise TagserveError("bad_request", "Failed to convert version: it does not fit in 64 bits.")
        request = Request(
            unquote(found["tag"]),
            version=int(digits) if digits else None,
            version_label=found["label"] and unquote(found["label"]),
            timeout=timeout_of(http),
            as_json=True,
        )
        if not found["verb"]:
            return json_reply(_plain(service.status(self._dispatcher.table, request)))
        if found["verb"] == "/metadata":
            spec, signatures = service.metadata(self._dispatcher, request)
            named = _plain(spec) | {"version": str(spec.version.value)}  # JSON drops its wrapper
            return json_reply({"model_spec": named, "metadata": {"signature_def": _plain(signatures)}})
        with service.worded_as_there(request):
            return Response(await self._post(http, request, found["verb"]), media_type=JSON_TYPE)

    def failure(self, error: TagserveError) -> Response:
        return error_reply(error, _STATUSES)

    async def _post(self, http: HttpRequest, request: Request, verb: str) -> bytes:
        with self._dispatcher.receive(request.tag) as receipt:
            data = await read_body(http, receipt)
            work = _JSON_WORK * len(data)
            body = await offload_if_large(work, read_object, data, self._dispatcher.limits)
            request.signature = body.get("signature_name", "")
            if not isinstance(request.signature, str):
                raise TagserveError("bad_request", "'signature_name' key must be a string value.")
            examples = [] if verb == ":predict" else await offload_if_large(work, read_examples, body)

            def read(endpoint: Endpoint) -> Tensors:
                return (
                    feed_examples(examples, endpoint.signature) if examples else read_inputs(body, endpoint)
                )

            result = await while_connected(http, service.run(self._dispatcher, request, receipt, read, work))
        return await offload_if_large(
            reply_size(result), _written, result, verb, "instances" in body, len(examples)
        )


def _written(result: Result, verb: str, in_rows: bool, examples: int) -> bytes:
    if verb == ":predict":
        return write_outputs(result.outputs(), in_rows)
    if verb == ":regress":
        return to_json({"results": array_json(service.regressions_of(result, examples), bare_nan=True)})
    rows = service.classes_of(result, examples)
    return to_json(
        {"results": [[(label, array_json(np.array(score), True)) for label, score in row] for row in rows]}
    )


def _plain(message: Message) -> Any:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
