"""OpenVINO: the fast engine on a CPU. Running it needs no TensorFlow."""

import math
from contextlib import suppress
from pathlib import Path

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Precision, Settings
from deployments.contract.signature import Tensors
from deployments.engines.base import Engine, Executor, Unsuitable
from deployments.engines.compare import best_seconds
from deployments.engines.litert import LiteRtEngine
from deployments.engines.onnx_runtime import OnnxRuntimeEngine
from deployments.engines.tensorflow import TensorFlowEngine
from deployments.machine import libraries
from deployments.machine.devices import Device
from deployments.machine.switches import is_on
from deployments.snapshots.snapshot import Candidate, Snapshot

# Below this much work, a call costs more in handing over than a second core saves.
_WORTH_A_CALL_SECONDS = 0.002
_READS_MODELS_OF = (TensorFlowEngine.name, LiteRtEngine.name, OnnxRuntimeEngine.name)


class OpenVinoEngine(Engine):
    name = "openvino"
    title = "OpenVINO"
    process_bytes = 250 * 2**20
    falls_back = False

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        return manifest.reference_engine in _READS_MODELS_OF and not on_gpu

    def build(
        self, snapshot: Snapshot, device: Device, precision: Precision, folder: Path
    ) -> list[Candidate]:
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
        plain = Candidate(engine=self.name, title=self.title)
        if precision == "reduced" and executor.has_bfloat16():
            plain = Candidate(engine=self.name, title=f"{self.title} with bfloat16", precision=precision)
        (seconds,) = best_seconds([self.load(snapshot, device, plain, folder)], snapshot, rows=1, budget=0.3)
        rows = math.ceil(_WORTH_A_CALL_SECONDS / seconds)
        candidates = [plain.model_copy(update={"options": {"rows_per_call": rows}})]
        if plain.precision == "full" and rows == 1 and is_on("winograd"):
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

    def quantize(
        self, snapshot: Snapshot, exact: Candidate, inputs: list[Tensors], folder: Path
    ) -> Candidate:
        from deployments.engines.openvino import executor

        nncf, name = libraries.nncf(), snapshot.manifest.default_signature
        model = executor.read_model(executor.model_file(folder, snapshot.manifest, name), one_row=False)
        photos = nncf.Dataset([list(each.values()) for each in inputs])
        # Activations get ranges that are not centred on zero, which changes fewer answers.
        quantized = nncf.quantize(
            model, photos, preset=nncf.QuantizationPreset.MIXED, subset_size=len(inputs)
        )
        path = executor.model_file(folder, snapshot.manifest, name, "int8")
        executor.ov.save_model(quantized, path, compress_to_fp16=False)
        options = {"rows_per_call": exact.options.get("rows_per_call", 1)}
        return Candidate(engine=self.name, title=f"{self.title} with int8", precision="int8", options=options)
