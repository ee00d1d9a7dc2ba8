"""The options and replies of tagserve's own API, over HTTP and TCP alike."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError, listing, suggestion
from deployments.contract.request import Prediction, Result
from deployments.router.json_writer import array_json, list_json, to_json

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
    """As arguments of `Request`. Whether any other name is one of the model's inputs shows in dispatch."""
    options: dict[str, Any] = {"others": {name: given[name] for name in given if name not in _OPTIONS}}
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


def write_result(result: Result) -> bytes:
    """One image's failure is its request's."""
    if len(result.predictions) == 1 and isinstance(result.predictions[0], TagserveError):
        raise result.predictions[0]
    return to_json(result.about | {"predictions": list_json(map(_plain, result.predictions))})


def _plain(prediction: Prediction | TagserveError) -> dict[str, Any]:
    if isinstance(prediction, TagserveError):
        return prediction.to_dict()
    outputs = prediction.get("outputs")
    if not isinstance(outputs, dict):
        return prediction
    arrays = {name: array_json(each) for name, each in outputs.items() if isinstance(each, np.ndarray)}
    return prediction | {"outputs": outputs | arrays}
