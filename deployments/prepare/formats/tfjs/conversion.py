"""Converts a TF.js model to the Keras model or the frozen graph that it stands for."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from google.protobuf import json_format

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings
from deployments.contract.signature import Tensors
from deployments.prepare.formats.base import Converted, damaged, only
from deployments.prepare.formats.keras.conversion import convert_file
from deployments.prepare.formats.keras.files import KerasFile
from deployments.prepare.formats.tf1_graph.conversion import convert_frozen
from deployments.prepare.formats.tfjs.files import read_model
from deployments.prepare.formats.tfjs.graph import graph_of


def convert(files: list[Path], settings: Settings, module: ModuleType | None, out: Path) -> Converted:
    model, weights = read_model(path := only(files))
    topology = model["modelTopology"]
    if "node" not in topology:
        version = str(topology.get("keras_version", "")) or None
        fill = partial(_set_weights, weights=weights, name=path.name)
        file = KerasFile(
            path.name, "JSON and weights", path, topology.get("model_config", topology), version, fill
        )
        return replace(convert_file(file, settings, module, out), format="TF.js layers model")
    try:
        graph = graph_of(topology, weights)
    except (json_format.ParseError, TypeError, ValueError, StopIteration) as error:
        raise damaged(path, error) from None
    signature = model.get("signature") or (model.get("userDefinedMetadata") or {}).get("signature") or {}
    outputs = [each.get("name", key) for key, each in signature.get("outputs", {}).items()]
    ends = settings.graph.model_copy(update={"outputs": settings.graph.outputs or outputs})
    return replace(convert_frozen(graph, path.name, ends, out), format="TF.js graph model")


def _set_weights(layer: Any, weights: Tensors, name: str) -> None:
    """Assigns weights to a layer by name. A name may start with those of the models around the layer."""
    if inner := getattr(layer, "layers", None):
        own = {key.removeprefix(f"{layer.name}/"): value for key, value in weights.items()}
        for part in inner:
            _set_weights(part, own, name)
        return
    for variable in layer.weights:
        path = getattr(variable, "path", variable.name).removesuffix(":0").split("/")
        own_name = "/".join(path[path.index(layer.name) if layer.name in path else -2 :])
        found = [key for key in weights if key == own_name] or [
            key for key in weights if key.endswith(f"/{own_name}")
        ]
        if len(found) != 1:
            raise LoadError(
                f"{name} has {len(found)} weights named {own_name!r}, and needs one. Convert it again."
            )
        variable.assign(weights[found[0]])
