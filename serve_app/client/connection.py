"""How a caller proves who it is, and whom it trusts."""

import os
import ssl
from collections.abc import Mapping

import httpx

from deployments.contract.access import API_KEY_VARIABLE
from deployments.contract.errors import TagserveError


def key_headers(api_key: str | None = None) -> dict[str, str]:
    in_environment = os.environ.get(API_KEY_VARIABLE, "").replace(",", " ").split()
    key = (api_key or next(iter(in_environment), "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise TagserveError("unauthenticated", "An API key holds only printable ASCII characters.")
    return {"authorization": f"Bearer {key}"} if key else {}


def checked_headers(headers: Mapping[str, str]) -> httpx.Headers:
    for name, value in headers.items():
        if not all(isinstance(each, str) and each.isascii() and each.isprintable() for each in (name, value)):
            raise TagserveError("bad_request", f"The header {name!r} takes only text in printable ASCII.")
    return httpx.Headers(headers)


def trusted(url: str, ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | bool:
    if not url.lower().startswith("https:"):  # loading the certificate store takes longer than most calls
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError as error:
        message = f"{ca_file} can't be read as a PEM certificate: {error.strerror}."
        raise TagserveError("bad_request", message) from None


def no_answer(url: str, error: Exception) -> TagserveError:
    cause = str(error).rstrip(".") or type(error).__name__
    message = f"No answer from {url}: {cause}. Check that `tagserve run` is running there."
    return TagserveError("unavailable", message)
