"""Chooses an ONNX graph's outputs, so that each is a tensor of numbers."""

from typing import Any

import onnx

from deployments.contract.errors import LoadError, listing, suggestion

_LABELLING = "ai.onnx.ml"


def choose_outputs(graph: Any, asked: list[str]) -> list[str]:
    """Makes `asked` the outputs. With none asked, keeps those that are not names. Returns those dropped."""
    made = [name for node in graph.node for name in node.output]
    for name in asked:
        if name not in made:
            advice = suggestion(name, made) or f" Its last tensors: {listing(reversed(made), 8)}."
            raise LoadError(f"graph.outputs: the model has no tensor {name!r}.{advice}")
    declared = {each.name: each for each in graph.output}
    strings = [
        name for name, each in declared.items() if each.type.tensor_type.elem_type == onnx.TensorProto.STRING
    ]
    kept = asked or [name for name in declared if name not in strings] or strings
    outputs = [declared.get(name) or onnx.ValueInfoProto(name=name) for name in kept]
    graph.ClearField("output")
    graph.output.extend(outputs)
    # ONNX Runtime would still run them, and OpenVINO can't read them.
    for node in reversed([node for node in graph.node if node.domain == _LABELLING]):
        if not set(node.output) & {*kept, *(name for each in graph.node for name in each.input)}:
            graph.node.remove(node)
    return [] if asked else [name for name in declared if name not in kept]


def unzip_maps(graph: Any) -> list[str]:
    """Makes each map from names to chances give only its chances, in the same order. Returns the names."""
    names: list[str] = []
    for node in (node for node in graph.node if node.op_type == "ZipMap"):
        (labels,) = map(onnx.helper.get_attribute_value, node.attribute)
        names = [each.decode() if isinstance(each, bytes) else str(each) for each in labels]
        node.op_type, node.domain = "Identity", ""
        node.ClearField("attribute")
        for each in (each for each in (*graph.output, *graph.value_info) if each.name in node.output):
            each.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(names)]))
    return names
