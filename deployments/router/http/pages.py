"""The pages that a browser loads. They hold no data, so they need no key."""

from collections.abc import Callable

from starlette.responses import HTMLResponse, Response

from deployments.router.http import docs
from deployments.router.http.replies import json_reply

PAGES: dict[str, Callable[[], Response]] = {
    "/docs": lambda: HTMLResponse(docs.page()),
    "/openapi.json": lambda: json_reply(docs.specification()),
}
