"""The user's own Python module: custom layers, `preprocess` and `postprocess`."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from deployments.contract.errors import LoadError, TagserveError
from deployments.machine.libraries import without_folders


@dataclass(frozen=True)
class Hooks:
    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, module: ModuleType | None) -> "Hooks":
        return cls(getattr(module, "preprocess", None), getattr(module, "postprocess", None))


def import_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"tagserve_user_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise LoadError(f"module: {path.name} is not a Python file. Name one that ends in .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise LoadError(f"{_describe(error, str(path))}. Fix the module.") from error
    return module


def call(hook: Callable[[Any], Any], value: Any) -> Any:
    try:
        return hook(value)
    except (Exception, SystemExit) as error:
        file = getattr(getattr(hook, "__code__", None), "co_filename", "the module")
        raise TagserveError("model_error", f"{_describe(error, file)}.") from error


def _describe(error: BaseException, file: str) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    line = frames[-1].lineno if frames else getattr(error, "lineno", None)
    where = Path(file).name + (f", line {line}" if line else "")
    cause = without_folders(str(getattr(error, "msg", error))).rstrip(".")
    return f"{where}: {type(error).__name__}: {cause}"
