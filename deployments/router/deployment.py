"""The Serve deployment that takes requests: over its own listeners, Serve's proxy and handles."""

import asyncio
import contextvars
from contextlib import suppress
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from deployments import ray_private
from deployments.contract.errors import TagserveError
from deployments.contract.images import as_image
from deployments.contract.options import ServerOptions
from deployments.contract.replica import mark_reason
from deployments.contract.request import DEFAULT_TOP_K, Prediction, Request, Result
from deployments.contract.signature import Tensors
from deployments.contract.table import ROUTER_DEPLOYMENT
from deployments.contract.tensors import as_tensors
from deployments.router.dispatch import Dispatcher
from deployments.router.http.app import build_app
from deployments.router.links import ModelLinks, TableFollower
from deployments.router.listeners import HttpListener
from deployments.router.sockets import bind

_FIRST_TABLE_SECONDS = 60


class Router:
    """The methods without an underscore are the public interface of the handle."""

    async def __init__(self, options: ServerOptions, supervisor: Any) -> None:  # type: ignore[misc]
        ray_private.keep_replica_port_on_node_address()
        context = serve.get_replica_context()
        name = context.replica_id.unique_id
        models, follower = ModelLinks(name), TableFollower(name, supervisor)
        self._dispatcher = Dispatcher(options, models.send, follower.report_now)
        self._app = build_app(self._dispatcher, options)
        self._following = asyncio.create_task(
            follower.follow(self._dispatcher, models), context=contextvars.Context()
        )
        # A router that listened before it had the table would refuse what its siblings answer.
        with suppress(TimeoutError):
            await asyncio.wait_for(follower.has_table.wait(), _FIRST_TABLE_SECONDS)
        try:
            if not await asyncio.to_thread(_has_siblings, context.app_name):
                bind(options.host, options.http_port, shared=False).close()
            self._http = HttpListener(self._app, bind(options.host, options.http_port, shared=True))
        except TagserveError as error:
            raise RuntimeError(mark_reason(error.message)) from None

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def predict(
        self,
        tag: str,
        image: Any,
        *,
        top_k: int = DEFAULT_TOP_K,
        version: int | None = None,
        version_label: str | None = None,
        signature: str | None = None,
        raw: bool = False,
        timeout: float | None = None,
    ) -> Prediction:
        """Takes encoded bytes, a PIL image or uint8 RGB pixels."""
        request = Request(
            tag, [as_image(image)], None, version, version_label, signature, top_k, raw, timeout
        )
        result = await self._dispatcher.dispatch(request)
        if isinstance(result.predictions[0], TagserveError):
            raise result.predictions[0]
        return _plain(result)[0]

    async def predict_many(
        self,
        tag: str,
        images: list[Any],
        *,
        top_k: int = DEFAULT_TOP_K,
        version: int | None = None,
        version_label: str | None = None,
        signature: str | None = None,
        raw: bool = False,
        timeout: float | None = None,
    ) -> list[Prediction]:
        """A bad image has `{"error": {"code": ..., "message": ...}}` in its place."""
        if isinstance(images, bytes | str):
            raise TagserveError("bad_request", "predict_many takes a list. For one image, call predict.")
        each = [as_image(image) for image in images]
        request = Request(tag, each, None, version, version_label, signature, top_k, raw, timeout)
        return _plain(await self._dispatcher.dispatch(request))

    async def predict_tensors(
        self,
        tag: str,
        tensors: Any,
        *,
        version: int | None = None,
        version_label: str | None = None,
        signature: str | None = None,
        timeout: float | None = None,
    ) -> Tensors:
        """Takes arrays by name, or the only input's array, and feeds them untouched."""
        request = Request(tag, [], as_tensors(tensors), version, version_label, signature, 1, True, timeout)
        return (await self._dispatcher.dispatch(request)).outputs

    async def check_health(self) -> None:
        if self._following.done() or self._http.task.done():
            raise RuntimeError("A loop of the router has ended.")

    async def __del__(self) -> None:
        if hasattr(self, "_http"):
            await self._http.close()
        self._following.cancel()


def _plain(result: Result) -> list[Prediction]:
    about = {"model": result.tag, "version": result.version}
    about |= {"warnings": list(result.warnings)} if result.warnings else {}
    return [
        each.to_dict() if isinstance(each, TagserveError) else each | about for each in result.predictions
    ]


def _has_siblings(app: str) -> bool:
    states = serve.status().applications[app].deployments[ROUTER_DEPLOYMENT].replica_states
    return sum(states.values()) > 1
