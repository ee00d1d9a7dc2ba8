"""Variables that turn parts of tagserve off, or add parts to it, in every one of its processes."""

import os
from importlib import import_module
from typing import Any, Literal, get_args

from deployments.contract.errors import TagserveError, listing

Optimization = Literal[
    "winograd", "compiled-resize", "folded-graph", "cpu-slots", "head-start", "slow-controller", "ray-tuning"
]
OF_ENGINES: tuple[Optimization, ...] = ("folded-graph", "winograd")
"""These change what an engine runs, so each setting of them has its own choice of engine."""

_DISABLE, _PLUGINS = "TAGSERVE_DISABLE", "TAGSERVE_PLUGINS"


def disabled() -> list[str]:
    names = sorted(_words(_DISABLE))
    if unknown := [name for name in names if name not in get_args(Optimization)]:
        message = f"${_DISABLE} names {unknown[0]!r}. It takes any of: {listing(get_args(Optimization))}."
        raise TagserveError("bad_request", message)
    return names


def is_on(name: Optimization) -> bool:
    return name not in disabled()


def plugged_in(attribute: Literal["FORMATS", "ENGINES"]) -> list[Any]:
    """Returns the formats or engines that plugins add. This is for tests and experiments, and not public."""
    return [each for name in _words(_PLUGINS) for each in getattr(import_module(name), attribute, ())]


def variables() -> dict[str, str]:
    """Returns the switches' variables, to pass to replicas, which on a joined cluster do not inherit ours."""
    return {name: os.environ[name] for name in (_DISABLE, _PLUGINS) if name in os.environ}


def _words(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()
