"""ONNX Runtime: the reference engine for ONNX files, on the CPU."""

from pathlib import Path
from typing import Any

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Settings
from deployments.contract.signature import Tensors
from deployments.engines.base import Engine, Executor, by_its_words
from deployments.machine.devices import Device
from deployments.machine.libraries import onnxruntime
from deployments.snapshots.snapshot import Candidate, Snapshot

ONNX_FILE = "model.onnx"


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"
    title = "ONNX Runtime"
    process_bytes = 250 * 2**20

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        return manifest.reference_engine == self.name and not on_gpu

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        return OnnxExecutor(snapshot.model_folder / ONNX_FILE, device.cores)


class OnnxExecutor(Executor):
    def __init__(self, model: Path | bytes, cores: int = 1) -> None:
        library = onnxruntime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = cores, 4
        # With spinning, its idle threads would keep the cores from other models.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session: Any = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._outputs = [each.name for each in self.session.get_outputs()]

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        try:
            return dict(zip(self._outputs, self.session.run(None, inputs), strict=True))
        except Exception as error:  # its errors have no common base
            raise by_its_words(error) from None
