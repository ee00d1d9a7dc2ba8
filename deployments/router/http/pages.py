"""The pages that a browser loads. They hold no data, so they need no key."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files

from starlette.responses import RedirectResponse, Response

from deployments.router.http import docs
from deployments.router.http.replies import json_reply

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # The browser itself then refuses other hosts, and any script that found its way into a page.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


def _page(content: str | bytes, name: str) -> Response:
    return Response(content, headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


_CONSOLE = {
    f"/console/{file.name}": partial(_page, file.read_bytes(), file.name)
    for file in (files(__package__ or "") / "console").iterdir()
    if file.name.rpartition(".")[2] in _TYPES
}

PAGES: dict[str, Callable[[], Response]] = {
    "/": _CONSOLE.pop("/console/index.html"),
    "/review": _CONSOLE.pop("/console/review.html"),
    "/docs": lambda: _page(docs.page(), "html"),
    # Relative, as the pages' own links are, for a server behind a proxy's prefix.
    "/docs/": lambda: RedirectResponse("../docs"),
    "/console": lambda: RedirectResponse("./"),
    "/console/": lambda: RedirectResponse("../"),
    "/openapi.json": lambda: json_reply(docs.specification()),
    **_CONSOLE,
}
