"""Turns a snapshot's model into OpenVINO's."""

import tempfile
from pathlib import Path
from typing import Any

from deployments.contract.manifest import Manifest
from deployments.contract.signature import Signature
from deployments.engines.tensorflow import TensorFlowEngine
from deployments.machine.libraries import openvino

ov = openvino()


def convert(model_folder: Path, manifest: Manifest, name: str) -> Any:
    """Converts a signature to an OpenVINO model, with its inputs and outputs sorted by name."""
    signature = manifest.endpoints[name].signature
    if manifest.reference_engine == TensorFlowEngine.name:
        model = _from_graph(model_folder, signature, name)
    else:
        (file,) = model_folder.iterdir()
        model = ov.Core().read_model(file)

    def in_order(ports: Any, specs: dict[str, Any]) -> list[Any]:
        return [
            next(port.get_node() for port in ports if {key, spec.graph_name} & port.get_names())
            for key, spec in sorted(specs.items())
        ]

    results = [
        next(result for result in model.get_results() if result.get_name() == node.get_name())
        for node in in_order(model.outputs, signature.outputs)
    ]
    parameters = [
        next(each for each in model.get_parameters() if each.get_name() == node.get_name())
        for node in in_order(model.inputs, signature.inputs)
    ]
    return ov.Model(results, parameters, name)


def _from_graph(model_folder: Path, signature: Signature, name: str) -> Any:
    from deployments.engines.tensorflow.session import read_meta_graph, write_meta_graph

    meta = read_meta_graph(model_folder)
    with tempfile.TemporaryDirectory() as scratch:
        if (model_folder / "variables").exists():
            # OpenVINO converts only the default signature.
            chosen = meta.signature_def[name].SerializeToString()
            meta.signature_def.clear()
            meta.signature_def["serving_default"].ParseFromString(chosen)
            write_meta_graph(meta, Path(scratch))
            Path(scratch, "variables").symlink_to(model_folder / "variables")
            model = ov.convert_model(scratch)
        else:
            frozen = Path(scratch, "graph.pb")
            frozen.write_bytes(meta.graph_def.SerializeToString())
            inputs = [(spec.graph_name, _shape(spec.shape)) for spec in signature.inputs.values()]
            outputs = [spec.graph_name for spec in signature.outputs.values()]
            model = ov.convert_model(frozen, input=inputs, output=outputs)
    return model


def _shape(shape: tuple[int | None, ...] | None) -> Any:
    if shape is None:
        return ov.PartialShape.dynamic()
    return ov.PartialShape([-1 if side is None else side for side in shape])
