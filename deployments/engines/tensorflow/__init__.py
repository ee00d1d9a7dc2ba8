"""TensorFlow: the reference engine for its own and Keras's formats, on the CPU or a card."""

from collections.abc import Callable
from pathlib import Path

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Precision, Settings
from deployments.contract.signature import Tensors
from deployments.engines.base import INSTALL_CUDA, Engine, Executor
from deployments.machine.devices import Device
from deployments.machine.libraries import tensorflow
from deployments.machine.switches import is_on
from deployments.snapshots.snapshot import Candidate, Snapshot

FOLDED = "folded"
"""The folder, in a snapshot's model files, of the graph with its batch norms folded, if it has any."""


class TensorFlowEngine(Engine):
    name = "tensorflow"
    title = "TensorFlow"
    process_bytes = 700 * 2**20
    xla = False

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        return manifest.reference_engine == TensorFlowEngine.name

    def claim(self, device: Device) -> str | None:
        if limit_memory("GPU", device.memory_limit_mb):
            return None
        return f"TensorFlow does not see the card. {INSTALL_CUDA}"

    def lower(
        self,
        snapshot: Snapshot,
        device: Device,
        exact: Candidate,
        precision: Precision,
        folder: Path,
        photos: Callable[[], list[Tensors]] = list,
    ) -> Candidate:
        if precision == "reduced" and device.is_gpu:
            return Candidate(engine=self.name, title=f"{self.title} with float16", precision=precision)
        return super().lower(snapshot, device, exact, precision, folder)

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        from deployments.engines.tensorflow.executor import TensorFlowExecutor

        folded = snapshot.model_folder / FOLDED
        graph = folded if folded.exists() and is_on("folded-graph") else snapshot.model_folder
        return TensorFlowExecutor(graph, snapshot.manifest, device, self.xla, candidate.precision)


class XlaEngine(TensorFlowEngine):
    """TensorFlow with XLA. Each new shape compiles slowly, so it serves only when the settings name it."""

    name = "xla"
    title = "XLA"
    process_bytes, card_process_bytes = 900 * 2**20, 1200 * 2**20
    xla = True

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        return settings.engine == self.name and super().runs(manifest, settings, on_gpu)


def limit_memory(kind: str, limit_mb: int | None) -> bool:
    """Caps the first device of this kind, whose memory TensorFlow would fill. Returns whether it exists."""
    config = tensorflow().config
    found = config.list_physical_devices(kind)
    if found:
        limit = config.LogicalDeviceConfiguration(memory_limit=limit_mb)
        config.set_logical_device_configuration(found[0], [limit])
        # Newer cards would otherwise round float32 products to 10 bits.
        config.experimental.enable_tensor_float_32_execution(False)
    return bool(found)
