"""Imports the engines' libraries, late and with the precautions that each needs."""

import ctypes
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any

from deployments.machine import hardware

_CUDNN = "libcudnn.so.9"
# What ONNX Runtime's CUDA provider links to.
_CUDA_LIBRARIES = (
    "libcudart.so.12", "libcublasLt.so.12", "libcublas.so.12", "libcurand.so.10", "libcufft.so.11", _CUDNN,
)  # fmt: skip
_DECORATION = re.compile(
    r"\x1b\[\d+m|\{\{.*?\}\}|\[\[.*?\]\]"  # colours, and the names of nodes
    r"|\(\d+\) [A-Z_]+: "  # the code before each of a graph's root errors
    r"|\S+:\d+ [^(\n]*onnxruntime::[^(\n]*\(.*?\)( const)?( \[with .*?\])? "  # a C++ function's signature
    r"| ; GPU=.*"  # the machine's name
)
_HEADING = re.compile(r"Exception (from|encountered)|File |in user code|\d+ root error")


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Without this, every session gets the first session's number of threads.
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
    if "avx" in (flags := hardware.cpu_flags()):
        # With only AVX2, TensorFlow's oneDNN has no fast convolution, and takes minutes for an image.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1" if "avx512f" in flags else "0")
    # In float16, scores would keep three digits.
    os.environ.setdefault("TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_INFERLIST_REMOVE", "Softmax")
    os.environ.setdefault("TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_DENYLIST_ADD", "Softmax")
    import tensorflow

    return tensorflow


def openvino() -> Any:
    # OpenVINO reports usage when it is imported, unless this package can't be.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def nncf() -> Any:
    openvino()  # NNCF reports usage through the same package
    import nncf

    return nncf


def onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports usage, and stores an identifier
    import onnxruntime

    return onnxruntime


@cache
def onnxruntime_for_cards() -> Distribution | None:
    """Finds ONNX Runtime's CUDA build. It has a folder of its own, as both builds install the same files."""
    folders = [f"{sys.prefix}/onnxruntime-gpu", *sys.path]
    return next(iter(distributions(name="onnxruntime-gpu", path=folders)), None)


def prefer_onnxruntime_for_cards() -> None:
    """Makes `onnxruntime` import that build, and loads the CUDA libraries, which it can't find by itself."""
    if (build := onnxruntime_for_cards()) and (folder := str(build.locate_file(""))) not in sys.path:
        sys.path.insert(0, folder)
    for name in _CUDA_LIBRARIES:
        ctypes.CDLL(_cuda_library(name))


def has_cuda_libraries() -> bool:
    try:
        return bool(ctypes.CDLL(_cuda_library(_CUDNN)))
    except OSError:
        return False


def _cuda_library(name: str) -> str:
    """Returns the path of the `gpu` extra's library, or else the bare name, for the system to find."""
    return str(next(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/{name}"), name))


@contextmanager
def quietly() -> Iterator[None]:
    """Hides what TensorFlow's C++ writes to the terminal before it reads its own log level."""
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def without_folders(text: str) -> str:
    """Strips the folders from paths in an error's text, since callers must not learn the server's paths."""
    return re.sub(r"(?<![\w>])/(?:[\w.@+-]+/)+", "", text)


def first_line(error: BaseException, most: int = 400) -> str:
    """Returns the gist of a library's error, without the traces, paths and dumps around it."""
    text = _DECORATION.sub("", str(getattr(error, "message", error)))
    lines = [line for line in map(str.strip, text.splitlines()) if line and not _HEADING.match(line)]
    gist = without_folders(lines[0]) if lines else type(error).__name__
    return (gist[:most] + "..." if len(gist) > most else gist).rstrip(".:") + "."
