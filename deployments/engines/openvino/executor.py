"""A model that OpenVINO has loaded."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Precision
from deployments.contract.signature import Signature, Tensors
from deployments.contract.tensors import divisible_rows, in_parts, join_outputs
from deployments.engines.base import Executor, by_its_words, core_use
from deployments.images.scale import to_input
from deployments.machine.libraries import openvino

ov = openvino()

# Our Winograd convolutions run on one thread, as fast as OpenVINO's own on this many.
_WINOGRAD_THREADS = 2


def has_bfloat16() -> bool:
    return "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def model_file(folder: Path, manifest: Manifest, signature: str, precision: Precision = "full") -> Path:
    return folder / f"{sorted(manifest.endpoints).index(signature)}{'-int8' * (precision == 'int8')}.xml"


def read_model(path: Path, one_row: bool) -> Any:
    core = ov.Core()
    # A mapped weights file that is rewritten or evicted would crash us or change answers.
    core.set_property({"ENABLE_MMAP": False})
    model = core.read_model(path)
    if one_row:
        with suppress(RuntimeError):  # it then stays as it was, which is a little slower
            model.reshape({at: [1, *port.partial_shape[1:]] for at, port in enumerate(model.inputs)})
    return model


class _Compiled:
    """One signature, compiled for a number of streams that share the cores between them."""

    def __init__(self, model: Any, signature: Signature, options: dict[str, Any]) -> None:
        self._model = ov.Core().compile_model(model, "CPU", options)
        self._signature = signature
        self._spare: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self, parts: list[Tensors], scaled: Callable[[Tensors], Tensors], cores: int) -> Tensors:
        """Runs the parts and joins their outputs. Each stream takes the next part as it comes free."""
        calls = [self._spare_call() for _ in parts]
        for call, part in zip(calls, parts, strict=True):
            inputs = _by_number(scaled(part))
            if len(parts) == 1 or cores == 1:  # on this thread, which saves two thread wake-ups
                call.infer(inputs, share_inputs=True, share_outputs=True)
            else:
                call.start_async(inputs, share_inputs=True)
        calls[-1].wait()  # the others end sooner, so this thread wakes once and not for each
        return join_outputs(parts, [self._finish(call) for call in calls], self._signature)

    def _spare_call(self) -> Any:
        try:
            return self._spare.get_nowait()
        except queue.Empty:
            return self._model.create_infer_request()

    def _finish(self, call: Any) -> Tensors:
        call.wait()
        named = zip(sorted(self._signature.outputs.items()), call.output_tensors, strict=True)
        outputs = {name: np.array(tensor.data, spec.numpy_dtype) for (name, spec), tensor in named}
        self._spare.put(call)
        return outputs


class OpenVinoExecutor(Executor):
    """Runs a model in OpenVINO. A lone row gets every core; under load each core runs its own rows."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        cores: int,
        precision: Precision,
        rows_per_call: int = 1,
        winograd: bool = False,
    ) -> None:
        self._folder = folder
        self._manifest = manifest
        self._cores = cores
        self._precision = precision
        self._core_use = core_use(cores)
        self._winograd = winograd
        self._rows_per_call = rows_per_call
        self._options = {
            # Without this hint, recent CPUs would pick bfloat16.
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "reduced" else "f32",
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        self._compiled: dict[tuple[str, int, bool], _Compiled] = {}
        self._models: dict[tuple[str, bool, bool], Any] = {}
        self._lock = threading.Lock()

    def takes_pixels(self, signature: str) -> bool:
        """Accepts pixels, so a batch is copied at a quarter of its size and small images scale together."""
        recipe = self._manifest.endpoints[signature].recipe
        return bool(recipe and recipe.feed == "pixels" and recipe.batch_axis)

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        endpoint = self._manifest.endpoints[signature]
        spec, recipe = endpoint.signature, endpoint.recipe
        parts, one_row = [inputs], False
        if divisible_rows(inputs, spec):
            parts, one_row = in_parts(inputs, self._rows_per_call), self._rows_per_call == 1

        def scaled(part: Tensors) -> Tensors:
            return part | {recipe.input: to_input(part[recipe.input], recipe)} if pixels and recipe else part

        try:
            with self._core_use.computing(len(parts)) as quiet:
                streams = 1 if quiet and self._rows_per_call == 1 else self._cores
                return self._compile(signature, streams, one_row).run(parts, scaled, self._cores)
        except RuntimeError as error:
            raise by_its_words(error) from None

    def exercise(self, run: Callable[[int], None], max_rows: int) -> None:
        super().exercise(run, max_rows)
        with self._core_use.computing(self._cores):
            run(1)

    def _compile(self, signature: str, streams: int, one_row: bool) -> _Compiled:
        with self._lock:
            if (key := (signature, streams, one_row)) not in self._compiled:
                winograd = self._winograd and self._cores <= _WINOGRAD_THREADS * streams
                model = self._read(signature, one_row, winograd)
                spec = self._manifest.endpoints[signature].signature
                self._compiled[key] = _Compiled(model, spec, self._options | {"NUM_STREAMS": streams})
            return self._compiled[key]

    def _read(self, signature: str, one_row: bool, winograd: bool) -> Any:
        """Reads a model only once, so that the forms compiled from it share their weights."""
        if (key := (signature, one_row, winograd)) not in self._models:
            model = read_model(model_file(self._folder, self._manifest, signature, self._precision), one_row)
            if winograd:
                from deployments.engines.openvino.winograd.rewrite import use_winograd

                use_winograd(model)
            self._models[key] = model
        return self._models[key]


def _by_number(inputs: Tensors) -> dict[int, np.ndarray]:
    """Numbers the inputs in the order of their names, as arrays that OpenVINO can read in place."""
    return dict(enumerate(np.require(inputs[name], requirements=["C", "W", "A"]) for name in sorted(inputs)))
