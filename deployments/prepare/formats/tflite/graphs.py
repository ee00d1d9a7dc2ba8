"""The graphs of a TFLite file: one for each signature."""

from collections.abc import Iterator
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from deployments.contract.errors import listing
from deployments.prepare.formats.flow import Op

_OPS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_ACTIVATIONS = {
    number: name for name, number in vars(schema.ActivationFunctionType).items() if name.isupper()
}
_DETECTION_OP = "TFLite_Detection_PostProcess"
_DETECTION_OUTPUTS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")


class Graph:
    def __init__(self, model: Any, signature: Any = None) -> None:
        self.index: int = signature.subgraphIndex if signature else 0
        self._graph, self._signature = model.subgraphs[self.index], signature
        self.detected_classes: int | None = None
        """How many classes its detection operator has, if it has that operator."""
        self.names = self._tensor_names()
        self.ops = list(self._ops(model.operatorCodes))

    def _tensor_names(self) -> list[str]:
        """Returns a distinct name for each tensor, since the file's own names may repeat."""
        names: dict[str, None] = {}
        for number, tensor in enumerate(self._graph.tensors):
            name = (tensor.name or b"").decode(errors="replace")
            names[name if name and name not in names else f"{name}#{number}"] = None
        return list(names)

    def _ops(self, codes: list[Any]) -> Iterator[Op]:
        for operator in self._graph.operators or ():
            code = codes[operator.opcodeIndex]
            number = max(code.builtinCode, code.deprecatedBuiltinCode)
            op = code.customCode.decode() if code.customCode else _OPS.get(number, f"number {number}")
            if op == _DETECTION_OP:
                self.detected_classes = int(flexbuffers.Loads(bytes(operator.customOptions))["num_classes"])
            inputs, outputs = (
                [self.names[at] for at in side if at >= 0] for side in (operator.inputs, operator.outputs)
            )
            activation = getattr(operator.builtinOptions, "fusedActivationFunction", 0)
            yield Op(_ACTIVATIONS[activation] if activation else op, inputs, outputs)

    def public_names(self) -> list[str]:
        """Returns each tensor's name as the signature or the detection operator has it."""
        public = list(self.names)
        if signature := self._signature:
            for port in (*(signature.inputs or ()), *(signature.outputs or ())):
                public[port.tensorIndex] = port.name.decode()
        # A later graph is called through its signature, which knows only its own names.
        for op in (op for op in self.ops if op.name == _DETECTION_OP and not self.index):
            for tensor, name in zip(op.outputs, _DETECTION_OUTPUTS, strict=True):
                public[self.names.index(tensor)] = name
        return public

    def why_unserved(self) -> str | None:
        graph, advice = self._graph, "Serve the file that it was converted from"
        known = {*_OPS.values(), *_ACTIVATIONS.values(), _DETECTION_OP}
        if foreign := sorted({op.name for op in self.ops} - known):
            needs = f"It needs the operators {listing(foreign, 5)}, which LiteRT lacks."
            return f"{needs} {advice}, or one that was made for a CPU with only built-in operators."
        for at in (*graph.inputs, *graph.outputs):
            if graph.tensors[at].type == schema.TensorType.STRING:
                holds = f"Its {self.public_names()[at]!r} holds strings"
                return f"{holds}, and only numbers are served from TFLite files. {advice}."
        if self.index and any(tensor.isVariable for tensor in graph.tensors):
            return f"LiteRT would carry its LSTM's state from one caller to the next. {advice}."
        return None


def graphs_of(model: Any) -> dict[str, Graph]:
    """Returns the graphs by their signatures' names. An older file has one graph, and no name for it."""
    named = {each.signatureKey.decode(): Graph(model, each) for each in model.signatureDefs or ()}
    return named or {"serving_default": Graph(model)}
