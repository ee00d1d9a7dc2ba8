"""Reads the server's keys and certificate, where it is launched."""

import os
from pathlib import Path

from deployments.contract.access import API_KEY_VARIABLE, Access, Tls, digest, is_loopback
from deployments.contract.errors import TagserveError, cause_of
from deployments.contract.options import ServerOptions
from deployments.contract.text_file import decode_text
from deployments.machine.sockets import tls_context

_ADMIN_KEY_VARIABLE = "TAGSERVE_ADMIN_KEY"


def read_access(options: ServerOptions) -> Access:
    api_keys = read_keys(options.api_key_file, API_KEY_VARIABLE)
    admin_keys = read_keys(options.admin_key_file, _ADMIN_KEY_VARIABLE)
    if set(api_keys) & set(admin_keys):
        raise TagserveError("bad_request", "An admin key is also an API key. Give each kind keys of its own.")
    if api_keys and options.allow_model_control and not admin_keys:
        message = (
            f"With API keys, model control needs an admin key: --admin-key-file or ${_ADMIN_KEY_VARIABLE}."
        )
        raise TagserveError("bad_request", message)
    if api_keys and options.anonymous:
        message = "--anonymous lets callers in with no key, but an API key is set. Remove one of the two."
        raise TagserveError("bad_request", message)
    tls = (
        Tls(_read(options.tls_cert), _read(options.tls_key)) if options.tls_cert and options.tls_key else None
    )
    tls_context(tls)  # so that a wrong pair is refused now, and not by a router
    access = Access(_digests(api_keys), _digests(admin_keys), tls, options.anonymous)
    access.check_listener(options.host, f"--host {options.host}", "leave --host out")
    return access


def read_keys(file: str | None, variable: str) -> list[str]:
    """Reads the keys in the file and the variable. Raises if either is named but holds no key."""
    found = {
        f"${variable}, key {number}": key
        for number, key in enumerate(os.environ.get(variable, "").replace(",", " ").split(), 1)
    }
    if variable in os.environ and not found:
        raise TagserveError("bad_request", f"${variable} is set but empty. Give it a key, or unset it.")
    if file:
        lines = enumerate(map(str.strip, decode_text(_read(file), file).split("\n")), 1)
        in_file = {
            f"{file}, line {number}": line for number, line in lines if line and not line.startswith("#")
        }
        if not in_file:
            raise TagserveError("bad_request", f"{file} holds no key. Write one on each line.")
        found |= in_file
    for place, key in found.items():
        if not (key.isascii() and key.isprintable()) or " " in key:
            raise TagserveError("bad_request", f"{place}: a key is printable ASCII, with no spaces.")
    return list(found.values())


def exposure(options: ServerOptions, access: Access) -> str | None:
    """Returns a warning if strangers may reach the server."""
    if is_loopback(options.host):
        return None
    if not access.api_keys:
        may = "use, load and unload" if options.allow_model_control and not access.admin_keys else "use"
        return f"With --anonymous, anyone who can reach {options.host} can {may} these models."
    return (
        None if access.tls else "API keys will cross the network unencrypted. Add --tls-cert and --tls-key."
    )


def _digests(keys: list[str]) -> tuple[bytes, ...]:
    return tuple(digest(key.encode()) for key in keys)


def _read(file: str) -> bytes:
    try:
        return Path(file).expanduser().read_bytes()
    except OSError as error:
        raise TagserveError("bad_request", f"{file} can't be read: {cause_of(error)}.") from None
