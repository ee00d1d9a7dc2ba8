"""Turns a snapshot's model into OpenVINO's."""

import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from deployments.contract.manifest import Manifest
from deployments.contract.signature import Signature, Tensors
from deployments.engines.tensorflow import TensorFlowEngine
from deployments.machine.hardware import has_vnni
from deployments.machine.libraries import nncf, openvino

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


def quantize(model: Any, photos: list[Tensors]) -> Any:
    """Returns the model at int8, with ranges that are tuned on these inputs."""
    library = nncf()
    # The usual mean of each photo's range would clip, which changes more answers than coarser steps do.
    widest = library.quantization.range_estimator.RangeEstimatorParametersSet.MINMAX
    advanced = library.AdvancedQuantizationParameters(activations_range_estimator_params=widest)
    if has_vnni():  # without it sums overflow, so some weights get 7 bits
        advanced.overflow_fix = library.OverflowFix.DISABLE
    return library.quantize(
        model,
        library.Dataset([list(each.values()) for each in photos]),
        preset=library.QuantizationPreset.MIXED,  # ranges that are not centred on zero change fewer answers
        subset_size=len(photos),
        advanced_parameters=advanced,
    )


def _from_graph(model_folder: Path, signature: Signature, name: str) -> Any:
    from deployments.engines.tensorflow.session import read_meta_graph, write_meta_graph

    meta, variables = read_meta_graph(model_folder), model_folder.absolute() / "variables"
    # From inside, since OpenVINO would cut a whole path at any comma.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        if variables.exists():
            # OpenVINO converts only the default signature.
            chosen = meta.signature_def[name].SerializeToString()
            meta.signature_def.clear()
            meta.signature_def["serving_default"].ParseFromString(chosen)
            write_meta_graph(meta, Path(scratch))
            Path(scratch, "variables").symlink_to(variables)
            model = ov.convert_model(".")
        else:
            frozen = Path(scratch, "graph.pb")
            frozen.write_bytes(meta.graph_def.SerializeToString())
            inputs = [(spec.graph_name, _shape(spec.shape)) for spec in signature.inputs.values()]
            outputs = [spec.graph_name for spec in signature.outputs.values()]
            model = ov.convert_model(frozen.name, input=inputs, output=outputs)
    return model


def _shape(shape: tuple[int | None, ...] | None) -> Any:
    if shape is None:
        return ov.PartialShape.dynamic()
    return ov.PartialShape([-1 if side is None else side for side in shape])
