"""The one error type that reaches callers, and the HTTP status of each of its codes."""

import difflib
from collections.abc import Iterable

HTTP_STATUS = {
    "bad_request": 400,
    "bad_image": 400,
    "bad_tensor": 400,
    "unknown_signature": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "unknown_model": 404,
    "unknown_version": 404,
    "unknown_label": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "too_slow": 408,
    "unknown_preprocessing": 409,
    "too_large": 413,
    "overloaded": 429,
    "model_error": 500,
    "internal": 500,
    "unsupported": 501,
    "load_failed": 503,
    "not_ready": 503,
    "unavailable": 503,
    "deadline_exceeded": 504,
    "storage_full": 507,
}
# The same request may succeed later.
MAY_PASS = ("overloaded", "not_ready", "unavailable", "deadline_exceeded", "internal")


class TagserveError(Exception):
    """A failure with a stable `code` for programs and a `message` for people."""

    request_id = ""
    """Set by the Python clients, for a request that the server refused as a whole."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, dict[str, str]]:
        return {"error": {"code": self.code, "message": self.message}}


class LoadError(TagserveError):
    """A model's files or settings can't be served. The message gives the cause and next step."""

    def __init__(self, message: str) -> None:
        super().__init__("load_failed", message)
        self.args = (message,)  # what pickle passes back to this constructor


class NotYet(LoadError):
    """A version must wait for something that is on its way. The message says what."""


def cause_of(error: Exception) -> str:
    """Returns the cause of a file's or store's error, without its text, which may hold server paths."""
    return getattr(error, "strerror", None) or type(error).__name__


def listing(names: Iterable[object], most: int = 30) -> str:
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest or "none"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the nearest choice, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
