"""ONNX Runtime: the reference engine for ONNX files. Its CUDA build, if installed, runs them on a card."""

import threading
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Manifest
from deployments.contract.settings import Settings
from deployments.contract.signature import Tensors
from deployments.engines.base import INSTALL_CUDA, Engine, Executor, by_its_words
from deployments.machine.devices import Device
from deployments.machine.libraries import (
    first_line,
    onnxruntime,
    onnxruntime_for_cards,
    prefer_onnxruntime_for_cards,
)
from deployments.snapshots.snapshot import Candidate, Snapshot

ONNX_FILE = "model.onnx"

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_INSTALL = "as docs/gpus-and-clusters.md says"


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"
    title = "ONNX Runtime"
    process_bytes = 250 * 2**20

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        needs_cpu = settings.precision == "int8" or self.why_no_card(manifest)
        return manifest.reference_engine == self.name and not (on_gpu and needs_cpu)

    def why_no_card(self, manifest: Manifest) -> str | None:
        if manifest.quantized:
            return "Quantized ONNX models run on the CPU, since their answers on a card can't be checked."
        if not onnxruntime_for_cards():
            return f"ONNX models run on the CPU, unless you install onnxruntime-gpu {_INSTALL}."
        return None

    def claim(self, device: Device) -> str | None:
        try:
            prefer_onnxruntime_for_cards()
        except OSError as error:
            return f"ONNX Runtime lacks a library: {first_line(error)} {INSTALL_CUDA}"
        return None

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        return OnnxExecutor(snapshot.model_folder / ONNX_FILE, device)


class OnnxExecutor(Executor):
    def __init__(self, model: Path | bytes, device: Device | None = None) -> None:
        library, device = onnxruntime(), device or Device(1)
        options = library.SessionOptions()
        # Only its log says why the CUDA provider did not start.
        options.intra_op_num_threads, options.log_severity_level = device.cores, 3 if device.is_gpu else 4
        # With spinning, its idle threads would keep the cores from other models.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [(_CUDA, _cuda_options(device)), _CPU] if device.is_gpu else [_CPU]
        self.session: Any = library.InferenceSession(model, options, providers, enable_fallback=0)
        if device.is_gpu and _CUDA not in self.session.get_providers():  # even with no fallback
            raise LoadError(f"its CUDA provider did not start. Install its CUDA 12 build, {_INSTALL}.")
        self.tunes_each_shape = device.is_gpu
        self._outputs = [each.name for each in self.session.get_outputs()]
        # A card's share holds only one batch.
        self._one_batch: AbstractContextManager[object] = threading.Lock() if device.is_gpu else nullcontext()

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        try:
            with self._one_batch:
                return dict(zip(self._outputs, self.session.run(None, inputs), strict=True))
        except Exception as error:  # its errors have no common base
            raise by_its_words(error) from None


def _cuda_options(device: Device) -> dict[str, object]:
    assert device.memory_limit_mb
    return {
        "gpu_mem_limit": device.memory_limit_mb * 2**20,
        # By default it doubles its memory each time, and tries every algorithm in all that it can get.
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_algo_search": "HEURISTIC",
        "cudnn_conv_use_max_workspace": 0,
        "use_tf32": 0,
    }
