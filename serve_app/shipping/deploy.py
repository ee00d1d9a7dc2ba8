"""Puts files in place as a tag's next version."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.contract.settings_file import read_settings
from deployments.contract.source import DEPLOY_DONE
from deployments.machine.store import Entry, LocalStore, open_store, skim
from deployments.sources.finder import Finder
from serve_app.offline.editing import as_yaml
from serve_app.shipping.folder import TagFolder
from serve_app.shipping.version_one import make_version_one


def deploy(paths: Sequence[Path], folder: TagFolder) -> int:
    """Copies the files in as a new version, and returns its number. Scans skip it until it is whole."""
    files = _files(paths)
    with folder.naming_failures():
        _check_gate(files, folder)
        moved = make_version_one(folder)  # which may be among the files
        version = _claim(folder)
        place = f"{folder.path}/{version}"
        try:
            for name, path in files.items():
                folder.store.upload(moved.get(os.path.abspath(path), str(path)), f"{place}/{name}")
            folder.store.write(f"{place}/{DEPLOY_DONE}", b"")
        except BaseException:
            with suppress(Exception):  # the mark goes last, so scans skip whatever is left
                folder.store.remove(place, first=files)
            raise
    return version


def _files(paths: Sequence[Path]) -> dict[str, Path]:
    """Returns the files to copy, by their names in the version. A folder gives its contents."""
    files: dict[str, Path] = {}

    def visible(folder: str) -> list[Entry]:
        return [each for each in skim(folder) if not each.name.startswith(".")]

    for path in paths:
        inside = (Path(each.path) for each in LocalStore(str(path)).walk(str(path), visible))
        for file in inside if path.is_dir() else [path]:
            name = file.relative_to(path).as_posix() if path.is_dir() else path.name
            if files.setdefault(name, file) != file:
                raise LoadError(f"Both {files[name]} and {file} would become {name}. Leave one out.")
            if not (file.is_file() and os.access(file, os.R_OK)):
                raise LoadError(f"{file} can't be read. Mend it, or remove it.")
    with tempfile.TemporaryDirectory() as scratch:
        for relative, file in files.items():
            (link := Path(scratch, relative)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
        finder = Finder(open_store(scratch))
        if not finder.model(finder.entries(scratch)) and "model.yaml" not in files:
            raise LoadError(
                "There is no model among these files. Name a model's file, or one version's folder."
            )
    return files


def _check_gate(files: dict[str, Path], folder: TagFolder) -> None:
    """Raises if a gate is, or would be, anywhere but in the tag's own settings."""
    if (found := folder.scan()) and found.misplaced_gate and found.gate:
        gate = found.gate.model_dump(exclude_none=True)
        for key in gate.keys() & {"photos", "labels"}:
            if (path := gate[key].rpartition("://")[2]).startswith(f"{folder.store.root}/"):
                gate[key] = os.path.relpath(path, folder.path)
        line = as_yaml({"evaluation": gate}, indent="").strip()
        raise LoadError(f"Nothing was copied. {found.misplaced_gate} Write it as:\n{line}")
    for name in files.keys() & {"model.yaml", "model.yml"}:
        if "evaluation" in read_settings(files[name].read_bytes(), str(files[name])):
            raise LoadError(
                "Nothing was copied. A version can't bring its own gate. "
                f"Move `evaluation` from {files[name]} to {folder.location}/model.yaml."
            )


def _claim(folder: TagFolder) -> int:
    for version in count(max(folder.versions(), default=0) + 1):
        with suppress(FileExistsError):
            folder.claim(version)
            break
    return version
