"""Picks the loader for a model's files, which writes them out as a plain SavedModel."""

import re
from pathlib import Path
from types import ModuleType

from deployments.contract.errors import LoadError, listing
from deployments.contract.settings import Settings
from deployments.model.loaders import graphs, keras_files, keras_models, saved_models
from deployments.model.loaders.meta_graph import Converted
from deployments.model.loaders.sniff import (
    CHECKPOINT_PART,
    HEAD_BYTES,
    MODEL_SUFFIXES,
    Content,
    sniff,
)


def convert(folder: Path, settings: Settings, module: ModuleType | None, out: Path) -> Converted:
    """Of several forms of one model, as export tools leave them, the most complete one is used."""
    found = _contents(folder)
    if "saved_model" in found:
        return saved_models.convert(_only(found["saved_model"]), settings.graph, out)
    whole = [path for path in found.get("hdf5", []) if keras_files.has_architecture(path)]
    weights = [path for path in found.get("hdf5", []) if path not in whole]
    if models := found.get("keras_archive", []) + whole:
        return keras_models.convert(keras_files.read_whole(_only(models)), settings, module, out)
    if "architecture" in found:
        architecture = _only(found["architecture"])
        weights += [path.with_suffix("") for path in folder.glob("*.index")]
        if not weights:
            raise LoadError(
                f"{architecture.name} is an architecture with no weights. Put the weights file "
                "beside it, under the same name or in the same model folder."
            )
        file = keras_files.read_pair(architecture, _only(weights))
        return keras_models.convert(file, settings, module, out)
    # A text graph beside a checkpoint is the training graph, with no weights in it.
    frozen = [path for path in found.get("graph", []) if not graphs.is_text(path)]
    if "meta_graph" in found and not frozen:
        return graphs.convert_checkpoint(_newest(found["meta_graph"]), settings.graph, out)
    if "graph" in found:
        return graphs.convert_frozen(_only(frozen or found["graph"]), settings.graph, out)
    raise LoadError(_why_nothing_loads(folder, weights))


def _contents(folder: Path) -> dict[Content | None, list[Path]]:
    found: dict[Content | None, list[Path]] = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            content = sniff(file.read(HEAD_BYTES))
        if content == "lfs_pointer":
            raise LoadError(
                f"{path.name} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in its repository, then copy it again."
            )
        if path.parent == folder:
            found.setdefault(content, []).append(path)
    return found


def _only(paths: list[Path]) -> Path:
    if len(paths) > 1:
        names = listing(path.name for path in paths)
        raise LoadError(f"There are several models here: {names}. Give each its own folder.")
    return paths[0]


def _newest(metas: list[Path]) -> Path:
    """Training leaves one checkpoint per step, numbered at the end of the name."""
    if len({re.sub(r"\d+$", "", path.stem) for path in metas}) > 1:
        return _only(metas)
    return max(metas, key=lambda path: (len(path.stem), path.stem))


def _why_nothing_loads(folder: Path, weights: list[Path]) -> str:
    if weights:
        return (
            f"{weights[0].name} holds weights but no architecture. Put the model's JSON "
            "(`model.to_json()`) beside it, or save the whole model with `model.save()`."
        )
    names = sorted(path.name for path in folder.iterdir())
    if "variables" in names:
        return "This SavedModel's saved_model.pb is missing or damaged. Copy the whole folder."
    if any(CHECKPOINT_PART.search(name) for name in names):
        return (
            "This checkpoint holds weights but no graph. Put its .meta file beside it, "
            "or restore it in the code that trained it and export a SavedModel."
        )
    for name in names:
        if name.endswith(MODEL_SUFFIXES):
            size = (folder / name).stat().st_size
            return (
                f"{name} ({size} bytes) is not a Keras file, SavedModel, frozen graph or "
                "checkpoint. If it is one, it is damaged: copy it again. If not, convert it."
            )
    return "There is no model here. Copy in a Keras file, SavedModel, frozen graph or checkpoint."
