"""A snapshot's SavedModel, opened for probing."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.manifest import Manifest
from deployments.contract.signature import Constant, Signature, Tensors, TensorSpec
from deployments.engines.tensorflow import FOLDED
from deployments.engines.tensorflow.session import Session, read_meta_graph, tf
from deployments.prepare.formats.base import ModelFacts, OpenModel
from deployments.prepare.formats.graph.edits import DENSE_SUFFIX
from deployments.prepare.formats.graph.facts import GraphFacts
from deployments.prepare.formats.graph.folding import fold
from deployments.prepare.formats.graph.view import GraphView, node_name, tensor_name
from deployments.prepare.formats.graph.warmup import read_warmup
from deployments.snapshots.snapshot import Probe


class OpenGraph(OpenModel):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._meta_graph = read_meta_graph(folder)
        self._session = Session(folder)
        self.signatures = _declared_signatures(self._meta_graph, self._session.graph)

    def run(self, signature: Signature, inputs: Tensors) -> Tensors:
        return self._session.run(signature, inputs)

    def facts(self, signature: Signature) -> ModelFacts:
        return GraphFacts(self._session, self._meta_graph, signature)

    def optimize(self, manifest: Manifest, probes: list[Probe]) -> None:
        fold(self._meta_graph.graph_def, self._session, manifest, probes, self._folder / FOLDED)

    def warmup_requests(self, manifest: Manifest) -> Iterable[tuple[str, Tensors]]:
        return read_warmup(self._folder, manifest)


def _declared_signatures(meta_graph: Any, graph: Any) -> dict[str, Signature]:
    view = GraphView(meta_graph.graph_def)

    def specs(infos: Any) -> dict[str, TensorSpec]:
        return {name: _spec(infos[name], view, graph) for name in sorted(infos)}

    return {
        name: Signature(
            inputs=specs(each.inputs),
            outputs=specs(each.outputs),
            method=each.method_name,
            constants=_defaults(each),
        )
        for name, each in sorted(meta_graph.signature_def.items())
        if not name.startswith("__")
        and all(info.name for info in (*each.inputs.values(), *each.outputs.values()))
    }


def _defaults(signature_def: Any) -> dict[str, Constant]:
    constants = {}
    for name, tensor in signature_def.defaults.items():
        with suppress(UnicodeDecodeError):  # a manifest is text, so callers must send such a value
            array = tf.make_ndarray(tensor)
            values = np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array
            constants[name] = Constant(value=values.tolist())
    return constants


def _spec(info: Any, view: GraphView, graph: Any) -> TensorSpec:
    shape = tf.TensorShape(info.tensor_shape)
    node = view.nodes.get(node_name(info.name))
    # A signature may declare a type that its graph contradicts, and only the graph's can be fed.
    dtype = graph.get_tensor_by_name(tensor_name(info.name)).dtype if node else tf.as_dtype(info.dtype)
    return TensorSpec(
        dtype=dtype.base_dtype.name,
        shape=None if shape.rank is None else tuple(shape.as_list()),
        graph_name=tensor_name(info.name),
        is_placeholder=node is not None and node.op == "Placeholder",
        padded=DENSE_SUFFIX in info.name,
    )
