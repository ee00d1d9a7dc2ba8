"""The pages that a browser loads. They hold no data, so they need no key."""

from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import yaml
from starlette.responses import RedirectResponse, Response

from deployments.router.http.replies import json_reply

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # The browser itself then refuses other hosts, and any script that found its way into a page.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}
_OURS = files(__package__ or "")


def _page(content: bytes, name: str) -> Response:
    return Response(content, headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


def _of_swagger(name: str) -> Response:
    return _page(_swagger_file(name), name)


@cache
def _swagger_file(name: str) -> bytes:
    return (files("fastapi_swagger.resources") / name).read_bytes()


@cache
def specification() -> dict[str, Any]:
    loaded: dict[str, Any] = yaml.safe_load((_OURS / "openapi.yaml").read_text("utf-8"))
    loaded["info"]["version"] = version("tagserve")
    return loaded


_CONSOLE = {
    f"/console/{file.name}": partial(_page, file.read_bytes(), file.name)
    for file in (_OURS / "console").iterdir()
    if file.name.rpartition(".")[2] in _TYPES
}

PAGES: dict[str, Callable[[], Response]] = {
    "/": _CONSOLE.pop("/console/index.html"),
    "/review": _CONSOLE.pop("/console/review.html"),
    "/docs": _CONSOLE.pop("/console/docs.html"),
    # Relative, as the pages' own links are, for a server behind a proxy's prefix.
    "/docs/": lambda: RedirectResponse("../docs"),
    "/console": lambda: RedirectResponse("./"),
    "/console/": lambda: RedirectResponse("../"),
    "/openapi.json": lambda: json_reply(specification()),
    **{f"/console/{name}": partial(_of_swagger, name) for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
    **_CONSOLE,
}
