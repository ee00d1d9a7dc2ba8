"""Arrays of float32 for compiled code to work in."""

import ctypes
import threading

import numpy as np

from deployments.engines.openvino.winograd.tiling import CACHE_LINE

_threads = threading.local()


def scratch(size: int) -> int:
    """Returns the address of this thread's scratch array, which holds at least `size` floats."""
    if not hasattr(_threads, "scratch"):
        # Without this extra hold, Python drops an OpenVINO thread's locals after each call from it.
        ctypes.pythonapi.PyGILState_Ensure()
    if len(getattr(_threads, "scratch", ())) < size:
        _threads.scratch = aligned(size)
        _threads.address = _threads.scratch.ctypes.data
    return int(_threads.address)


def aligned(size: int) -> np.ndarray:
    array = np.zeros(size + CACHE_LINE, np.float32)
    start = -array.ctypes.data // array.itemsize % CACHE_LINE
    return array[start : start + size]
