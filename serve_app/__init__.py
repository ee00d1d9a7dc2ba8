"""Serve a folder of Keras and TensorFlow image models by tag.

What this module exports is tagserve's whole Python interface. Importing it loads neither Ray
nor TensorFlow.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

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
    """Imports a name on first use, so that each command pays only for what it needs."""
    for module, names in _HOMES.items():
        if name in names:
            # The client's own install has no server. Only a call fails, so `import *` and help() work.
            if module.startswith("serve_app.launch") and not find_spec("serve_app.launch"):
                return _needs_the_server
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _needs_the_server(*arguments: Any, **options: Any) -> NoReturn:
    message = "Only tagserve's client is installed. To serve models, uninstall tagserve-client"
    raise ImportError(f"{message}, and install all of tagserve with `pip install .` in its folder.")


def __dir__() -> list[str]:
    return __all__
