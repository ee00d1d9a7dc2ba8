"""Reads the models folder: which tags and versions it holds, with their files and settings."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings
from deployments.contract.settings_file import merge_settings, read_settings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.prepare.formats import all_formats, is_lfs_pointer, recognise
from deployments.prepare.formats.base import HEAD_BYTES, FolderLayout, Format
from deployments.prepare.formats.names import is_meant_as_a_model, stem_of
from deployments.supervisor.store import Entry, Store

Value = TypeVar("Value")

# Hidden files, what tools leave behind, and copies that are still under way.
_IGNORED = re.compile(
    r"\..*|__pycache__|__MACOSX|lost\+found|temp-.*|.*(~|\.(tmp|temp|part|partial|crdownload|bak))"
)
_VERSION = re.compile(r"[0-9]{1,18}")
_SETTINGS_SUFFIXES = (".yaml", ".yml")
_LABEL_FILES = ("labels.txt", "labels.json")
_DEEPEST_EXPORT = 2


class Scanner:
    """Remembers what it has read, so that a scan of an unchanged folder opens no file."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[tuple[str, Entry], Any] = {}
        self._seen: dict[tuple[str, Entry], Any] = {}

    def scan(self) -> dict[str, TagSources]:
        """Raises when the folder itself can't be read."""
        with self._forgetting():
            return self._root()

    def scan_one(self, tag: str | None = None) -> dict[str, TagSources]:
        """Takes the root as one model: a file, a model's folder, or one version's folder."""
        with self._forgetting():
            return self._one(tag)

    @contextmanager
    def _forgetting(self) -> Iterator[None]:
        """Drops what a whole scan did not come across."""
        self._known, self._seen = self._known | self._seen, {}
        yield
        self._known = {}

    def _root(self) -> dict[str, TagSources]:
        root = self._store.entry(self._store.root)
        if not root.is_folder:
            return self._one()
        entries = self._list(root.path)
        folders = [entry for entry in entries if entry.is_folder]
        numbered = folders and all(_VERSION.fullmatch(entry.name) for entry in folders)
        loose = [entry for entry in entries if self._is_model_file(entry)]
        if self._layout(entries) or (numbered and not loose):
            return self._one()

        tags = self._loose_files(root.path, entries)
        for folder in folders:
            if (found := self._folder(folder.name, folder.path)) and folder.name in tags:
                message = f"Both a folder and a file claim the tag {folder.name!r}. Rename one."
                found = broken(folder.name, message)
            if found:
                tags[folder.name] = found
        return {tag: found for tag, found in sorted(tags.items()) if tag.isprintable()}

    def _one(self, tag: str | None = None) -> dict[str, TagSources]:
        root = self._store.entry(self._store.root)
        parent = posixpath.dirname(root.path)
        if not root.is_folder:
            stem = stem_of(root.name)
            beside = [entry for entry in self._list(parent) if stem_of(entry.name) == stem]
            files = [entry for entry in beside if self._is_model_file(entry, beside)] or [root]
            others = (each for each in self._list(parent) if self._is_model_file(each))
            has_folder = any(entry.name in ("model.yaml", *_LABEL_FILES) for entry in self._list(parent))
            if has_folder and not self._settings_file(beside, stem) and all(each in files for each in others):
                found = self._folder(tag or stem, parent)
            else:
                found = self._loose_model(tag or stem, parent, files, beside)
            return {tag or stem: found} if found else {}
        if _VERSION.fullmatch(root.name) and not self._versions(self._list(root.path)):
            tag = tag or posixpath.basename(parent)
            found = self._folder(tag, parent)
            version = int(root.name)
            return {tag: TagSources({version: found.versions[version]}, found.policy)} if found else {}
        found = self._folder(tag or root.name, root.path)
        return {tag or root.name: found} if found else {}

    def _loose_files(self, folder: str, entries: list[Entry]) -> dict[str, TagSources]:
        by_stem: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            if self._is_model_file(entry, entries):
                by_stem[stem_of(entry.name)].append(entry)
        return {stem: self._loose_model(stem, folder, files, entries) for stem, files in by_stem.items()}

    def _loose_model(self, tag: str, folder: str, files: list[Entry], beside: list[Entry]) -> TagSources:
        stem = stem_of(files[0].name)
        try:
            values = self._settings(self._settings_file(beside, stem))
            policy = merge_settings(values).versions
        except (LoadError, OSError) as error:
            return broken(tag, _describe(error))
        model = {entry.name: entry for entry in files}
        source = self._source(tag, 1, model, [values], [folder])
        return TagSources({1: self._editable_in(source, folder, beside, stem)}, policy)

    def _folder(self, tag: str, folder: str) -> TagSources | None:
        """None for a folder that nobody meant as a model."""
        versions: dict[int, list[Entry]] = {}
        try:
            entries = self._list(folder)
            versions = self._versions(entries)
            settings_file = self._settings_file(entries, "model")
            model = {} if versions else self._model_files(entries)
            if not (versions or model or settings_file):
                return None
            values = _with_found_labels(self._settings(settings_file), entries, {})
            policy = merge_settings(values).versions
        except (LoadError, OSError) as error:
            return broken(tag, _describe(error), *versions)
        if not versions:
            source = self._source(tag, 1, model, [values], [folder], entries)
            return TagSources({1: self._editable_in(source, folder, entries)}, policy)
        sources = {number: self._version(tag, number, found, values) for number, found in versions.items()}
        return TagSources(sources, policy)

    def _version(self, tag: str, number: int, folders: list[Entry], inherited: dict[str, Any]) -> Source:
        path = folders[0].path
        try:
            if len(folders) > 1:
                names = " and ".join(folder.name for folder in folders)
                raise LoadError(f"The folders {names} are both version {number}. Remove one.")
            entries = self._list(path)
            values = _with_found_labels(
                self._settings(self._settings_file(entries, "model")), entries, inherited
            )
            model = self._model_files(entries)
        except (LoadError, OSError) as error:
            return Source(tag, number, problem=_describe(error))
        source = self._source(
            tag, number, model, [inherited, values], [path, posixpath.dirname(path)], entries
        )
        return replace(self._editable_in(source, path, entries), inherits_settings="image" in inherited)

    def _editable_in(self, source: Source, folder: str, entries: list[Entry], stem: str = "model") -> Source:
        found = self._settings_file(entries, stem)
        return replace(source, settings_file=found.path if found else f"{folder}/{stem}.yaml")

    def _source(
        self,
        tag: str,
        version: int,
        model: dict[str, Entry],
        values: list[dict[str, Any]],
        folders: list[str],
        beside: list[Entry] | None = None,
    ) -> Source:
        """Files that the settings name are looked for in `folders`, in that order."""
        files = {f"model/{name}": SourceFile(entry.path, entry.stamp) for name, entry in model.items()}

        def take(key: str, name: str, place: str) -> str:
            entry = self._find(key, name, folders)
            files[f"extra/{place}/{entry.name}"] = SourceFile(entry.path, entry.stamp)
            return f"extra/{place}/{entry.name}"

        try:
            settings = merge_settings(*values)
            changes: dict[str, Any] = {
                "examples": {
                    take("examples", name, f"example-{number}"): expected
                    for number, (name, expected) in enumerate(settings.examples.items())
                }
            }
            if isinstance(labels := settings.output.labels, str):
                update = {"labels": take("output.labels", labels, "labels")}
                changes["output"] = settings.output.model_copy(update=update)
            if settings.module:
                name = settings.module if "." in settings.module else f"{settings.module}.py"
                changes["module"] = take("module", name, "module")
                # It may import or read whatever lies beside it in the model's folder.
                for entry in beside or []:
                    if not (
                        entry.is_folder or entry in model.values() or entry.name.endswith(_SETTINGS_SUFFIXES)
                    ):
                        take("module", entry.name, "module")
        except (LoadError, OSError) as error:
            return Source(tag, version, files, problem=_describe(error))
        empty = None if model else "There is no model in this folder yet. Copy one in."
        settings = settings.model_copy(update=changes)
        return Source(tag, version, files, settings, empty, store=self._store.location)

    def _find(self, key: str, name: str, folders: list[str]) -> Entry:
        for folder in folders:
            try:
                entry = self._store.entry(posixpath.normpath(posixpath.join(folder, name.replace("\\", "/"))))
            except (FileNotFoundError, NotADirectoryError):
                continue
            if not entry.is_folder:
                return entry
        raise LoadError(f"{key}: there is no file {name!r} beside the settings. Copy it there.")

    def _versions(self, entries: list[Entry]) -> dict[int, list[Entry]]:
        versions: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            if entry.is_folder and _VERSION.fullmatch(entry.name):
                versions[int(entry.name)].append(entry)
        # Numbered folders of training images may lie beside a model.
        if any(map(self._is_model_file, entries)) and not any(
            self._model_files(self._list(found[0].path)) for found in versions.values()
        ):
            return {}
        return versions

    def _model_files(self, entries: list[Entry], depth: int = 0) -> dict[str, Entry]:
        """By their names within the model."""
        files = {entry.name: entry for entry in entries if self._is_model_file(entry, entries)}
        folders = [entry for entry in entries if entry.is_folder]
        layouts = [each.layout for each in all_formats() if each.layout]
        # Its weights show such a model even when its main file is missing or damaged.
        by_weights = (each for each in layouts if any(entry.name == each.folders[0] for entry in folders))
        if layout := self._layout(entries) or next(by_weights, None):
            for folder in (entry for entry in folders if entry.name in layout.folders):
                files |= self._tree(folder, folder.name)
        elif not files and depth < _DEEPEST_EXPORT:
            # Exporters add a folder or two of their own, such as export/1700000000/.
            inner = [self._model_files(self._list(folder.path), depth + 1) for folder in folders]
            exports = [found for found in inner if any(each.main_file in found for each in layouts)]
            return exports[-1] if exports and (depth or len(exports) == 1) else {}
        return files

    def _tree(self, folder: Entry, prefix: str) -> dict[str, Entry]:
        files: dict[str, Entry] = {}
        for entry in self._list(folder.path):
            name = f"{prefix}/{entry.name}"
            files |= self._tree(entry, name) if entry.is_folder else {name: entry}
        return files

    def _layout(self, entries: list[Entry]) -> FolderLayout | None:
        """Of the model that takes up this whole folder, if there is one."""
        found = (self._identify(entry)[0] for entry in entries if not entry.is_folder)
        return next((each.layout for each in found if each and each.layout), None)

    def _is_model_file(self, entry: Entry, beside: list[Entry] | None = None) -> bool:
        if entry.is_folder:
            return False
        if is_meant_as_a_model(entry.name, (each.name for each in beside or [])):
            return True
        found, is_pointer = self._identify(entry)
        if is_pointer:  # as likely a photo or a table as a model
            return not re.search(r"\.(jpe?g|png|gif|webp|csv|txt|npz|npy|zip|mp4)$", entry.name, re.I)
        return found is not None

    def _identify(self, entry: Entry) -> tuple[Format | None, bool]:
        """Its format, and whether it is a Git LFS pointer."""
        try:
            return self._read("head", entry, lambda head: (recognise(head), is_lfs_pointer(head)), HEAD_BYTES)
        except (PermissionError, FileNotFoundError):
            return None, False

    def _settings_file(self, entries: list[Entry], stem: str) -> Entry | None:
        names = [stem + suffix for suffix in _SETTINGS_SUFFIXES]
        return next((entry for entry in entries if entry.name in names), None)

    def _settings(self, entry: Entry | None) -> dict[str, Any]:
        if entry is None:
            return {}
        name = entry.path.removeprefix(self._store.root + "/")
        return self._read(
            "settings", entry, lambda data: read_settings(data, name if name != entry.path else entry.name)
        )

    def _read(self, purpose: str, entry: Entry, parse: Callable[[bytes], Value], size: int = -1) -> Value:
        key = purpose, entry
        if key not in self._seen:
            if key in self._known:
                self._seen[key] = self._known[key]
            else:
                with self._store.open(entry.path) as file:
                    self._seen[key] = parse(file.read(size))
        value: Value = self._seen[key]
        return value

    def _list(self, folder: str) -> list[Entry]:
        return [entry for entry in self._store.entries(folder) if not _IGNORED.fullmatch(entry.name)]


def _with_found_labels(
    values: dict[str, Any], entries: list[Entry], inherited: dict[str, Any]
) -> dict[str, Any]:
    """A labels file in the folder counts as named, unless the settings beside it say otherwise."""
    output = values.get("output", {})
    names = {entry.name for entry in entries}
    named = inherited.get("output", {}).get("labels")
    found = next((name for name in (named, *_LABEL_FILES) if isinstance(name, str) and name in names), None)
    return values | {"output": {"labels": found} | output} if found else values


def broken(tag: str, problem: str, *versions: int) -> TagSources:
    return TagSources({n: Source(tag, n, {}, Settings(), problem) for n in versions or (1,)}, None)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError):
        name = posixpath.basename(str(error.filename or "A file"))
        return f"{name} can't be read: {error.strerror or type(error).__name__}."
    return str(error)
