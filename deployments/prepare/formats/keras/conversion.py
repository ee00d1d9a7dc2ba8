"""Opens a Keras file with the Keras that wrote it, and traces the model into one function."""

import importlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError, listing, suggestion
from deployments.contract.settings import Settings
from deployments.machine.libraries import first_line, tensorflow
from deployments.prepare.formats.base import Converted, several
from deployments.prepare.formats.keras.files import KerasFile, layers, layers_with_code, read_models
from deployments.prepare.formats.keras.stand_ins import StandIns

tf = tensorflow()

_EXPORT = "export it with `model.export()` (Keras 2: `tf.saved_model.save`) where it still loads"
_REPLACE = "write the function in a `module` and name it under `lambdas`"
_UNKNOWN = re.compile(
    r"(?:Unknown [\w ]+:|Could not locate (?:class|function)|Could not deserialize class"
    r"|Could not interpret [\w ]+:) '?([\w>.]+\w)"
)


def convert(files: list[Path], settings: Settings, module: ModuleType | None, out: Path) -> Converted:
    file, *copies = read_models(files)
    return convert_file(file, settings, module, out, copies)


def convert_file(
    file: KerasFile,
    settings: Settings,
    module: ModuleType | None,
    out: Path,
    copies: Sequence[KerasFile] = (),
) -> Converted:
    """Converts a Keras file to a SavedModel in `out`. Any `copies` must hold the same weights."""
    custom = {name: value for name, value in vars(module).items() if callable(value)} if module else {}
    model, notes = _open(file, settings, custom)
    for copy in copies:
        ours, theirs = model.get_weights(), _open(copy, settings, custom)[0].get_weights()
        if len(ours) != len(theirs) or not all(map(np.array_equal, ours, theirs)):
            raise several(each.name for each in (file, *copies))
        notes.append(f"{file.name} is served. {copy.name} holds the same weights.")
    with _explaining(file):
        _trace(model, file, settings, out)
    return Converted(
        f"Keras {file.major} {file.form}",
        file.saved_by,
        activation=file.activation,
        notes=notes,
        applied=("graph.outputs", "lambdas", "trust_code"),
    )


def _open(file: KerasFile, settings: Settings, custom: dict[str, Any]) -> tuple[Any, list[str]]:
    if file.major < 2:
        raise LoadError(
            f"{file.name} was saved by {file.saved_by}, which no current Keras reads. "
            "Load it in Keras 2.2 and save it again."
        )
    stand_ins = StandIns(file.config, settings, custom)
    with_code = [each for each in layers_with_code(file.config) if not stand_ins.function_for(each)]
    if with_code and not settings.trust_code:
        raise LoadError(
            f"{file.name} holds Python code in the layer {_names(with_code)}, which would run on this "
            f"server. If you trust the file, set `trust_code: true`; or {_REPLACE}; or {_EXPORT}."
        )
    keras = importlib.import_module("keras" if file.major >= 3 else "tf_keras")
    with _explaining(file, with_code), stand_ins.in_place(keras):
        return _load(keras, file, safe=not settings.trust_code), stand_ins.notes


@contextmanager
def _explaining(file: KerasFile, with_code: Sequence[dict[str, Any]] = ()) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # Keras raises every kind of error while it rebuilds a model
        raise LoadError(_explain(error, file, with_code)) from error


def _names(found: Sequence[dict[str, Any]]) -> str:
    return listing(repr(each["config"].get("name", each["class_name"])) for each in found)


def _load(keras: Any, file: KerasFile, safe: bool) -> Any:
    if file.major >= 3 and not safe:
        keras.config.enable_unsafe_deserialization()
    if file.form != "JSON and weights":
        # Compiling would need the training's losses and metrics, which serving has no use for.
        return keras.models.load_model(str(file.path), compile=False, safe_mode=safe)
    config = {key: value for key, value in file.config.items() if key != "compile_config"}
    if file.major >= 3 and "module" not in config and config["class_name"] in ("Sequential", "Functional"):
        # As it stands in an HDF5 file, which only these two methods read.
        maker = keras.Sequential if config["class_name"] == "Sequential" else keras.Model
        model = maker.from_config(config["config"])
    else:
        model = keras.models.model_from_json(json.dumps(config))
    status = file.set_weights(model) if file.set_weights else model.load_weights(str(file.path))
    if hasattr(status, "assert_existing_objects_matched"):  # checkpoints skip what they lack
        status.assert_existing_objects_matched().expect_partial()
    return model


def _trace(model: Any, file: KerasFile, settings: Settings, out: Path) -> None:
    specs, structure = _inputs(model, file, settings)
    inner = {layer.name: layer for layer in _inner_layers(model)}
    asked = settings.graph.outputs
    seen: dict[str, Any] = {}
    for name in asked:
        if name not in inner:
            advice = suggestion(name, inner) or f" Its last layers: {listing(reversed(inner), 8)}."
            raise LoadError(f"graph.outputs: the model has no layer {name!r}.{advice}")
        inner[name].call = _recording(inner[name].call, name, seen)
    # These are the names that each Keras gives when it exports the model itself.
    output_names = getattr(model, "output_names", None) if file.major < 3 else None

    def serve(*tensors: Any) -> dict[str, Any]:
        # `training=False` is explicit, because random augmentation layers are on by default.
        result = model(tf.nest.pack_sequence_as(structure, list(tensors)), training=False)
        if idle := [name for name in asked if name not in seen]:
            raise LoadError(f"graph.outputs: the model never calls its layer {idle[0]!r}. Name another.")
        if asked:
            return {name: seen[name] for name in asked}
        if isinstance(result, dict) and not any(map(tf.nest.is_nested, result.values())):
            return result
        flat = tf.nest.flatten(result)
        names = output_names or [f"output_{index}" for index in range(len(flat))]
        return dict(zip(names, flat, strict=True))

    function = tf.function(serve).get_concrete_function(*specs)
    # Saving a bare holder is several times faster than exporting the Keras object.
    holder = tf.Module()
    holder.held = [*function.variables, *_lookup_tables(model)]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(holder, str(out), {"serving_default": function}, options)


def _inner_layers(model: Any) -> Iterator[Any]:
    for layer in getattr(model, "layers", []):
        yield from _inner_layers(layer)
        yield layer


def _recording(call: Callable[..., Any], name: str, seen: dict[str, Any]) -> Callable[..., Any]:
    """Wraps a layer's `call` to record its output. Unlike cutting the model, this reaches nested layers."""

    @wraps(call)
    def recorded(*arguments: Any, **named: Any) -> Any:
        result = call(*arguments, **named)
        seen[name] = tf.nest.flatten(result)[0]
        return result

    return recorded


def _inputs(model: Any, file: KerasFile, settings: Settings) -> tuple[list[Any], Any]:
    """Returns one spec per input, and the nesting in which the model takes them."""
    if declared := getattr(model, "inputs", None):
        nested = getattr(model, "_inputs_struct" if file.major >= 3 else "_nested_inputs", None)
        structure = nested if tf.nest.is_nested(nested) else 0 if len(declared) == 1 else declared
        tensors = tf.nest.flatten(structure) if tf.nest.is_nested(structure) else declared
        names = [tensor.name.split(":")[0] for tensor in tensors]
        if isinstance(structure, dict) and len(structure) == len(tensors):
            names = sorted(structure)
        specs = [
            tf.TensorSpec(tensor.shape, tensor.dtype, name)
            for tensor, name in zip(tensors, names, strict=True)
        ]
        return specs, structure
    # A subclassed model declares no inputs, but remembers the shape that it was built with.
    shape = (file.config.get("build_config") or {}).get("input_shape")
    if shape and all(side is None or isinstance(side, int) for side in shape):
        return [tf.TensorSpec([None, *shape[1:]], tf.float32, "inputs")], 0
    if settings.image.size:
        channels = 1 if settings.image.color == "gray" else 3
        return [tf.TensorSpec([None, *settings.image.size, channels], tf.float32, "inputs")], 0
    raise LoadError(f"{file.name} does not say what input it takes. Set `image.size`, or {_EXPORT}.")


def _lookup_tables(model: Any) -> list[Any]:
    return [layer.lookup_table for layer in (model, *_inner_layers(model)) if hasattr(layer, "lookup_table")]


def _explain(error: BaseException, file: KerasFile, with_code: Sequence[dict[str, Any]]) -> str:
    """Explains a load error by its innermost cause, which Keras wraps once for each enclosing layer."""
    cause = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    about = f"{file.name}, saved by {file.saved_by},"
    if unknown := _UNKNOWN.search(str(cause)) or _UNKNOWN.search(str(error)):
        name = unknown[1]
        users = [layer["config"].get("name") for layer in layers(file.config) if layer["class_name"] == name]
        where = f" (layer {users[0]!r})" if users else ""
        if name.endswith("KerasLayer"):
            return (
                f"{about} needs KerasLayer from tensorflow_hub{where}, which fetches its network "
                f"from elsewhere; tagserve downloads nothing. To serve it, {_EXPORT}."
            )
        return (
            f"{about} needs {name}{where}, which is not part of Keras. Define it in a Python "
            f"file and name that file under `module:` in the settings, or {_EXPORT}."
        )
    if with_code and re.search("marshal|opcode", str(cause)):
        message = f"{about} holds code for another version of Python in layer {_names(with_code)}."
        return f"{message} Instead, {_REPLACE}; or {_EXPORT}."
    return f"{about} can't be rebuilt: {first_line(cause)} If the file is whole, {_EXPORT}."
