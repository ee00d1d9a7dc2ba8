"""JSON replies."""

from typing import Any

from starlette.responses import Response

from deployments.codecs.json_writer import to_json
from deployments.contract.errors import HTTP_STATUS, TagserveError

JSON_TYPE = "application/json"

_ERROR_HEADERS = {
    "overloaded": {"retry-after": "1"},
    "not_ready": {"retry-after": "1"},
    "unauthenticated": {"www-authenticate": "Bearer"},
}


def json_reply(value: Any) -> Response:
    return Response(to_json(value), media_type=JSON_TYPE)


def error_reply(error: TagserveError, statuses: dict[str, int] | None = None) -> Response:
    """Writes an error. With `statuses`, which another server's protocol changes, only its text is sent."""
    message = error.message.encode(errors="backslashreplace").decode()
    body = TagserveError(error.code, message).to_dict() if statuses is None else {"error": message}
    status = (statuses or {}).get(error.code) or HTTP_STATUS[error.code]
    return Response(to_json(body), status, _ERROR_HEADERS.get(error.code), JSON_TYPE)
