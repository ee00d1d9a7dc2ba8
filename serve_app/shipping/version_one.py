"""Moves a model that is in no numbered folder into the folder 1, since a new version would hide it."""

import json
import posixpath
from contextlib import suppress
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.settings import EvaluationSettings
from deployments.contract.source import DEPLOY_DONE, Source, TagSources
from deployments.prepare.formats.names import stem_of
from deployments.sources.finder import Finder
from serve_app import offline
from serve_app.offline.editing import edited
from serve_app.shipping.folder import TagFolder


def make_version_one(folder: TagFolder) -> None:
    """Copies first and deletes last, so that the model is never missing. A server goes on answering."""
    if not _has_bare_model(folder):
        return
    with folder.locked():
        if not (_has_bare_model(folder) and (found := folder.scan())):  # another deploy may have moved it
            return
        source, store = found.versions[min(found.versions)], folder.store
        if source.problem or source.settings.steps or 1 in folder.versions():
            raise _refusal(folder, source.problem or "It is a pipeline, or has a folder 1 already.")
        model = {file.path: name for name, file in source.files.items() if name.startswith("model/")}
        copies = {path: f"{folder.path}/1/{name.removeprefix('model/')}" for path, name in model.items()}
        is_loose = posixpath.dirname(source.settings_file) == store.root
        copies |= _other_copies(source, folder, is_loose)
        settings = [source.settings_file] if is_loose and found.has_settings else []
        folder.claim(1)
        try:
            for path, target in copies.items():
                store.copy(path, target)
            for path in settings:
                folder.replace("model.yaml", _moved_settings(store.read(path), found, folder))
            store.write(f"{folder.path}/1/{DEPLOY_DONE}", b"")
            _check_is_whole(source, folder)
        except BaseException:
            with suppress(Exception):
                for path in (*copies.values(), *[f"{folder.path}/model.yaml"] * is_loose):
                    store.remove_file(path)
                store.remove(f"{folder.path}/1")
            raise
        for path in (*model, *settings):
            store.remove_file(path)


def _has_bare_model(folder: TagFolder) -> bool:
    finder = Finder(folder.store)
    with suppress(FileNotFoundError):
        beside = [each for each in finder.entries(folder.store.root) if stem_of(each.name) == folder.tag]
        pipelines = (each for each in beside if each.name.endswith((".yaml", ".yml")))
        if finder.model([each for each in beside if not each.is_folder]) or any(
            map(finder.is_pipeline, pipelines)
        ):
            return True
        entries = [each for each in finder.entries(folder.path) if not finder.is_being_deployed(each)]
        return not finder.versions(entries) and bool(finder.model(entries))
    return False


def _other_copies(source: Source, folder: TagFolder, is_loose: bool) -> dict[str, str]:
    """Returns where labels, code and the like must go. They are not moved, as other models may use them."""
    others = {file.path: name for name, file in source.files.items() if not name.startswith("model/")}
    if is_loose:
        root = f"{folder.store.root}/"
        return {path: f"{folder.path}/{path.removeprefix(root)}" for path in others if path.startswith(root)}
    # A version's code sees only the files in the version's own folder.
    code = (path for path, name in others.items() if name.startswith("extra/module/"))
    return {path: f"{folder.path}/1/{posixpath.basename(path)}" for path in code}


def _moved_settings(data: bytes, found: TagSources, folder: TagFolder) -> bytes:
    if not found.gate:
        return data
    paths = {key: each for key, each in relative_gate(found.gate, folder).items() if isinstance(each, str)}
    return edited(
        data, "model.yaml", "evaluation", {key: json.dumps(each) for key, each in paths.items()}, ()
    )


def relative_gate(gate: EvaluationSettings, folder: TagFolder) -> dict[str, Any]:
    """Returns a gate as the tag's model.yaml would state it."""
    values = gate.model_dump(exclude_none=True)
    for key in values.keys() & {"photos", "labels"}:
        if (path := values[key].rpartition("://")[2]).startswith(f"{folder.store.root}/"):
            values[key] = posixpath.relpath(path, folder.path)
    return values


def _check_is_whole(before: Source, folder: TagFolder) -> None:
    after = offline.find_source(f"{folder.location}/1")
    had, has = ({posixpath.basename(file.path) for file in each.files.values()} for each in (before, after))
    if after.problem or had - has:
        raise _refusal(folder, after.problem or f"It would lose {min(had - has)}.")


def _refusal(folder: TagFolder, cause: str) -> LoadError:
    return LoadError(
        f"{folder.tag} has no versions yet, and its model can't be made version 1. {cause} Move it "
        f"into {folder.location}/1/, with its settings as {folder.location}/model.yaml, and deploy again."
    )
