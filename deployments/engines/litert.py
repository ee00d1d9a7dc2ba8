"""LiteRT: the reference engine for TFLite files, on the CPU."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Settings
from deployments.contract.signature import Signature, Tensors
from deployments.contract.tensors import divisible_rows, in_parts, join_outputs
from deployments.engines.base import CoreUse, Engine, Executor, by_its_words
from deployments.machine.devices import Device
from deployments.snapshots.snapshot import Candidate, Snapshot

TFLITE_FILE = "model.tflite"


class LiteRtEngine(Engine):
    name = "litert"
    title = "LiteRT"
    process_bytes = 200 * 2**20

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        return manifest.reference_engine == self.name and not on_gpu

    def why_no_card(self, manifest: Manifest) -> str | None:
        return "TFLite models run on the CPU, and take no GPU share."

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        model = (snapshot.model_folder / TFLITE_FILE).read_bytes()
        signatures = {name: each.signature for name, each in snapshot.manifest.endpoints.items()}
        return LiteRtExecutor(model, signatures, device.cores)


class LiteRtExecutor(Executor):
    """Runs a TFLite model. An interpreter runs one call at a time, so each call takes a spare one."""

    def __init__(self, model: bytes, signatures: dict[str, Signature], cores: int) -> None:
        self._model = model
        self._signatures = signatures
        self._cores = CoreUse(cores)
        self._pool = ThreadPoolExecutor(cores, "litert")
        self._spare: dict[int, SimpleQueue[Any]] = defaultdict(SimpleQueue)
        """Idle interpreters, by their number of threads."""

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        called = self._signatures[signature]
        # Row by row, since an interpreter plans its memory again for each new shape.
        parts = in_parts(inputs, 1) if divisible_rows(inputs, called) else [inputs]
        with self._cores.computing(len(parts)) as quiet:
            call = partial(self._call, called, self._cores.cores if quiet else 1)
            return join_outputs(parts, list(self._pool.map(call, parts)), called)

    def _call(self, signature: Signature, threads: int, inputs: Tensors) -> Tensors:
        try:
            interpreter = self._spare[threads].get_nowait()
        except Empty:
            interpreter = new_interpreter(self._model, num_threads=threads)
        outputs = invoke(interpreter, signature, inputs)
        self._spare[threads].put(interpreter)  # not after a failure, which may leave it half resized
        return outputs


def new_interpreter(model: bytes, **options: Any) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=model, **options)
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter: Any, signature: Signature, inputs: Tensors) -> Tensors:
    try:
        if signature.subgraph:
            feeds = {name: np.asarray(array, order="C") for name, array in inputs.items()}
            outputs = interpreter.get_signature_runner(signature.key)(**feeds)
            return {name: np.asarray(outputs[name]) for name in signature.outputs}
        return _invoke_first_graph(interpreter, signature, inputs)
    except (RuntimeError, ValueError) as error:
        raise by_its_words(error) from None


def _invoke_first_graph(interpreter: Any, signature: Signature, inputs: Tensors) -> Tensors:
    """Runs the graph that needs no signature in the file. Ours lists its ports in the interpreter's order."""
    pairs = list(zip(signature.inputs, interpreter.get_input_details(), strict=True))
    for name, port in pairs:
        if inputs[name].shape != tuple(port["shape"]):
            interpreter.resize_tensor_input(port["index"], inputs[name].shape)
    interpreter.allocate_tensors()
    for name, port in pairs:
        interpreter.set_tensor(port["index"], np.asarray(inputs[name], order="C"))
    interpreter.reset_all_variables()  # or an LSTM would start where the last caller's image left it
    interpreter.invoke()
    ports = zip(signature.outputs, interpreter.get_output_details(), strict=True)
    return {name: np.asarray(interpreter.get_tensor(port["index"])) for name, port in ports}
