"""Checks a TFLite file, and opens it for probing."""

import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from deployments.contract.errors import LoadError
from deployments.contract.signature import Signature, Tensors, TensorSpec
from deployments.engines.litert import TFLITE_FILE, invoke, new_interpreter
from deployments.machine.libraries import first_line
from deployments.prepare.formats.base import Converted, Fetch, ModelFacts, OpenModel, damaged
from deployments.prepare.formats.flow import FlowFacts
from deployments.prepare.formats.tflite.graphs import Graph, graphs_of
from deployments.prepare.formats.tflite.metadata import read_metadata, read_packed
from deployments.prepare.formats.tflite.repair import repaired


def convert(path: Path, out: Path) -> Converted:
    data = path.read_bytes()
    try:
        model = schema.ModelT.InitFromPackedBuf(data)
        reasons = {name: graph.why_unserved() for name, graph in graphs_of(model).items()}
        packed = [
            model.buffers[each.buffer].data
            for each in model.metadata or ()
            if each.name == b"TFLITE_METADATA"
        ]
        mended = repaired(model)
    except LoadError:
        raise
    except Exception as error:  # a flatbuffer is read unchecked, so damage shows as any error
        raise damaged(path, error) from None
    if all(reasons.values()):
        raise LoadError(f"{path.name} can't be served. {next(iter(reasons.values()))}")
    out.mkdir()
    (out / TFLITE_FILE).write_bytes(mended or data)
    converted = Converted("TFLite", None, left_out={name: why for name, why in reasons.items() if why})
    try:
        converted.metadata = read_packed(data)
        if packed and "names" not in converted.metadata:  # or it would take that file for the labels
            converted.recipe, converted.companions = read_metadata(bytes(packed[0]), data)
    except LoadError as error:
        converted.warnings.append(f"{path.name}: {error} Copy it again.")
    return converted


class OpenTflite(OpenModel):
    def __init__(self, folder: Path) -> None:
        self._data = (folder / TFLITE_FILE).read_bytes()
        try:
            self._interpreter = interpreter = new_interpreter(self._data)
        except (ValueError, RuntimeError) as error:
            message = f"LiteRT can't load the model: {first_line(error)}"
            raise LoadError(f"{message} If the file is whole, convert it again.") from None
        self._graphs = graphs_of(schema.ModelT.InitFromPackedBuf(self._data))
        self.signatures = {
            name: _signature(interpreter, name, graph)
            for name, graph in self._graphs.items()
            if not graph.why_unserved()
        }

    def run(self, signature: Signature, inputs: Tensors) -> Tensors:
        # After a failure an interpreter may be left half resized.
        interpreter, self._interpreter = self._interpreter or new_interpreter(self._data), None
        outputs = invoke(interpreter, signature, inputs)
        self._interpreter = interpreter
        return outputs

    def facts(self, signature: Signature) -> ModelFacts:
        return _TfliteFacts(self._graphs[signature.key], signature, self._data)


class _TfliteFacts(FlowFacts):
    def __init__(self, graph: Graph, signature: Signature, data: bytes) -> None:
        super().__init__(graph.ops, signature)
        self._data, self._names = data, graph.names
        used = {op.name for op in graph.ops}
        self.has_state = "ASSIGN_VARIABLE" in used
        self.is_quantized = "QUANTIZE" in used or any(spec.quantization for spec in signature.inputs.values())
        self.detected_classes = graph.detected_classes
        self.layer_names = graph.names

    def plain_first_layer(self, name: str) -> Fetch | None:
        # The converter names a tensor after all the layers that it has folded into it.
        op = self.first_op(name)
        layers = " ".join([*op.inputs[1:], *op.outputs]) if op else ""
        is_plain = re.search(r"(?i)/(conv2d|convolution|matmul)\b", layers) and not re.search(
            "(?i)norm|_fold", layers
        )
        return partial(self.fetch, op.outputs[0]) if op and is_plain else None

    def fetch(self, tensor: str, inputs: Tensors) -> np.ndarray:
        invoke(self._interpreter, self._signature, inputs)
        graph = self._signature.subgraph
        port = self._interpreter.get_tensor_details(graph)[self._names.index(tensor)]
        values, (step, zero) = self._interpreter.get_tensor(port["index"], graph), port["quantization"]
        return np.asarray((values.astype(np.float32) - zero) * step if step else values)

    @cached_property
    def _interpreter(self) -> Any:
        return new_interpreter(self._data, experimental_preserve_all_tensors=True)


def _signature(interpreter: Any, name: str, graph: Graph) -> Signature:
    if graph.index:
        runner = interpreter.get_signature_runner(name)
        sides = [runner.get_input_details(), runner.get_output_details()]
    else:
        public, ports = (
            graph.public_names(),
            (interpreter.get_input_details(), interpreter.get_output_details()),
        )
        sides = [{public[port["index"]]: port for port in side} for side in ports]
    inputs, outputs = (
        {key: _spec(port, graph.names[port["index"]]) for key, port in side.items()} for side in sides
    )
    return Signature(inputs=inputs, outputs=outputs, subgraph=graph.index, key=name)


def _spec(port: dict[str, Any], name: str) -> TensorSpec:
    return TensorSpec(
        dtype=np.dtype(port["dtype"]).name,
        shape=tuple(int(side) if side > 0 else None for side in port["shape_signature"]),
        graph_name=name,
        quantization=port["quantization"] if port["quantization"][0] else None,
    )
