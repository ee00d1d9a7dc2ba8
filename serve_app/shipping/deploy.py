"""Puts files in place as a tag's next version."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.contract.source import DEPLOY_BEGUN, DEPLOY_DONE
from deployments.machine.store import Entry, LocalStore, open_store, skim
from deployments.prepare.formats.names import stem_of
from deployments.sources.finder import VERSION, Finder
from serve_app.shipping.folder import TagFolder


def deploy(paths: Sequence[Path], folder: TagFolder) -> int:
    """Copies the files in as a new version, and returns its number. Scans skip it until it is whole."""
    files = _files(paths)
    with folder.naming_failures():
        check_has_versions(folder)
        version = _claim(folder)
        place = f"{folder.path}/{version}"
        try:
            for name, path in files.items():
                folder.store.upload(str(path), f"{place}/{name}")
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


def check_has_versions(folder: TagFolder) -> None:
    """Raises if the tag's model is in no numbered folder, since a new version would hide it for good."""
    finder = Finder(folder.store)
    with suppress(FileNotFoundError):
        loose = [
            each
            for each in finder.loose_files(finder.entries(folder.store.root))
            if stem_of(each.name) == folder.tag
        ]
        if not loose and not any(VERSION.fullmatch(each.name) for each in finder.entries(folder.path)):
            loose = list(finder.model(finder.entries(folder.path)).values())
        if loose:
            raise LoadError(
                f"{folder.tag} has no versions yet: its model is {loose[0].name}. Move that into "
                f"{folder.location}/1/, with its settings as {folder.location}/model.yaml, and deploy again."
            )


def _claim(folder: TagFolder) -> int:
    """Claims the next version by making its mark, a file that only one writer can create."""
    note = b"tagserve deploy made this version. It is served once .deploy-done is here too.\n"
    for version in count(max(folder.versions(), default=0) + 1):
        with suppress(FileExistsError):
            folder.store.write(f"{folder.path}/{version}/{DEPLOY_BEGUN}", note, exclusive=True)
            break
    return version
