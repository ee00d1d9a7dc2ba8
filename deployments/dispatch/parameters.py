"""Reads the named parameters of a request, such as `top_k`, from a query or a form."""

from collections.abc import Callable, Iterable
from typing import Any

from deployments.contract.errors import TagserveError, listing, suggestion

_SWITCH = {"true": True, "1": True, "": True, "false": False, "0": False}
_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "top_k": (int, "a whole number"),
    "version": (int, "a whole number"),
    "version_label": (str, "text"),
    "signature": (str, "text"),
    "raw": (lambda text: _SWITCH[text.lower()], "true or false"),
    "preview": (lambda text: "all" if text == "all" else _SWITCH[text.lower()], "true, false or all"),
    "timeout": (float, "a number of seconds"),
}


def parse_options(given: dict[str, Any]) -> dict[str, Any]:
    """Turns parameters into arguments of `Request`. Unknown names are taken as extra inputs."""
    options: dict[str, Any] = {"extra_inputs": {name: given[name] for name in given if name not in _OPTIONS}}
    for name in (name for name in given if name in _OPTIONS):
        (parse, expected), text = _OPTIONS[name], str(given[name])
        try:
            options[name] = parse(text)
        except (ValueError, KeyError):
            raise TagserveError("bad_request", f"{name} takes {expected}, not {text[:100]!r}.") from None
    return options


def unknown_parameter(name: str, inputs: Iterable[str]) -> TagserveError:
    known = [*_OPTIONS, *inputs]
    advice = suggestion(name[:100], known) or f" Known: {listing(known)}."
    return TagserveError("bad_request", f"There is no parameter {name[:100]!r}.{advice}")
