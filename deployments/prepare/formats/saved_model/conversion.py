"""Makes a stored SavedModel fit to serve."""

from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError, listing
from deployments.contract.settings import Settings
from deployments.engines.tensorflow.session import read_meta_graphs, write_meta_graph
from deployments.machine.libraries import first_line, tensorflow
from deployments.prepare.formats.base import Converted, head_of, only
from deployments.prepare.formats.graph import ENDS
from deployments.prepare.formats.graph import edits as edit
from deployments.prepare.formats.graph.view import VARIABLES, GraphView, node_name
from deployments.prepare.formats.saved_model import LAYOUT
from deployments.prepare.formats.tf1_graph.conversion import add_signature

tf = tensorflow()

# The other collections describe training, and may name classes that TensorFlow no longer has.
_NEEDED = ("saved_model_main_op", "legacy_init_op", "saved_model_assets", "table_initializer")


def convert(files: list[Path], settings: Settings, module: object, out: Path) -> Converted:
    binary = [path for path in files if head_of(path).startswith(b"\x08")]
    path = only(binary or files)
    meta = _for_serving(read_meta_graphs(path, text=not binary), path.name)
    for stray in path.parent.glob("variables.*"):  # downloading the files one by one loses their folder
        (path.parent / "variables").mkdir(exist_ok=True)
        stray.rename(path.parent / "variables" / stray.name)
    _check_complete(meta, path.parent)
    saved_by = edit.saved_by(meta)
    if _leaves_variables_unset(meta):
        path = _saved_again(path)
        meta = _for_serving(read_meta_graphs(path), path.name)
    for name in [name for name in meta.collection_def if name not in _NEEDED]:
        del meta.collection_def[name]
    edit.clear_devices(meta.graph_def)

    signatures = [each for name, each in meta.signature_def.items() if not name.startswith("__")]
    inputs = {node_name(info.name) for each in signatures for info in each.inputs.values()}
    fixed = edit.fix_placeholders(meta.graph_def, settings.graph.constants, leave=inputs)
    if not signatures and meta.HasField("object_graph_def"):
        raise LoadError(
            "This SavedModel has no signature to serve. Save it with `model.export()`, "
            "or pass `signatures=` to `tf.saved_model.save`."
        )
    applied = ENDS if settings.graph.outputs or not signatures else ()
    if applied:
        fixed |= add_signature(meta, settings.graph)
    view = GraphView(meta.graph_def)
    for info in (info for each in signatures for info in each.outputs.values()):
        if info.HasField("coo_sparse"):
            parts = info.coo_sparse
            names = parts.indices_tensor_name, parts.values_tensor_name, parts.dense_shape_tensor_name
            info.name = edit.add_dense(view, *names, tf.as_dtype(info.dtype))
        elif (spec := info.composite_tensor.type_spec).type_spec_class == spec.RAGGED_TENSOR_SPEC:
            edit.pad_ragged(view, info)
    # Such as a sparse input, or an extension type.
    left_out = {
        name: f"Its {key!r} is not a plain tensor. Export the model with its parts as plain tensors."
        for name, each in meta.signature_def.items()
        for key, info in (*each.inputs.items(), *each.outputs.items())
        if not info.name
    }

    write_meta_graph(meta, out)
    for folder in LAYOUT.folders:
        if (path.parent / folder).is_dir():
            (path.parent / folder).rename(out / folder)
    generation = 2 if meta.HasField("object_graph_def") else 1
    return Converted(
        f"TensorFlow {generation} SavedModel", saved_by, fixed, applied=applied, left_out=left_out
    )


def _for_serving(meta_graphs: Any, name: str) -> Any:
    tagged = [meta for meta in meta_graphs if "serve" in meta.meta_info_def.tags]
    if not tagged and len(meta_graphs) != 1:
        tags = listing("+".join(meta.meta_info_def.tags) for meta in meta_graphs)
        raise LoadError(f"{name} has no graph tagged `serve` (it has: {tags}). Export it again.")
    return min(tagged or meta_graphs, key=lambda meta: len(meta.meta_info_def.tags))


def _leaves_variables_unset(meta: Any) -> bool:
    """Whether a session would miss variables, as when `tf.saved_model.save` writes Keras 3's twice."""
    if not meta.HasField("object_graph_def"):
        return False
    view = GraphView(meta.graph_def)

    def variables(tensors: list[str]) -> set[str]:
        return {node.name for node in view.upstream(tensors) if node.op in VARIABLES}

    outputs = [info.name for each in meta.signature_def.values() for info in each.outputs.values()]
    return bool(variables(outputs) - variables([meta.saver_def.restore_op_name]))


def _saved_again(path: Path) -> Path:
    again = path.parent / ".again"
    try:
        loaded = tf.saved_model.load(str(path.rename(path.with_name(LAYOUT.main_file)).parent))
        holder = tf.Module()
        holder.held = [variable for each in loaded.signatures.values() for variable in each.variables]
        tf.saved_model.save(holder, str(again), dict(loaded.signatures))
    except Exception as error:  # loading runs much of TensorFlow, which raises every kind of error
        raise LoadError(
            f"This SavedModel does not restore all of its variables: {first_line(error)} "
            "If it holds a Keras 3 model, save that with `model.export()`."
        ) from None
    return again / LAYOUT.main_file


def _check_complete(meta: Any, folder: Path) -> None:
    needed = [f"assets/{asset.filename}" for asset in meta.asset_file_def]
    if any(node.op in VARIABLES for node in meta.graph_def.node):
        needed.append("variables/variables.index")
    elif not (folder / "variables/variables.index").exists():
        meta.ClearField("saver_def")
    if missing := [name for name in needed if not (folder / name).exists()]:
        raise LoadError(f"This SavedModel lacks {listing(missing)}. Copy the whole folder.")
