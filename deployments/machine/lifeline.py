"""Ties a child process to its parent, even to one that is killed outright."""

import os
import sys
import threading
from collections.abc import Callable


def on_parent_exit(action: Callable[[], object]) -> None:
    """Calls `action` when the parent ends, which closes our standard input. The parent never writes to it."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        action()

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def python_command(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """Returns a command and an environment that run one of our modules with this process's import path."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return [sys.executable, "-P", "-m", module, *arguments], environment
