"""JSON replies, with arrays written straight from their memory."""

import base64
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response

from deployments.contract.errors import HTTP_STATUS, TagserveError

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, _unusual, _OPTIONS)


def json_reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_reply(error: TagserveError, body: Any = None) -> Response:
    status = HTTP_STATUS[error.code]
    headers = {"retry-after": "1"} if error.code in ("overloaded", "not_ready") else None
    return json_reply(body or error.to_dict(), status, headers)


def _unusual(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        whole = value.flags.c_contiguous or value.dtype.kind not in "biuf"
        if value.ndim == 0 and value.dtype.kind == "f":
            return value[()]
        return value.tolist() if whole else np.ascontiguousarray(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}
    raise TypeError(type(value).__name__)
