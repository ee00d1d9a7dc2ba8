"""Reads what a Keras file says of itself, without running any of it."""

import json
import re
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py

from deployments.contract.errors import LoadError
from deployments.contract.settings import Activation
from deployments.contract.text_file import decode_text
from deployments.prepare.formats.base import Incomplete, head_of, only
from deployments.prepare.formats.names import is_archive

_WEIGHTS = "model.weights.h5"
_OLD_LAYERS = "_layer_checkpoint_dependencies"


@dataclass(frozen=True)
class KerasFile:
    name: str
    form: Literal["archive", "HDF5", "JSON and weights"]
    path: Path
    """The file of the whole model, or of a pair's weights, under the extension that Keras insists on."""
    config: dict[str, Any]
    version: str | None
    set_weights: Callable[[Any], Any] | None = None
    """A function that gives a model its weights, where Keras can't read them itself."""
    training: dict[str, Any] | None = None
    """What it was compiled with, where that is not in `config`."""

    @property
    def activation(self) -> Activation | None:
        """The activation that its loss applies to its outputs, if that takes logits."""
        match (self.training or self.config.get("compile_config") or {}).get("loss"):
            case {"class_name": str(name), "config": {"from_logits": True}} if "Crossentropy" in name:
                return "sigmoid" if "Binary" in name else "softmax"
        return None

    @property
    def saved_by(self) -> str:
        return f"Keras {self.version or self.major}"

    @property
    def major(self) -> int:
        if self.version and self.version[0].isdecimal():
            return int(self.version.split(".")[0])
        text = json.dumps(self.config)
        if '"nb_filter"' in text or ('"output_dim"' in text and '"init"' in text):
            return 1
        return 3 if '"batch_shape"' in text else 2


def read_models(files: list[Path]) -> list[KerasFile]:
    """Reads the models in these files. Whole ones win over an architecture and weights beside them."""
    if not (files := [path for path in files if not _is_another_zip(path)]):
        raise Incomplete("This zip is no Keras file.")
    archives = [path for path in files if head_of(path).startswith(b"PK")]
    hdf5 = [path for path in files if head_of(path).startswith(b"\x89HDF")]
    if whole := archives + [path for path in hdf5 if _has_architecture(path)]:
        return [_read_archive(path) if path in archives else _read_hdf5(path) for path in whole]
    if len(hdf5) == len(files):
        raise Incomplete(
            f"{hdf5[0].name} holds weights but no architecture. Put the model's JSON "
            "(`model.to_json()`) beside it, or save the whole model with `model.save()`."
        )
    architecture = only([path for path in files if path not in hdf5])
    if weights := hdf5 + [path.with_suffix("") for path in architecture.parent.glob("*.index")]:
        return [_read_pair(architecture, only(weights))]
    raise LoadError(
        f"{architecture.name} is an architecture with no weights. Put the weights file "
        "beside it, under the same name or in the same model folder."
    )


def _is_another_zip(path: Path) -> bool:
    """Whether a zip only begins as a Keras file does, like Teachable Machine's and Hugging Face's."""
    if not (is_archive(path.name) and zipfile.is_zipfile(path)):
        return False
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return not {"config.json", "metadata.json"} <= set(archive.namelist())
    return False


def _has_architecture(path: Path) -> bool:
    with _open_hdf5(path) as file:
        return "model_config" in file.attrs


def _read_hdf5(path: Path) -> KerasFile:
    with _open_hdf5(path) as file:
        config = _parse(_text(file.attrs["model_config"]), path.name)
        version = _text(file.attrs.get("keras_version", "")) or None
        training = _parse(_text(file.attrs.get("training_config", "{}")), path.name)
    return KerasFile(path.name, "HDF5", _renamed(path, "model.h5"), config, version, training=training)


def _read_pair(architecture: Path, weights: Path) -> KerasFile:
    config = _parse(decode_text(architecture.read_bytes(), architecture.name), architecture.name)
    if weights.exists():  # otherwise it is the prefix of a checkpoint
        with _open_hdf5(weights) as file:
            by_layer_name = "layer_names" in file.attrs or "layer_names0" in file.attrs
        weights = _renamed(weights, "legacy.h5" if by_layer_name else _WEIGHTS)
    return KerasFile(architecture.name, "JSON and weights", weights, config, config.get("keras_version"))


def layers(config: Any) -> Iterator[dict[str, Any]]:
    """Yields every saved object at any depth, outermost first: layers, and what they hold."""
    if isinstance(config, dict):
        if isinstance(config.get("class_name"), str) and isinstance(config.get("config"), dict):
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for part in config:
            yield from layers(part)


def layers_with_code(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the layers that hold Python bytecode. TFOpLambda holds only an op's name."""
    return [layer for layer in layers(config) if holds_code(layer["config"])]


def holds_code(own: dict[str, Any]) -> bool:
    keras_3 = any(
        isinstance(value, dict) and value.get("class_name") == "__lambda__" for value in own.values()
    )
    # Keras 2 also imports and calls any function that such a layer names.
    return keras_3 or ("function_type" in own and "function" in own)


def _read_archive(path: Path) -> KerasFile:
    try:
        with zipfile.ZipFile(path) as archive:
            config = _parse(archive.read("config.json").decode(), path.name)
            version = json.loads(archive.read("metadata.json")).get("keras_version")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise LoadError(f"{path.name} is damaged or cut short ({error}). Copy it again.") from None
    file = KerasFile(path.name, "archive", _renamed(path, "model.keras"), config, version)
    _mend_weight_names(file.path)
    return file


def _mend_weight_names(path: Path) -> None:
    """Puts the weights of early archives under the names that today's Keras looks for."""
    with zipfile.ZipFile(path) as archive:
        if _WEIGHTS not in archive.namelist():
            return
        with archive.open(_WEIGHTS) as stream, h5py.File(stream) as weights:
            if not any("\\" in name or name == _OLD_LAYERS for name in weights):
                return
        unpacked = path.with_name("unpacked")
        archive.extractall(unpacked)
    with h5py.File(unpacked / _WEIGHTS, "r+") as weights:
        for name in sorted((name for name in weights if "\\" in name), key=len):  # from Windows
            weights.move(name, name.replace("\\", "/"))
        _mend_layer_groups(weights)
    Path(shutil.make_archive(str(unpacked), "zip", unpacked)).replace(path)


def _mend_layer_groups(group: Any) -> None:
    """Moves layers from where Keras up to 2.13 kept them, and renumbers them, since it counted some twice."""
    if _OLD_LAYERS in group:
        home = group.require_group("layers")
        parts = {name: re.fullmatch(r"(.+?)(?:_(\d+))?", name) for name in group[_OLD_LAYERS]}
        counts: Counter[str] = Counter()
        for kind, _, name in sorted(
            (each[1], int(each[2] or 0), name) for name, each in parts.items() if each
        ):
            group.move(
                f"{_OLD_LAYERS}/{name}", f"{home.name}/{kind}" + (f"_{counts[kind]}" if counts[kind] else "")
            )
            counts[kind] += 1
    for child in group.values():
        if isinstance(child, h5py.Group):
            _mend_layer_groups(child)


def _open_hdf5(path: Path) -> Any:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise LoadError(f"{path.name} is damaged or cut short ({error}). Copy it again.") from None


def _renamed(path: Path, name: str) -> Path:
    """Moves a file of our private copy to a new folder, under this name."""
    return path.replace(Path(tempfile.mkdtemp(dir=path.parent)) / name)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _parse(text: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except json.JSONDecodeError as error:
        message = f"{name}, line {error.lineno}: its architecture is not valid JSON ({error.msg})."
        raise LoadError(f"{message} Copy or save it again.") from None
