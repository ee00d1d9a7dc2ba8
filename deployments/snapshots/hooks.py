"""The user's own Python module: custom layers, `preprocess` and `postprocess`."""

import copy
import importlib.util
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError, TagserveError
from deployments.machine.libraries import without_folders


@dataclass(frozen=True)
class Hooks:
    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, module: ModuleType | None) -> "Hooks":
        found = (getattr(module, name, None) for name in ("preprocess", "postprocess"))
        return cls(*(hook and guarded(hook) for hook in found))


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


def guarded(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's hook, so that its errors become ours and its results are never shared.

    If its first two results show that it reuses an object, its calls run one at a time and are copied.
    """
    lock, first_two = threading.Lock(), list[Any]()

    def call(*values: Any) -> Any:
        try:
            if len(first_two) == 2 and not _overlap(*first_two):
                return hook(*values)
            with lock:
                result = hook(*values)
                first_two[:] = [*first_two, result][:2]
                return copy.deepcopy(result)
        except (Exception, SystemExit) as error:
            file = getattr(getattr(hook, "__code__", None), "co_filename", "the module")
            raise TagserveError("model_error", f"{_describe(error, file)}.") from error

    return call


def _overlap(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one is other or any(map(_overlap, one.values(), other.values()))
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.may_share_memory(one, other))
    return isinstance(one, list) and one is other


def _describe(error: BaseException, file: str) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    line = frames[-1].lineno if frames else getattr(error, "lineno", None)
    where = Path(file).name + (f", line {line}" if line else "")
    cause = without_folders(str(getattr(error, "msg", error))).rstrip(".")
    return f"{where}: {type(error).__name__}: {cause}"
