"""Imports the engines' libraries, late and with the precautions that each needs."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deployments.machine import hardware


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Without this, every session gets the first session's number of threads.
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
    if "avx" in (flags := hardware.cpu_flags()):
        # With only AVX2, TensorFlow's oneDNN has no fast convolution, and takes minutes for an image.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1" if "avx512f" in flags else "0")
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
    text = re.sub(r"\x1b\[\d+m|\{\{.*?\}\}|\[\[.*?\]\]", "", str(getattr(error, "message", error)))
    lines = [
        line.strip()
        for line in text.splitlines()
        if line.strip() and not re.match(r"\s*(Exception (from|encountered)|File |in user code)", line)
    ]
    gist = without_folders(lines[0]) if lines else type(error).__name__
    return (gist[:most] + "..." if len(gist) > most else gist).rstrip(".:") + "."
