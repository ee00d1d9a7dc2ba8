"""OpenVINO: the fast engine on a CPU. Running it needs no TensorFlow."""

import math
import queue
import threading
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Manifest
from deployments.contract.signature import Signature, Tensors
from deployments.contract.tensors import join_rows, take_rows
from deployments.model.libraries import first_line, openvino

ov = openvino()

# Below this much work, a call costs more in handing over than a second core saves.
_WORTH_A_CALL_SECONDS = 0.002


def has_bfloat16() -> bool:
    return "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def model_file(folder: Path, manifest: Manifest, signature: str) -> Path:
    return folder / f"{sorted(manifest.endpoints).index(signature)}.xml"


class _Compiled:
    """One signature, compiled for a number of streams that share the cores between them."""

    def __init__(self, path: Path, signature: Signature, options: dict[str, Any]) -> None:
        core = ov.Core()
        # A mapped weights file that is rewritten or evicted would crash us or change answers.
        core.set_property({"ENABLE_MMAP": False})
        self._model = core.compile_model(core.read_model(path), "CPU", options)
        self._outputs = signature.outputs
        self._spare: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self, parts: list[Tensors]) -> Tensors:
        """Starts every part at once; each stream takes the next as it comes free."""
        calls = []
        for part in parts:
            try:
                call = self._spare.get_nowait()
            except queue.Empty:
                call = self._model.create_infer_request()
            calls.append(call)
            call.start_async([_shareable(part[name]) for name in sorted(part)], share_inputs=True)
        results = []
        for call in calls:
            call.wait()
            results.append(
                {
                    name: np.array(tensor.data, spec.numpy_dtype)
                    for (name, spec), tensor in zip(
                        sorted(self._outputs.items()), call.output_tensors, strict=True
                    )
                }
            )
            self._spare.put(call)
        return join_rows(results, self._outputs)


class OpenVinoEngine:
    """A lone row gets every core; under load each core runs rows of its own, which is faster."""

    def __init__(
        self, folder: Path, manifest: Manifest, cores: int, row_seconds: float, reduced: bool
    ) -> None:
        self._folder = folder
        self._manifest = manifest
        self._cores = cores
        self._rows_per_call = math.ceil(_WORTH_A_CALL_SECONDS / row_seconds)
        self._options = {
            # Left unsaid, recent CPUs would pick bfloat16.
            "INFERENCE_PRECISION_HINT": "bf16" if reduced else "f32",
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        self._compiled: dict[tuple[str, int], _Compiled] = {}
        self._lock = threading.Lock()
        self._running = 0

    def takes_pixels(self, signature: str) -> bool:
        return False

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        spec = self._manifest.endpoints[signature].signature
        parts = [inputs]
        if spec.batchable and not spec.constants:
            rows, step = len(next(iter(inputs.values()))), self._rows_per_call
            parts = [take_rows(inputs, start, start + step) for start in range(0, rows, step)]
        with self._lock:
            self._running += 1
            alone = self._running == len(parts) == self._rows_per_call == 1
        try:
            return self._compile(signature, 1 if alone else self._cores).run(parts)
        except RuntimeError as error:
            raise TagserveError("bad_tensor", f"The model failed: {first_line(error)}") from None
        finally:
            with self._lock:
                self._running -= 1

    def _compile(self, signature: str, streams: int) -> _Compiled:
        with self._lock:
            if (signature, streams) not in self._compiled:
                self._compiled[signature, streams] = _Compiled(
                    model_file(self._folder, self._manifest, signature),
                    self._manifest.endpoints[signature].signature,
                    self._options | {"NUM_STREAMS": streams},
                )
            return self._compiled[signature, streams]


def _shareable(array: np.ndarray) -> np.ndarray:
    return np.require(array, requirements=["C", "W", "A"])
