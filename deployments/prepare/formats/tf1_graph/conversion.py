"""Gives a frozen graph or a checkpoint a signature, and writes it as a SavedModel."""

import glob
import re
from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError, listing, suggestion
from deployments.contract.settings import GraphSettings, Settings
from deployments.engines.tensorflow.session import parse, write_meta_graph
from deployments.machine.libraries import first_line, tensorflow
from deployments.prepare.formats.base import Converted, head_of, only
from deployments.prepare.formats.graph import ENDS
from deployments.prepare.formats.graph import edits as edit
from deployments.prepare.formats.graph.view import (
    CTC_DECODERS,
    PLACEHOLDERS,
    VARIABLES,
    GraphView,
    node_name,
    tensor_name,
)
from deployments.prepare.formats.tf1_graph import GRAPH, TEXT_GRAPH
from deployments.prepare.formats.tf1_graph.ends import find_outputs

tf = tensorflow()

_WITHOUT_VARIABLE = {
    "RefSwitch": "Switch",
    "RefEnter": "Enter",
    "RefIdentity": "Identity",
    "AssignSub": "Sub",
    "AssignAdd": "Add",
    "Assign": "Identity",
}


def convert(files: list[Path], settings: Settings, module: object, out: Path) -> Converted:
    frozen, texts = (
        [path for path in files if re.match(head, head_of(path))] for head in (GRAPH, TEXT_GRAPH)
    )
    metas = [path for path in files if path not in frozen + texts]
    # A text graph beside a checkpoint is the training graph, with no weights in it.
    if frozen or not metas:
        graph = parse(path := only(frozen or texts), tf.compat.v1.GraphDef(), text=not frozen)
        return convert_frozen(graph, path.name, settings.graph, out)
    # Training leaves one checkpoint per step, numbered at the end of the name.
    if len({re.sub(r"\d+$", "", path.stem) for path in metas}) == 1:
        metas = [max(metas, key=lambda path: (len(path.stem), path.stem))]
    return _convert_checkpoint(only(metas), settings.graph, out)


def convert_frozen(graph: Any, name: str, settings: GraphSettings, out: Path) -> Converted:
    meta = tf.compat.v1.MetaGraphDef(graph_def=graph)
    edit.clear_devices(meta.graph_def)
    _drop_variable_updates(GraphView(meta.graph_def))
    fixed = add_signature(meta, settings)
    _prune(meta, keep=[])
    if variables := [node.name for node in meta.graph_def.node if node.op in VARIABLES]:
        raise LoadError(
            f"{name} is not frozen: the weights of {listing(variables, 3)} are not in it. "
            "Freeze it, or serve its checkpoint (the .meta, .index and .data files)."
        )
    write_meta_graph(meta, out)
    return Converted("TensorFlow 1 frozen graph", None, fixed, applied=ENDS)


def _convert_checkpoint(path: Path, settings: GraphSettings, out: Path) -> Converted:
    stored = parse(path, tf.compat.v1.MetaGraphDef())
    prefix = path.stem
    parts = [
        part
        for pattern in ("", ".index", ".data-*")
        for part in path.parent.glob(glob.escape(prefix) + pattern)
    ]
    if not parts or not stored.HasField("saver_def"):
        raise LoadError(
            f"{path.name} is a graph with no weights. Put {prefix}.index and {prefix}.data-* "
            "beside it, as `Saver.save` wrote them."
        )
    meta = tf.compat.v1.MetaGraphDef(graph_def=stored.graph_def, saver_def=stored.saver_def)
    edit.clear_devices(meta.graph_def)
    saver = meta.saver_def
    saver.save_tensor_name = saver.filename_tensor_name  # nothing is saved here, so prune that too
    fixed = add_signature(meta, settings)
    tables = list(stored.collection_def["table_initializer"].node_list.value)
    _prune(meta, keep=[saver.restore_op_name, saver.filename_tensor_name, *tables])
    if tables:
        meta.graph_def.node.add(name="tagserve_init", op="NoOp", input=[f"^{n}" for n in tables])
        meta.collection_def["saved_model_main_op"].node_list.value.append("tagserve_init")
    write_meta_graph(meta, out)
    (out / "variables").mkdir()
    for part in parts:
        part.rename(out / "variables" / f"variables{part.name.removeprefix(prefix)}")
    return Converted("TensorFlow 1 checkpoint", edit.saved_by(stored), fixed, applied=ENDS)


def add_signature(meta: Any, settings: GraphSettings) -> dict[str, Any]:
    """Declares `serving_default`, and returns the placeholders that it turned into constants."""
    graph_def = meta.graph_def
    view = GraphView(graph_def)
    for key in ("inputs", "outputs", "constants"):
        for name in getattr(settings, key):
            if node_name(name) not in view.nodes:
                advice = suggestion(name, view.nodes) or " Check its spelling."
                raise LoadError(f"graph.{key}: the graph has no node {name!r}.{advice}")
    for node in graph_def.node:
        node.attr.pop("_output_shapes", None)  # importing enforces them, and they can be wrong

    named = [node_name(name) for name in settings.inputs]
    # Other constants stay inputs, so that a caller with tensors can still set them.
    feedable = [
        node_name(name)
        for name, value in settings.constants.items()
        if not isinstance(value, bool) and view.producer(name, ()).op in PLACEHOLDERS
    ]
    fixed = edit.fix_placeholders(graph_def, settings.constants, leave=named + feedable)
    view = GraphView(graph_def)
    chosen = settings.outputs or find_outputs(view, named, frozen=not meta.HasField("saver_def"))
    outputs = {name.removesuffix(":0"): _output_tensor(view, name) for name in chosen}

    reached = view.upstream(outputs.values(), stop=named)
    found = [node.name for node in reached if node.op in PLACEHOLDERS and node.name not in named]
    inputs = {name.removesuffix(":0"): tensor_name(name) for name in [*settings.inputs, *found]}
    if len(varying := [name for name in inputs if name not in feedable]) == 1:
        _forget_scalar_shape(view.nodes[node_name(varying[0])])

    graph = _import(graph_def, view.upstream([*outputs.values(), *inputs.values()]))
    signature = meta.signature_def["serving_default"]
    signature.Clear()
    signature.method_name = "tensorflow/serving/predict"
    for infos, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for name, tensor in tensors.items():
            infos[name].CopyFrom(_describe(graph, tensor))
    return {name: value for name, value in fixed.items() if any(n.name == name for n in reached)}


def _output_tensor(view: GraphView, name: str) -> str:
    node = view.nodes[node_name(name)]
    if node.op not in CTC_DECODERS or ":" in name:
        return tensor_name(name)
    paths = node.attr["top_paths"].i or 1
    indices, values, shape = (f"{node.name}:{part * paths}" for part in range(3))
    return edit.add_dense(view, indices, values, shape, tf.int64)


def _forget_scalar_shape(node: Any) -> None:
    """Makes a numeric placeholder's scalar shape unknown. Old tools wrote an unknown shape as a scalar's."""
    if node.op in PLACEHOLDERS and node.attr["dtype"].type != tf.string.as_datatype_enum:
        shape = node.attr["shape"].shape
        shape.unknown_rank = not shape.dim


def _drop_variable_updates(view: GraphView) -> None:
    """Removes updates, such as batch norm's, that freezing left pointing at constants. They won't import."""
    for node in view.graph_def.node:
        if node.op not in _WITHOUT_VARIABLE:
            continue
        target = view.producer(node.input[0], (*_WITHOUT_VARIABLE, "Switch", "Enter", "Identity"))
        if target.op in VARIABLES:
            continue
        if node.op == "Assign":
            del node.input[0]
        node.op = _WITHOUT_VARIABLE[node.op]
        for attribute in ("use_locking", "validate_shape"):
            node.attr.pop(attribute, None)


def _subgraph(graph_def: Any, nodes: list[Any]) -> Any:
    return tf.compat.v1.GraphDef(node=nodes, library=graph_def.library, versions=graph_def.versions)


def _prune(meta: Any, keep: list[str]) -> None:
    signature = meta.signature_def["serving_default"]
    ends = [info.name for info in (*signature.inputs.values(), *signature.outputs.values())]
    nodes = GraphView(meta.graph_def).upstream(ends + keep)
    meta.graph_def.CopyFrom(_subgraph(meta.graph_def, nodes))


def _import(graph_def: Any, nodes: list[Any]) -> Any:
    try:
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(_subgraph(graph_def, nodes), name="")
    except (ValueError, tf.errors.OpError) as error:
        raise LoadError(
            f"TensorFlow {tf.__version__} can't import the graph: {first_line(error)} "
            "If that part is not needed, name earlier nodes under `graph.outputs`."
        ) from None
    return graph


def _describe(graph: Any, name: str) -> Any:
    try:
        tensor = graph.get_tensor_by_name(name)
    except (KeyError, ValueError):
        raise LoadError(f"graph: {name!r} is not a tensor. Name a node that has a value.") from None
    dtype = tensor.dtype.base_dtype.as_datatype_enum
    shape = tf.TensorShape([None, None]) if edit.DENSE_SUFFIX in name else tensor.shape
    return tf.compat.v1.TensorInfo(name=name, dtype=dtype, tensor_shape=shape.as_proto())
