"""The engines, which do a model's arithmetic. Importing this loads none of their libraries."""

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Settings
from deployments.engines.base import Engine
from deployments.engines.litert import LiteRtEngine
from deployments.engines.onnx_runtime import OnnxRuntimeEngine
from deployments.engines.openvino import OpenVinoEngine
from deployments.engines.tensorflow import TensorFlowEngine, XlaEngine
from deployments.machine.switches import plugged_in

# Of engines that are about equally fast, the earlier one serves.
_ENGINES: list[Engine] = [
    OpenVinoEngine(),
    TensorFlowEngine(),
    XlaEngine(),
    LiteRtEngine(),
    OnnxRuntimeEngine(),
]


def find_engine(name: str) -> Engine:
    return next(engine for engine in _all() if engine.name == name)


def engines_for(manifest: Manifest, settings: Settings, on_gpu: bool) -> list[Engine]:
    """Returns the engines that the settings allow and that run this model on this kind of device."""
    named = _all() if settings.engine == "auto" else [find_engine(settings.engine)]
    return [engine for engine in named if engine.runs(manifest, settings, on_gpu)]


def _all() -> list[Engine]:
    return [*plugged_in("ENGINES"), *_ENGINES]
