"""OpenVINO: the fast engine on a CPU. Running it needs no TensorFlow."""

import math
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Precision, Settings
from deployments.contract.signature import Tensors
from deployments.engines.base import NEEDS_INT8_EXTRA, Engine, Executor, Unsuitable, form_name
from deployments.engines.compare import probe_batch
from deployments.engines.litert import LiteRtEngine
from deployments.engines.onnx_runtime import OnnxRuntimeEngine
from deployments.engines.tensorflow import TensorFlowEngine
from deployments.engines.timing import seconds_a_call
from deployments.machine.devices import Device
from deployments.machine.switches import is_on
from deployments.snapshots.snapshot import Candidate, Snapshot

# Below this much work, a call costs more in handing over than a second core saves.
_WORTH_A_CALL_SECONDS = 0.002
_MOST_ROWS_PER_CALL = 64
_READS_MODELS_OF = (TensorFlowEngine.name, LiteRtEngine.name, OnnxRuntimeEngine.name)


class OpenVinoEngine(Engine):
    name = "openvino"
    title = "OpenVINO"
    process_bytes = 250 * 2**20
    falls_back = False

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        return manifest.reference_engine in _READS_MODELS_OF and not on_gpu

    def build(self, snapshot: Snapshot, device: Device, folder: Path) -> list[Candidate]:
        manifest = snapshot.manifest
        if manifest.why_unverifiable:
            raise Unsuitable(manifest.why_unverifiable)
        if snapshot.settings.engine == "auto" and not any(
            each.recipe for each in manifest.endpoints.values()
        ):
            raise Unsuitable("the model takes no images, and its tensors may not have the declared shapes")
        specs = (spec for each in manifest.endpoints.values() for spec in each.signature.inputs.values())
        if any(spec.dtype == "string" for spec in specs):
            raise Unsuitable("the model takes strings")
        from deployments.engines.openvino import conversion, executor

        for name in manifest.endpoints:
            model = conversion.convert(snapshot.model_folder, manifest, name)
            executor.ov.save_model(model, executor.model_file(folder, manifest, name), compress_to_fp16=False)
        whole = executor.OpenVinoExecutor(folder, manifest, 1, "full", _MOST_ROWS_PER_CALL)
        rows = _rows_per_call(whole, snapshot)
        candidates = [Candidate(engine=self.name, title=self.title, options={"rows_per_call": rows})]
        if rows == 1 and is_on("winograd"):
            with suppress(Exception):  # LLVM may not load here, and OpenVINO's own convolutions still serve
                from deployments.engines.openvino.winograd.rewrite import suits_winograd

                path = executor.model_file(folder, manifest, manifest.default_signature)
                if suits_winograd(executor.read_model(path, manifest.default.signature.batchable)):
                    title = f"{self.title} with Winograd convolutions"
                    candidates.append(Candidate(engine=self.name, title=title, options={"winograd": True}))
        return candidates

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        from deployments.engines.openvino.executor import OpenVinoExecutor

        manifest = snapshot.manifest
        return OpenVinoExecutor(folder, manifest, device.cores, candidate.precision, **candidate.options)

    def lower(
        self,
        snapshot: Snapshot,
        device: Device,
        exact: Candidate,
        precision: Precision,
        folder: Path,
        photos: Callable[[], list[Tensors]] = list,
    ) -> Candidate:
        from deployments.engines.openvino import conversion, executor

        if precision == "int8":
            if not find_spec("nncf"):
                raise Unsuitable(NEEDS_INT8_EXTRA)
            manifest, name = snapshot.manifest, snapshot.manifest.default_signature
            model = executor.read_model(executor.model_file(folder, manifest, name), one_row=False)
            path = executor.model_file(folder, manifest, name, precision)
            executor.ov.save_model(conversion.quantize(model, photos()), path, compress_to_fp16=False)
        elif not executor.has_bfloat16():
            return super().lower(snapshot, device, exact, precision, folder)
        title = f"{self.title} with {form_name(precision, on_gpu=False)}"
        options = {"rows_per_call": exact.options.get("rows_per_call", 1)}
        return Candidate(engine=self.name, title=title, precision=precision, options=options)


def _rows_per_call(executor: Executor, snapshot: Snapshot) -> int:
    """Returns how many rows are worth a call. `executor` has one core, and runs them in one call."""
    name, rows = snapshot.manifest.default_signature, 1
    for _ in range(2):  # again, since a lone row's time is mostly the call's own
        inputs = probe_batch(snapshot, rows)
        seconds = min(seconds_a_call(executor, name, inputs, Device(1)) for _ in range(3))
        fed = rows if snapshot.manifest.default.signature.batchable else 1
        if (rows := min(_MOST_ROWS_PER_CALL, math.ceil(fed * _WORTH_A_CALL_SECONDS / seconds))) == 1:
            break
    return rows
