"""Checks an ONNX file, and opens it for probing."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from deployments.contract.errors import LoadError
from deployments.contract.signature import Signature, Tensors, TensorSpec
from deployments.contract.text_file import parse_structure
from deployments.engines.onnx_runtime import ONNX_FILE, OnnxExecutor
from deployments.machine.libraries import first_line
from deployments.prepare.formats.base import BatchNorm, Converted, ModelFacts, OpenModel, damaged
from deployments.prepare.formats.flow import FlowFacts, Op
from deployments.prepare.formats.onnx.outputs import choose_outputs, unzip_maps

# The CUDA 12 build of ONNX Runtime refuses a higher number, whatever is in the file.
_NEWEST_IR_VERSION = 13
_RENAMED_TYPES = {"float": "float32", "double": "float64"}
# What an ONNX file's own metadata may state of its image.
_STATED = {
    "Bgr8": {"color": "bgr"},
    "Rgb8": {"color": "rgb"},
    "NominalRange_0_255": {"scale": "0..255"},
    "Normalized_0_1": {"scale": "0..1"},
    "Normalized_1_1": {"scale": "-1..1"},
}


def convert(path: Path, outputs: list[str], out: Path) -> Converted:
    try:
        model = onnx.load(path, "protobuf")
    except DecodeError as error:
        raise damaged(path, error) from None
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        message = f"{path.name} keeps its weights in another file, which can't be read: {first_line(error)}"
        advice = "Put its weights beside it, all in one file whose name ends in .data."
        raise LoadError(f"{message} {advice}") from None
    names = unzip_maps(model.graph)
    dropped = choose_outputs(model.graph, outputs)
    model.ir_version = min(model.ir_version, _NEWEST_IR_VERSION)
    out.mkdir()
    onnx.save(model, out / ONNX_FILE)
    about = {each.key: each.value for each in model.metadata_props}
    stated = (_STATED.get(value, {}) for key, value in about.items() if key.startswith("Image."))
    return Converted(
        "ONNX",
        f"{model.producer_name} {model.producer_version}".strip() or None,
        # Where RapidOCR puts its alphabet.
        companions={"characters.txt": about["character"].encode()} if "character" in about else {},
        metadata=({"names": names} if names else {}) | {key: _literal(text) for key, text in about.items()},
        applied=("graph.outputs",),
        notes=[f"The output {name!r} holds strings, so it is left out." for name in dropped],
        recipe={key: value for each in stated for key, value in each.items()},
    )


def _literal(text: str) -> Any:
    """Reads a property, which is text even where its author gave a list or a map."""
    try:
        return parse_structure(text, "")
    except LoadError:
        return text


class OpenOnnx(OpenModel):
    def __init__(self, folder: Path) -> None:
        self._path = folder / ONNX_FILE
        try:
            self._executor = OnnxExecutor(self._path)
        except Exception as error:  # its errors have no common base
            raise LoadError(
                f"ONNX Runtime can't load the model: {first_line(error)} If the file is whole, "
                "export it again with standard operators and a released opset."
            ) from None
        session = self._executor.session
        signature = Signature(inputs=_specs(session.get_inputs()), outputs=_specs(session.get_outputs()))
        self.signatures = {"serving_default": signature}

    def run(self, signature: Signature, inputs: Tensors) -> Tensors:
        return self._executor.run("", inputs)

    def facts(self, signature: Signature) -> ModelFacts:
        return _OnnxFacts(onnx.load(self._path), signature)


def _specs(ports: list[Any]) -> dict[str, TensorSpec]:
    specs = {}
    for port in ports:
        dtype = port.type.removeprefix("tensor(").removesuffix(")")
        if "(" in dtype or dtype == "string":
            message = f"The model's {port.name!r} is a {port.type}, and only tensors of numbers are served"
            raise LoadError(f"{message} from ONNX files. Export it with its scores as a plain tensor.")
        shape = tuple(side if isinstance(side, int) and side > 0 else None for side in port.shape)
        specs[port.name] = TensorSpec(
            dtype=_RENAMED_TYPES.get(dtype, dtype), shape=shape, graph_name=port.name
        )
    return specs


class _OnnxFacts(FlowFacts):
    def __init__(self, model: Any, signature: Signature) -> None:
        nodes = model.graph.node
        super().__init__((Op(node.op_type, node.input, node.output) for node in nodes), signature)
        ops = {node.op_type for node in nodes}
        self._model = model
        self._executors: dict[str, OnnxExecutor] = {}
        self.is_quantized = any(op.startswith(("QLinear", "Quantize", "DynamicQuantize")) for op in ops)
        self.ranks_results = "TopK" in ops
        self.result_size_varies = bool(ops & {"NonMaxSuppression", "NonZero"})

    def fetch(self, tensor: str, inputs: Tensors) -> np.ndarray:
        if tensor not in self._executors:
            self._model.graph.ClearField("output")
            self._model.graph.output.add(name=tensor)
            self._executors[tensor] = OnnxExecutor(self._model.SerializeToString())
        return self._executors[tensor].run("", inputs)[tensor]

    def first_batch_norm(self, name: str) -> BatchNorm | None:
        graph = self._model.graph
        weights = {each.name: each for each in graph.initializer}
        for node in graph.node:
            if node.op_type == "BatchNormalization" and weights.keys() >= set(node.input[3:5]):
                mean, variance = (onnx.numpy_helper.to_array(weights[each]) for each in node.input[3:5])
                return BatchNorm(mean, variance, partial(self.fetch, node.input[0]))
        return None
