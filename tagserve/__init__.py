"""The same names as `serve_app`, under the name that people expect."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from serve_app import *  # noqa: F403
else:
    from serve_app import __all__, __dir__, __getattr__  # noqa: F401
