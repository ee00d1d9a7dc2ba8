"""Puts every HTTP route into one ASGI app."""

import logging

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions
from deployments.router.dispatch import Dispatcher
from deployments.router.http import docs
from deployments.router.http.native import NativeApi
from deployments.router.http.replies import error_reply

logger = logging.getLogger(__name__)


def build_app(dispatcher: Dispatcher, options: ServerOptions) -> Starlette:
    return Starlette(
        routes=[*NativeApi(dispatcher, options).routes, *docs.ROUTES],
        exception_handlers=dict.fromkeys(
            (TagserveError, HTTPException, ClientDisconnect, Exception), _failed
        ),
    )


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        message = f"There is no {request.method} {request.url.path[:200]}. See /docs for the routes."
        reply = error_reply(TagserveError(code, message))
        reply.headers.update(error.headers or {})
        return reply
    if not isinstance(error, TagserveError):
        logger.error("A request failed.", exc_info=error)
        error = TagserveError("internal", "The server failed on this request. Its log says why.")
    return error_reply(error)
