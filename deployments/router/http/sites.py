"""Keeps other machines, and other people's web pages, from using a server that has no key."""

import re
import socket
from functools import lru_cache

from deployments.contract.access import is_loopback
from deployments.contract.errors import TagserveError

_OTHER_CURES = "with an API key, or with --anonymous."


@lru_cache(maxsize=64)  # nearly every request has the same values
def refuse_other_sites(
    client: str | None, host: bytes | None, origin: bytes | None, allowed: tuple[str, ...]
) -> None:
    """Takes a request's address, its Host and Origin headers, and the origins of --cors-origin.

    A page that points its own name at this machine shows in Host. Any other page shows in Origin.
    """
    if client and not is_loopback(client):  # Serve can give an app a route on its proxy after the start
        message = "This server has no API key, so it answers only its own machine."
        raise TagserveError("forbidden", f"{message} Start it {_OTHER_CURES}")
    address, page = ((each or b"").decode("latin-1").lower() for each in (host, origin))
    if address and not (_is_this_machine(name := _name(address)) or name in map(_name, allowed)):
        raise TagserveError(
            "forbidden",
            f"This server has no API key, so it answers to localhost, but not to {name[:100]!r}. To use "
            f"that name, start it with --cors-origin http://{address[:100]}, {_OTHER_CURES}",
        )
    if page and page not in (f"http://{address}", f"https://{address}", *allowed):
        raise TagserveError(
            "forbidden",
            f"This server has no API key, so pages of {page[:100]!r} may not call it. To allow them, "
            f"start it with --cors-origin {page[:100]}, {_OTHER_CURES}",
        )


def _name(address: str) -> str:
    """Leaves out the scheme and the port, which a tunnel may change."""
    return re.sub(r"^[a-z][a-z0-9+.-]*://|:\d*$", "", address).strip("[]").removesuffix(".")


def _is_this_machine(name: str) -> bool:
    own = ("0.0.0.0", "::", socket.gethostname().lower())
    return is_loopback(name) or name.endswith(".localhost") or name in own
