"""tagserve's own HTTP API: predictions, the state of the models, and health."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from deployments.contract import npz
from deployments.contract.describe import describe_model
from deployments.contract.errors import TagserveError, listing, suggestion
from deployments.contract.options import ServerOptions
from deployments.contract.request import Request, Result
from deployments.contract.signature import Tensors
from deployments.router.dispatch import Dispatcher
from deployments.router.http.bodies import parse_body
from deployments.router.http.exchange import read_body, sized, while_connected
from deployments.router.http.replies import json_reply
from deployments.router.resolve import find_model

_SWITCH = {"true": True, "1": True, "": True, "false": False, "0": False}
_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "top_k": (int, "a whole number"),
    "version": (int, "a whole number"),
    "version_label": (str, "text"),
    "signature": (str, "text"),
    "raw": (lambda text: _SWITCH[text.lower()], "true or false"),
    "timeout": (float, "a number of seconds"),
    "format": ({name: name for name in ("json", "npy", "npz")}.__getitem__, "json, npy or npz"),
}
_ACCEPTED = {npz.NPY_TYPE: "npy", npz.NPZ_TYPE: "npz"}


class NativeApi:
    def __init__(self, dispatcher: Dispatcher, options: ServerOptions) -> None:
        self._dispatcher = dispatcher
        self._max_bytes = options.max_body_mb * 2**20
        self.routes = [
            Route("/predict/{tag}", self._predict, methods=["POST"]),
            Route("/models", self._models),
            Route("/models/{tag}", self._model),
            Route("/healthz", self._alive),
            Route("/readyz", self._ready),
        ]

    async def _predict(self, http: HttpRequest) -> Response:
        start = time.monotonic()
        data = await read_body(http, self._max_bytes)
        tag = http.path_params["tag"]
        find_model(self._dispatcher.table, tag)
        content_type = http.headers.get("content-type", "")
        is_image = data[:3] == b"\xff\xd8\xff"  # which needs no parsing, however large
        body = await sized(0 if is_image else len(data), parse_body, data, content_type, self._max_bytes)
        options = _parse_options(body.options | dict(http.query_params))
        form = options.pop("format", None) or _ACCEPTED.get(http.headers.get("accept", ""), "json")
        request = Request(tag, body.images, body.tensors, **options)
        request.raw |= form != "json"
        read = time.monotonic() - start

        result = await while_connected(http, self._dispatcher.dispatch(request))
        failures = [each for each in result.predictions if isinstance(each, TagserveError)]
        # An array has no place for an error, and one image's failure is the request's.
        if failures and (form != "json" or len(result.predictions) == 1):
            raise failures[0]
        seconds = {"read": read, **result.seconds, "total": time.monotonic() - start}
        timing = ", ".join(f"{stage};dur={value * 1000:.2f}" for stage, value in seconds.items())
        headers = {
            "server-timing": f"{timing}, batch;desc={result.batch_rows}",
            "tagserve-version": str(result.version),
        }
        if form == "json":
            return json_reply(_as_json(result), headers=headers)
        outputs = result.outputs if request.tensors is not None else _stacked(result)
        if form == "npz":
            return Response(npz.write_npz(outputs), 200, headers, npz.NPZ_TYPE)
        if len(outputs) > 1:
            message = f"An .npy holds one array, but the outputs are {listing(outputs)}. Use format=npz."
            raise TagserveError("bad_request", message)
        return Response(npz.write_npy(*outputs.values()), 200, headers, npz.NPY_TYPE)

    async def _models(self, http: HttpRequest) -> Response:
        table = self._dispatcher.table
        models = [describe_model(tag, entry) for tag, entry in table.models.items()]
        return json_reply({"models": models} | ({"warnings": [table.problem]} if table.problem else {}))

    async def _model(self, http: HttpRequest) -> Response:
        tag = http.path_params["tag"]
        return json_reply(describe_model(tag, find_model(self._dispatcher.table, tag)))

    async def _alive(self, http: HttpRequest) -> Response:
        return json_reply({"alive": True})

    async def _ready(self, http: HttpRequest) -> Response:
        table = self._dispatcher.table
        if table.ready:
            return json_reply({"ready": True})
        why = "No model is serving." if table.started else table.problem or "Models are still loading."
        raise TagserveError("not_ready", f"{why} See /models.")


def _parse_options(given: dict[str, str]) -> dict[str, Any]:
    options = {}
    for name, text in given.items():
        if name not in _OPTIONS:
            advice = suggestion(name[:100], _OPTIONS) or f" Known: {listing(_OPTIONS)}."
            raise TagserveError("bad_request", f"There is no parameter {name[:100]!r}.{advice}")
        parse, expected = _OPTIONS[name]
        try:
            options[name] = parse(text)
        except (ValueError, KeyError):
            raise TagserveError("bad_request", f"{name} takes {expected}, not {text[:100]!r}.") from None
    return options


def _as_json(result: Result) -> dict[str, Any]:
    predictions = [each.to_dict() if isinstance(each, TagserveError) else each for each in result.predictions]
    reply = {"model": result.tag, "version": result.version, "predictions": predictions}
    return reply | {"warnings": result.warnings} if result.warnings else reply


def _stacked(result: Result) -> Tensors:
    rows = [each["outputs"] for each in result.predictions if isinstance(each, dict)]
    try:
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    except ValueError:
        message = "These images' outputs differ in shape, so they fit no one array."
        raise TagserveError("bad_request", f"{message} Send them one at a time, or ask for JSON.") from None
