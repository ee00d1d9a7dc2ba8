"""Converts a TF.js model to the Keras model or the frozen graph that it stands for."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

from google.protobuf import json_format

from deployments.contract.settings import Settings
from deployments.prepare.formats.base import Converted, damaged, only
from deployments.prepare.formats.keras.conversion import convert_file
from deployments.prepare.formats.keras.files import KerasFile
from deployments.prepare.formats.tf1_graph.conversion import convert_frozen
from deployments.prepare.formats.tfjs.files import read_model
from deployments.prepare.formats.tfjs.graph import graph_of
from deployments.prepare.formats.tfjs.weights import set_weights


def convert(files: list[Path], settings: Settings, module: ModuleType | None, out: Path) -> Converted:
    model, weights = read_model(path := only(files))
    topology = model["modelTopology"]
    if "node" not in topology:
        version = str(topology.get("keras_version", "")) or None
        fill = partial(set_weights, weights=weights, name=path.name)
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
