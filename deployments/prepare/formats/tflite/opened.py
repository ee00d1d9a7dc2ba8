"""Checks a TFLite file, and opens it for probing."""

import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from deployments.contract.errors import LoadError, listing
from deployments.contract.signature import Signature, Tensors, TensorSpec
from deployments.engines.litert import TFLITE_FILE, invoke, new_interpreter
from deployments.machine.libraries import first_line
from deployments.prepare.formats.base import Converted, Fetch, ModelFacts, OpenModel, damaged
from deployments.prepare.formats.flow import FlowFacts, Op
from deployments.prepare.formats.tflite.metadata import read_metadata

_OPS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_ACTIVATIONS = {
    number: name for name, number in vars(schema.ActivationFunctionType).items() if name.isupper()
}
_DETECTION_OP = "TFLite_Detection_PostProcess"
_DETECTION_OUTPUTS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")


def convert(path: Path, out: Path) -> Converted:
    data = path.read_bytes()
    try:
        model = schema.ModelT.InitFromPackedBuf(data)
        used = {op.name for op in _ops(model)}
        packed = [
            model.buffers[each.buffer].data
            for each in model.metadata or ()
            if each.name == b"TFLITE_METADATA"
        ]
    except Exception as error:  # a flatbuffer is read unchecked, so damage shows as any error
        raise damaged(path, error) from None
    if foreign := sorted(used - {*_OPS.values(), *_ACTIVATIONS.values(), _DETECTION_OP}):
        raise LoadError(
            f"{path.name} needs the operators {listing(foreign, 5)}, which LiteRT lacks. Serve the file "
            "that it was converted from, or one that was made for a CPU with only built-in operators."
        )
    out.mkdir()
    path.rename(out / TFLITE_FILE)
    converted = Converted("TFLite", None)
    if len(model.signatureDefs or ()) > 1:
        converted.warnings.append(f"Only the first of the signatures in {path.name} is served.")
    try:
        if packed:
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
        model = schema.ModelT.InitFromPackedBuf(self._data)
        self._ops, self._names = list(_ops(model)), _tensor_names(model)
        public = _public_names(model, self._ops, self._names)
        inputs, outputs = (
            {public[port["index"]]: _spec(port, self._names[port["index"]]) for port in ports}
            for ports in (interpreter.get_input_details(), interpreter.get_output_details())
        )
        self.signatures = {"serving_default": Signature(inputs=inputs, outputs=outputs)}

    def run(self, signature: Signature, inputs: Tensors) -> Tensors:
        # After a failure an interpreter may be left half resized.
        interpreter, self._interpreter = self._interpreter or new_interpreter(self._data), None
        outputs = invoke(interpreter, signature, inputs)
        self._interpreter = interpreter
        return outputs

    def facts(self, signature: Signature) -> ModelFacts:
        return _TfliteFacts(self._ops, signature, self._data, self._names)


class _TfliteFacts(FlowFacts):
    def __init__(self, ops: list[Op], signature: Signature, data: bytes, names: list[str]) -> None:
        super().__init__(ops, signature)
        self._data, self._names = data, names
        used = {op.name for op in ops}
        self.has_state = "ASSIGN_VARIABLE" in used
        self.is_quantized = "QUANTIZE" in used or any(spec.quantization for spec in signature.inputs.values())
        self.classes_skip_background = _DETECTION_OP in used
        self.layer_names = names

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
        port = self._interpreter.get_tensor_details()[self._names.index(tensor)]
        values, (step, zero) = self._interpreter.get_tensor(port["index"]), port["quantization"]
        return np.asarray((values.astype(np.float32) - zero) * step if step else values)

    @cached_property
    def _interpreter(self) -> Any:
        return new_interpreter(self._data, experimental_preserve_all_tensors=True)


def _tensor_names(model: Any) -> list[str]:
    """Returns a distinct name for each tensor, since the file's own names may repeat."""
    names: dict[str, None] = {}
    for number, tensor in enumerate(model.subgraphs[0].tensors):
        name = (tensor.name or b"").decode(errors="replace")
        names[name if name and name not in names else f"{name}#{number}"] = None
    return list(names)


def _ops(model: Any) -> Iterator[Op]:
    names = _tensor_names(model)
    for operator in model.subgraphs[0].operators or ():
        code = model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        op = code.customCode.decode() if code.customCode else _OPS.get(number, f"number {number}")
        inputs, outputs = (
            [names[at] for at in side if at >= 0] for side in (operator.inputs, operator.outputs)
        )
        activation = getattr(operator.builtinOptions, "fusedActivationFunction", 0)
        yield Op(_ACTIVATIONS[activation] if activation else op, inputs, outputs)


def _public_names(model: Any, ops: list[Op], names: list[str]) -> list[str]:
    """Returns each tensor's name as the model's signature or its detection operator has it."""
    public = list(names)
    for signature in [each for each in model.signatureDefs or () if each.subgraphIndex == 0][:1]:
        for port in (*(signature.inputs or ()), *(signature.outputs or ())):
            public[port.tensorIndex] = port.name.decode()
    for op in (op for op in ops if op.name == _DETECTION_OP):
        for tensor, name in zip(op.outputs, _DETECTION_OUTPUTS, strict=True):
            public[names.index(tensor)] = name
    return public


def _spec(port: dict[str, Any], name: str) -> TensorSpec:
    if np.dtype(port["dtype"]).kind not in "biuf":
        message = f"The model's {name!r} holds strings, and only numbers are served from TFLite files."
        raise LoadError(f"{message} Serve the file that it was converted from.")
    return TensorSpec(
        dtype=np.dtype(port["dtype"]).name,
        shape=tuple(int(side) if side > 0 else None for side in port["shape_signature"]),
        graph_name=name,
        quantization=port["quantization"] if port["quantization"][0] else None,
    )
