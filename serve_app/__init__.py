"""Serve a folder of Keras and TensorFlow image models by tag.

What this module exports is tagserve's whole Python interface. Importing it loads neither Ray
nor TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deployments.contract.errors import TagserveError
    from serve_app.client import AsyncClient, AsyncModel, Client, Model
    from serve_app.client.results import Box, ClassScore, Outputs, Prediction
    from serve_app.launch.graph import build
    from serve_app.launch.local import serve_models

__all__ = [
    "AsyncClient",
    "AsyncModel",
    "Box",
    "ClassScore",
    "Client",
    "Model",
    "Outputs",
    "Prediction",
    "TagserveError",
    "build",
    "serve_models",
]

_HOMES = {
    "deployments.contract.errors": ("TagserveError",),
    "serve_app.client": ("AsyncClient", "AsyncModel", "Client", "Model"),
    "serve_app.launch.graph": ("build",),
    "serve_app.launch.local": ("serve_models",),
    "serve_app.client.results": ("Box", "ClassScore", "Outputs", "Prediction"),
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that each command pays only for what it needs."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
