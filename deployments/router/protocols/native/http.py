"""tagserve's own HTTP API: predictions, the state of the models, health and metrics."""

import asyncio
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from deployments.contract import npz
from deployments.contract.describe import describe_model
from deployments.contract.errors import TagserveError, listing
from deployments.contract.request import Request, Result
from deployments.contract.table import ModelEntry
from deployments.dispatch.offload import offload_if_large
from deployments.dispatch.parameters import parse_options
from deployments.dispatch.resolve import find_model
from deployments.monitoring.metrics import exposition
from deployments.router.core import Core
from deployments.router.http.exchange import read_body, while_connected
from deployments.router.http.pages import PAGES
from deployments.router.http.replies import JSON_TYPE, error_reply, json_reply
from deployments.router.protocols.native.bodies import parse_body
from deployments.router.protocols.native.captures import CapturesApi
from deployments.router.protocols.native.replies import write_result
from deployments.router.protocols.tensors import reply_size

_FIGURES_SECONDS = 2
_FORMATS = {"json": JSON_TYPE, "npy": npz.NPY_TYPE, "npz": npz.NPZ_TYPE}
_ACCEPTED = {media_type.encode(): name for name, media_type in _FORMATS.items()}


class NativeApi:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._dispatcher = core.dispatcher
        self._captures = CapturesApi(core)
        self._states = {
            "/models": self._models,
            "/healthz": self._alive,
            "/readyz": self._ready,
            "/metrics": self._metrics,
            "/monitoring/prometheus/metrics": self._metrics,  # where TensorFlow Serving has them
        }

    def needs_key(self, path: str) -> bool:
        return path not in ("/healthz", "/readyz") and path not in PAGES

    async def answer(self, http: HttpRequest, path: str) -> Response:
        group, _, tag = path[1:].partition("/")
        if group == "captures":
            reply = json_reply(await self._captures.review(http, path.removeprefix("/captures")))
            reply.headers["cache-control"] = "no-store"
            return reply
        by_tag = group in ("predict", "feedback", "models") and tag and "/" not in tag
        if not (by_tag or path in self._states or path in PAGES):
            raise TagserveError("not_found", f"There is no {path[:200]}. See /docs for the routes.")
        allowed = ("POST",) if group in ("predict", "feedback") else ("GET", "HEAD")
        if http.method not in allowed:
            reply = self.failure(TagserveError("method_not_allowed", f"{path[:200]} takes {allowed[0]}."))
            reply.headers["allow"] = ", ".join(allowed)
            return reply
        if group == "predict":
            return await self._predict(http, unquote(tag))
        if group == "feedback":
            return json_reply(await self._captures.feedback(http, unquote(tag)))
        if group == "models" and http.query_params.get("fresh") == "true":
            await while_connected(http, self._core.supervisor.catch_up())
        if by_tag:
            entry = find_model(self._dispatcher.table, unquote(tag))
            return json_reply(*await self._described({unquote(tag): entry}))
        return PAGES[path]() if path in PAGES else await self._states[path]()

    def failure(self, error: TagserveError) -> Response:
        return error_reply(error)

    async def _predict(self, http: HttpRequest, tag: str) -> Response:
        with self._dispatcher.receive(tag) as receipt:
            data = await read_body(http, receipt)
            headers = dict(http.scope["headers"])
            content_type = headers.get(b"content-type", b"").decode("latin-1")
            body = await offload_if_large(
                _work(data, content_type), parse_body, data, content_type, self._dispatcher.limits
            )
            given = body.options | dict(http.query_params) if http.scope["query_string"] else body.options
            form = str(given.pop("format", "")) or _ACCEPTED.get(headers.get(b"accept", b""), "json")
            if form not in _FORMATS:
                raise TagserveError("bad_request", f"format takes json, npy or npz, not {form[:100]!r}.")
            request = Request(tag, body.images, body.tensors, **(given and parse_options(given)))
            request.as_json = form == "json"
            request.raw |= not request.as_json
            result = await while_connected(http, self._dispatcher.dispatch(request, receipt))
        return Response(
            await offload_if_large(reply_size(result), _written, result, form), media_type=_FORMATS[form]
        )

    async def _models(self) -> Response:
        table = self._dispatcher.table
        models = await self._described(table.models)
        warnings = {"warnings": [table.problem]} if table.problem else {}
        return json_reply(
            {"models": models, "started": table.started, "dashboard": self._core.dashboard} | warnings
        )

    async def _described(self, models: dict[str, ModelEntry]) -> list[dict[str, Any]]:
        has_shadow = any(entry.shadow is not None for entry in models.values())
        routers = await self._core.supervisor.metrics() if has_shadow else {}
        tags = [tag for tag, entry in models.items() if entry.capture]
        kept = dict(zip(tags, await asyncio.gather(*map(self._capture_figures, tags)), strict=True))
        return [describe_model(tag, entry, routers.values(), kept.get(tag)) for tag, entry in models.items()]

    async def _capture_figures(self, tag: str) -> Any:
        with suppress(TagserveError, TimeoutError):  # the rest is worth having without them
            return await asyncio.wait_for(self._core.supervisor.captures(tag, "figures"), _FIGURES_SECONDS)

    async def _alive(self) -> Response:
        return json_reply({"alive": True})

    async def _ready(self) -> Response:
        table = self._dispatcher.table
        if table.ready:
            return json_reply({"ready": True})
        why = "No model is serving." if table.started else "Models are still loading."
        raise TagserveError("not_ready", f"{why} See /models.")

    async def _metrics(self) -> Response:
        text = await asyncio.to_thread(
            exposition, await self._core.supervisor.metrics(), self._dispatcher.table
        )
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _work(data: bytes, content_type: str) -> float:
    if data.startswith(b"PK"):
        return 1000 * len(data)  # as much as it may unpack to
    is_photo = data.startswith((b"\xff\xd8\xff", b"\x89PNG")) and not content_type.lower().startswith(
        "multipart/"
    )
    return 0 if is_photo else len(data)


def _written(result: Result, form: str) -> bytes:
    if form == "json":
        return write_result(result)
    outputs = result.outputs()
    if form == "npz":
        return npz.write_npz(outputs)
    if len(outputs) > 1:
        message = f"An .npy holds one array, but the outputs are {listing(outputs)}. Use format=npz."
        raise TagserveError("bad_request", message)
    return npz.write_npy(*outputs.values())
