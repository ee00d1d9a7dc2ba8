"""Opens a Keras file with the Keras that wrote it, and traces the model into one function."""

import importlib
import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from deployments.contract.errors import LoadError, listing
from deployments.contract.settings import Settings
from deployments.machine.libraries import first_line, tensorflow
from deployments.prepare.formats.base import Converted
from deployments.prepare.formats.keras.files import KerasFile, layers, layers_with_code, read_model

tf = tensorflow()

_EXPORT = "export it with `model.export()` (Keras 2: `tf.saved_model.save`) where it still loads"
_UNKNOWN = re.compile(
    r"(?:Unknown [\w ]+:|Could not locate (?:class|function)|Could not deserialize class"
    r"|Could not interpret [\w ]+:) '?([\w>.]+\w)"
)


def convert(files: list[Path], settings: Settings, module: ModuleType | None, out: Path) -> Converted:
    file = read_model(files)
    saved_by = f"Keras {file.version or file.major}"
    if file.major < 2:
        raise LoadError(
            f"{file.name} was saved by {saved_by}, which no current Keras reads. "
            "Load it in Keras 2.2 and save it again."
        )
    if (with_code := layers_with_code(file.config)) and not settings.trust_code:
        raise LoadError(
            f"{file.name} holds Python code in the layer {listing(map(repr, with_code))}, which "
            f"would run on this server. If you trust the file, set `trust_code: true`; or {_EXPORT}."
        )
    keras = importlib.import_module("keras" if file.major >= 3 else "tf_keras")
    custom = {name: value for name, value in vars(module).items() if callable(value)} if module else {}
    try:
        with keras.utils.custom_object_scope(custom):
            model = _load(keras, file, safe=not settings.trust_code)
        _trace(model, file, settings, out)
    except LoadError:
        raise
    except Exception as error:  # Keras raises every kind of error while it rebuilds a model
        raise LoadError(_explain(error, file, saved_by)) from error
    return Converted(f"Keras {file.major} {file.form}", saved_by)


def _load(keras: Any, file: KerasFile, safe: bool) -> Any:
    if file.major >= 3 and not safe:
        keras.config.enable_unsafe_deserialization()
    if file.form != "JSON and weights":
        # Compiling would need the training's losses and metrics, which serving has no use for.
        return keras.models.load_model(str(file.path), compile=False, safe_mode=safe)
    config = {key: value for key, value in file.config.items() if key != "compile_config"}
    model = keras.models.model_from_json(json.dumps(config))
    status = model.load_weights(str(file.path))
    if hasattr(status, "assert_existing_objects_matched"):  # checkpoints skip what they lack
        status.assert_existing_objects_matched().expect_partial()
    return model


def _trace(model: Any, file: KerasFile, settings: Settings, out: Path) -> None:
    specs, structure = _inputs(model, file, settings)
    # These are the names that each Keras gives when it exports the model itself.
    output_names = getattr(model, "output_names", None) if file.major < 3 else None

    def serve(*tensors: Any) -> dict[str, Any]:
        # Said outright, because random augmentation layers are on by default.
        result = model(tf.nest.pack_sequence_as(structure, list(tensors)), training=False)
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


def _inputs(model: Any, file: KerasFile, settings: Settings) -> tuple[list[Any], Any]:
    """One spec per input, and the nesting in which the model takes them."""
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


def _lookup_tables(layer: Any) -> list[Any]:
    table = getattr(layer, "lookup_table", None)
    inner = [found for part in getattr(layer, "layers", []) for found in _lookup_tables(part)]
    return inner if table is None else [table, *inner]


def _explain(error: BaseException, file: KerasFile, saved_by: str) -> str:
    """Keras wraps the cause in one error per enclosing layer, each with its whole config."""
    cause = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    about = f"{file.name}, saved by {saved_by},"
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
    if "marshal" in str(cause):
        names = listing(map(repr, layers_with_code(file.config)))
        return f"{about} holds code for another version of Python in layer {names}. Instead, {_EXPORT}."
    return f"{about} can't be rebuilt: {first_line(cause)} If the file is whole, {_EXPORT}."
