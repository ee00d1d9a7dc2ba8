"""Libraries that claim to be a Tesla T4, so that TensorFlow's own GPU code runs with no card.

TensorFlow lists the card, applies memory limits, optimises graphs and raises its real errors. Kernels do
nothing, and cuBLAS and cuDNN fail to start, so this shows nothing about answers or speed.

`$STUB_USED_MB` is what another program holds. `$STUB_NO_VMM` makes it a vGPU that can't map memory.
"""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

_INCLUDE = Path(find_spec("tensorflow").origin).parent / "include"
_HEADERS = ("third_party/gpus/cuda/include", "third_party/gpus/cuda/nvml/include")
_SUCCESS, _NOT_INITIALIZED, _NOT_SUPPORTED = 0, 1, 3
# By TensorFlow's name for each: its file, and what the functions return that we don't write out.
_LIBRARIES = {
    "cuda": ("libcuda.so.1", _SUCCESS),
    "cudart": ("libcudart.so.12", _SUCCESS),
    "nvml": ("libnvidia-ml.so.1", _NOT_SUPPORTED),
    "cublas": ("libcublas.so.12", _NOT_INITIALIZED),
    "cublasLt": ("libcublasLt.so.12", _NOT_INITIALIZED),
    "cudnn": ("libcudnn.so.9", _NOT_INITIALIZED),
    "cufft": ("libcufft.so.11", _NOT_INITIALIZED),
    "cusolver": ("libcusolver.so.11", _NOT_INITIALIZED),
    "cusparse": ("libcusparse.so.12", _NOT_INITIALIZED),
}


def build(folder):
    """Builds the libraries in `folder`, and returns the variables that lead a new process to them."""
    if not shutil.which("cc") or not (_INCLUDE / _HEADERS[0]).exists():
        pytest.skip("the stub driver needs a C compiler, and a TensorFlow that was built for CUDA")
    for name, (file, status) in _LIBRARIES.items():
        functions = set(re.findall(r'"(\w+)"', (_INCLUDE / f"xla/tsl/cuda/{name}.inc").read_text()))
        (defaults := folder / f"{name}.c").write_text(
            "".join(f"__attribute__((weak)) long {each}() {{ return {status}; }}\n" for each in functions)
        )
        sources = [defaults, *Path(__file__).parent.glob(f"{name}.c")]
        headers = [f"-I{_INCLUDE / each}" for each in _HEADERS]
        subprocess.run(["cc", "-shared", "-fPIC", *headers, *sources, "-o", folder / file], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0"}
