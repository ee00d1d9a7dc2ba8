"""Triton: usage: PORT. This module also holds the model that its Python backend loads."""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import installed, shared

_CONFIG = f"""
backend: "python"
max_batch_size: {shared.MAX_BATCH}
input {{ name: "image", data_type: TYPE_STRING, dims: 1 }}
output {{ name: "reply", data_type: TYPE_STRING, dims: 1 }}
dynamic_batching {{ max_queue_delay_microseconds: {shared.WAIT_MS * 1000} }}
instance_group {{ count: {shared.WORKERS}, kind: KIND_CPU }}
"""


class TritonPythonModel:
    def initialize(self, _: object) -> None:
        self._engine = shared.chosen_engine()

    def execute(self, requests: list[Any]) -> list[Any]:
        import triton_python_backend_utils as triton

        images = [triton.get_input_tensor_by_name(each, "image").as_numpy().item() for each in requests]
        replies = (np.array([[each]], object) for each in shared.answer(self._engine, images))
        return [triton.InferenceResponse([triton.Tensor("reply", each)]) for each in replies]


def main(port: str) -> None:
    package, folder = installed("Triton"), Path(tempfile.mkdtemp(dir=shared.FOLDER))
    triton = package / "pytriton/tritonserver"
    backend = shutil.copytree(triton / "backends/python", folder / "backends/python")
    stubs = triton / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", backend)
    (model := folder / "models/m/1").mkdir(parents=True)
    # Its Python heeds no PYTHONPATH.
    lines = f"import sys\nsys.path[:0] = {sys.path!r}\nfrom {__spec__.name} import TritonPythonModel\n"
    (model / "model.py").write_text(lines)
    (model.parent / "config.pbtxt").write_text(_CONFIG)
    libraries = [package / "nvidia_pytriton.libs", triton / "lib", sysconfig.get_config_var("LIBDIR")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
    flags = [f"--model-repository={folder}/models", f"--backend-directory={folder}/backends"]
    flags += [
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
    ]
    os.execv(triton / "bin/tritonserver", ["tritonserver", *flags, "--exit-timeout-secs=1"])


if __name__ == "__main__":
    main(*sys.argv[1:])
