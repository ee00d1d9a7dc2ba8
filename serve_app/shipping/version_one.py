"""Moves a model that is in no numbered folder into the folder 1, since a new version would hide it."""

import json
import os
import posixpath
import shlex
from contextlib import suppress
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.contract.settings_file import read_settings
from deployments.contract.source import DEPLOY_DONE, Source, TagSources
from deployments.prepare.formats.names import stem_of
from deployments.sources.finder import Finder
from serve_app import offline
from serve_app.offline.editing import edited
from serve_app.shipping.folder import TagFolder


def make_version_one(folder: TagFolder) -> dict[str, str]:
    """Copies first and deletes last, so that the model is never missing. Returns where its files went."""
    if not _movable(folder):
        return {}
    with folder.locked():
        if not (found := _movable(folder)):  # another deploy has moved it
            return {}
        source, store = found.versions[1], folder.store
        moved = {path: f"{folder.path}/1/{name}" for name, path in _model_files(source).items()}
        is_loose = posixpath.dirname(source.settings_file) == store.root
        copies = moved | _other_copies(source, folder, is_loose)
        settings = [source.settings_file] if is_loose and found.has_settings else []
        folder.claim(1)
        try:
            for path, target in copies.items():
                store.copy(path, target)
            for path in settings:
                folder.replace("model.yaml", _moved_settings(store.read(path)))
            store.write(f"{folder.path}/1/{DEPLOY_DONE}", b"")
            _check_is_whole(source, folder)
        except BaseException:
            with suppress(Exception):
                for path in (*copies.values(), *[f"{folder.path}/model.yaml"] * is_loose):
                    store.remove_file(path)
                store.remove(f"{folder.path}/1")
            raise
        for path in {_link_or_file(each, folder) for each in (*moved, *settings)}:
            store.remove_file(path)
    return moved


def _movable(folder: TagFolder) -> TagSources | None:
    """Returns the tag if its model is in no numbered folder. Raises if that can't be moved."""
    if not (_has_bare_model(folder) and (found := folder.scan())):
        return None
    source = found.versions[min(found.versions)]
    if source.problem or source.settings.steps:
        raise _refusal(folder, source.problem or "It is a pipeline.")
    if 1 in folder.versions():
        raise _refusal(folder, "Another folder has the name 1, so rename or delete that.")
    deleted = {os.path.realpath(each) for each in _model_files(source).values() if not os.path.islink(each)}
    for tag, other in offline.scan(folder.store.location).items() if folder.is_local else ():
        paths = (file.path for each in other.versions.values() for file in each.files.values())
        if tag != folder.tag and deleted & set(map(os.path.realpath, paths)):
            raise _refusal(folder, f"The tag {tag} uses its files too, so give that tag a copy.")
    return found


def _model_files(source: Source) -> dict[str, str]:
    files = source.files.items()
    return {name.removeprefix("model/"): file.path for name, file in files if name.startswith("model/")}


def _link_or_file(path: str, folder: TagFolder) -> str:
    """Returns the link in the tag's folder that leads to a file, since what lies beyond is not ours."""
    within = (str(each) for each in reversed(Path(path).parents) if str(each).startswith(f"{folder.path}/"))
    return next(filter(os.path.islink, within), path) if folder.is_local else path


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
    home = posixpath.dirname(source.settings_file)
    training = {path: f"{folder.path}/1/{posixpath.relpath(path, home)}" for path in source.code}
    if is_loose:
        root = f"{folder.store.root}/"
        return training | {
            path: f"{folder.path}/{path.removeprefix(root)}" for path in others if path.startswith(root)
        }
    # A version's code sees only the files in the version's own folder.
    code = (path for path, name in others.items() if name.startswith("extra/module/"))
    return training | {path: f"{folder.path}/1/{posixpath.basename(path)}" for path in code}


def _moved_settings(data: bytes) -> bytes:
    """Returns a loose model's settings, with the gate's relative paths leading out of the new folder."""
    gate = read_settings(data, "model.yaml").get("evaluation", {})
    paths = {key: gate[key] for key in gate.keys() & {"photos", "labels"}}
    values = {
        key: json.dumps(f"../{each}") for key, each in paths.items() if each[:1] != "/" and "://" not in each
    }
    return edited(data, "model.yaml", "evaluation", values, ()) if values else data


def _check_is_whole(before: Source, folder: TagFolder) -> None:
    after = offline.find_source(f"{folder.location}/1")
    had, has = ({posixpath.basename(file.path) for file in each.files.values()} for each in (before, after))
    if after.problem or had - has:
        raise _refusal(folder, after.problem or f"It would lose {min(had - has)}.")
    if {each.meaning for each in before.hints.findings} != {each.meaning for each in after.hints.findings}:
        raise LoadError(
            f"{folder.tag} takes its classes from a dataset that can't move with it into version 1. "
            f"Save them first, and deploy again: tagserve calibrate {shlex.quote(before.location)} --write"
        )


def _refusal(folder: TagFolder, cause: str) -> LoadError:
    return LoadError(
        f"{folder.tag} has no versions yet, and its model can't be made version 1. {cause} Move it "
        f"into {folder.location}/1/, with its settings as {folder.location}/model.yaml, and deploy again."
    )
