"""Reads the models folder: which tags and versions it holds, with their files and settings."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings
from deployments.contract.settings_file import merge_settings, read_settings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.prepare import companions
from deployments.prepare.formats.names import may_be_a_model, stem_of
from deployments.supervisor.finder import VERSION, Finder
from deployments.supervisor.store import Entry, Store
from deployments.supervisor.triton_config import TRITON_CONFIG, read_triton_config

_SETTINGS_SUFFIXES = (".yaml", ".yml")
_LABEL_FILES = ("labels.txt", "labels.json")


class Scanner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._finder = Finder(store)

    def scan(self) -> dict[str, TagSources]:
        """Raises when the folder itself can't be read."""
        with self._finder.forgetting():
            return self._root()

    def scan_one(self, tag: str | None = None) -> dict[str, TagSources]:
        """Takes the root as one model: a file, a model's folder, or one version's folder."""
        with self._finder.forgetting():
            return self._one(tag)

    def _root(self) -> dict[str, TagSources]:
        root = self._store.entry(self._store.root)
        if not root.is_folder:
            return self._one()
        entries = self._finder.entries(root.path)
        folders = [entry for entry in entries if entry.is_folder]
        numbered = folders and all(VERSION.fullmatch(entry.name) for entry in folders)
        loose = [entry for entry in entries if self._finder.is_model_file(entry)]
        if self._finder.layout(entries) or (numbered and not loose):
            return self._one()

        tags = self._loose_files(root.path, entries)
        for folder in folders:
            if (found := self._folder(folder.name, folder.path)) and folder.name in tags:
                message = f"Both a folder and a file claim the tag {folder.name!r}. Rename one."
                found = broken(folder.name, message)
            if found:
                tags[folder.name] = found
        for entry in (each for each in entries if not each.is_folder and may_be_a_model(each.name)):
            if (stem := stem_of(entry.name)) not in tags:
                tags[stem] = self._loose_model(stem, root.path, [entry], entries)
        for folder in (
            each for each in folders if each.name in tags and self._settings_file(entries, each.name)
        ):
            warning = f"{folder.name}.yaml is not read. A folder's settings are in {folder.name}/model.yaml."
            tags[folder.name] = _warned(tags[folder.name], [warning])
        return {tag: found for tag, found in sorted(tags.items()) if tag.isprintable()}

    def _one(self, tag: str | None = None) -> dict[str, TagSources]:
        root = self._store.entry(self._store.root)
        parent = posixpath.dirname(root.path)
        if not root.is_folder:
            stem = stem_of(root.name)
            beside = self._finder.entries(parent)
            own = [entry for entry in beside if stem_of(entry.name) == stem]
            files = [entry for entry in own if self._finder.is_model_file(entry, own)] or [root]
            others = (each for each in beside if self._finder.is_model_file(each))
            has_folder = any(
                entry.name in ("model.yaml", *_LABEL_FILES) for entry in beside
            ) and not may_be_a_model(root.name)
            if has_folder and not self._settings_file(beside, stem) and all(each in files for each in others):
                found = self._folder(tag or stem, parent)
            else:
                found = self._loose_model(tag or stem, parent, files, beside)
            return {tag or stem: found} if found else {}
        if VERSION.fullmatch(root.name) and not self._finder.versions(self._finder.entries(root.path)):
            tag = tag or posixpath.basename(parent)
            found = self._folder(tag, parent)
            version = int(root.name)
            return {tag: TagSources({version: found.versions[version]}, found.policy)} if found else {}
        found = self._folder(tag or root.name, root.path)
        return {tag or root.name: found} if found else {}

    def _loose_files(self, folder: str, entries: list[Entry]) -> dict[str, TagSources]:
        by_stem: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            if self._finder.is_model_file(entry, entries):
                by_stem[stem_of(entry.name)].append(entry)
        return {stem: self._loose_model(stem, folder, files, entries) for stem, files in by_stem.items()}

    def _loose_model(self, tag: str, folder: str, files: list[Entry], beside: list[Entry]) -> TagSources:
        stem = stem_of(files[0].name)
        try:
            values = self._settings(self._settings_file(beside, stem))
            policy = merge_settings(values).versions
        except (LoadError, OSError) as error:
            return broken(tag, _describe(error))
        model = {entry.name: entry for entry in files} | self._finder.parts(files, beside)
        # Where several models lie together, a file belongs to the one whose name it starts with.
        is_alone = all(stem_of(each.name) == stem for each in beside if self._finder.is_model_file(each))
        own = [each for each in beside if re.match(rf"{re.escape(stem)}[-_.]", each.name)]
        near = beside if is_alone and not any(each.is_folder for each in beside) else own
        source = _with_companions(self._source(tag, 1, model, [values], [folder]), near)
        return TagSources({1: self._editable_in(source, folder, beside, stem)}, policy)

    def _folder(self, tag: str, folder: str) -> TagSources | None:
        """None for a folder that nobody meant as a model."""
        versions: dict[int, list[Entry]] = {}
        try:
            entries = self._finder.entries(folder)
            versions = self._finder.versions(entries)
            settings_file = self._settings_file(entries, "model")
            model = {} if versions else self._finder.model(entries)
            served = [f"{entry.path}/" for entry in model.values()]
            others = [
                each for each in entries if not any(path.startswith(f"{each.path}/") for path in served)
            ]
            warnings = self._finder.passed_over(others, has_model=bool(versions or model))
            if warnings and not (versions or model):
                raise LoadError(warnings[0])
            if not (versions or model or settings_file):
                return None
            values = _with_found_labels(self._settings(settings_file), entries, {})
            values, labels = self._with_triton_config(values, entries, warnings)
            policy = merge_settings(values).versions
        except (LoadError, OSError) as error:
            return broken(tag, _describe(error), *versions)
        if not settings_file and self._settings_file(entries, tag):
            warnings.append(f"{tag}/{tag}.yaml is not read. Rename it to model.yaml.")
        if versions:
            sources = {
                number: self._version(tag, number, found, values) for number, found in versions.items()
            }
        else:
            source = self._source(tag, 1, model, [values], [folder], entries)
            sources = {1: self._editable_in(source, folder, entries)}
        sources = {number: _with_companions(each, entries, labels) for number, each in sources.items()}
        return _warned(TagSources(sources, policy), warnings)

    def _with_triton_config(
        self, values: dict[str, Any], entries: list[Entry], warnings: list[str]
    ) -> tuple[dict[str, Any], str | None]:
        """Also gives the name of its labels file, and adds to `warnings`. The settings win over it."""
        names = {entry.name: entry for entry in entries if not entry.is_folder}
        if TRITON_CONFIG not in names:
            return values, None
        config = self._finder.read("triton", names[TRITON_CONFIG], read_triton_config)
        warnings += config.warnings
        if config.labels_file and config.labels_file not in names:
            warnings.append(
                f"{TRITON_CONFIG} names {config.labels_file!r}, which is not beside it. Copy it there."
            )
        if config.serve and isinstance(own := values.get("versions", {}), dict):
            values = values | {"versions": {"serve": config.serve} | own}
        return values, config.labels_file

    def _version(self, tag: str, number: int, folders: list[Entry], inherited: dict[str, Any]) -> Source:
        path = folders[0].path
        try:
            if len(folders) > 1:
                names = " and ".join(folder.name for folder in folders)
                raise LoadError(f"The folders {names} are both version {number}. Remove one.")
            entries = self._finder.entries(path)
            values = _with_found_labels(
                self._settings(self._settings_file(entries, "model")), entries, inherited
            )
            model = self._finder.model(entries)
        except (LoadError, OSError) as error:
            return Source(tag, number, problem=_describe(error))
        source = self._source(
            tag, number, model, [inherited, values], [path, posixpath.dirname(path)], entries
        )
        if "versions" in values:
            source = replace(
                source, warnings=("`versions` has no effect in a version's settings. Move it to the tag's.",)
            )
        source = self._editable_in(_with_companions(source, entries), path, entries)
        return replace(source, inherits_settings="image" in inherited)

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

    def _settings_file(self, entries: list[Entry], stem: str) -> Entry | None:
        names = [stem + suffix for suffix in _SETTINGS_SUFFIXES]
        return next((entry for entry in entries if entry.name in names), None)

    def _settings(self, entry: Entry | None) -> dict[str, Any]:
        if entry is None:
            return {}
        name = entry.path.removeprefix(self._store.root + "/")
        return self._finder.read(
            "settings", entry, lambda data: read_settings(data, name if name != entry.path else entry.name)
        )


def _with_found_labels(
    values: dict[str, Any], entries: list[Entry], inherited: dict[str, Any]
) -> dict[str, Any]:
    """A labels file in the folder counts as named, unless the settings beside it say otherwise."""
    output = values.get("output", {})
    names = {entry.name for entry in entries}
    named = inherited.get("output", {}).get("labels")
    found = next((name for name in (named, *_LABEL_FILES) if isinstance(name, str) and name in names), None)
    return values | {"output": {"labels": found} | output} if found else values


def _with_companions(source: Source, entries: list[Entry], labels_file: str | None = None) -> Source:
    """Only those that could tell what the settings don't, since a change to any of them reloads the model."""
    image, output = source.settings.image, source.settings.output
    lacks_labels = not (output.labels or output.alphabet)
    files = {entry.name: entry for entry in entries if not entry.is_folder}
    names = companions.choose_companions(files, lacks_labels and not labels_file, not image.states_scale)
    names += [labels_file] if labels_file in files and labels_file and lacks_labels else []
    found = {f"{companions.FOLDER}/{name}": SourceFile(files[name].path, files[name].stamp) for name in names}
    return replace(source, files=found | source.files)


def _warned(found: TagSources, warnings: list[str]) -> TagSources:
    versions = {
        number: replace(each, warnings=(*each.warnings, *warnings)) for number, each in found.versions.items()
    }
    return replace(found, versions=versions)


def broken(tag: str, problem: str, *versions: int) -> TagSources:
    return TagSources({n: Source(tag, n, {}, Settings(), problem) for n in versions or (1,)}, None)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError):
        name = posixpath.basename(str(error.filename or "A file"))
        return f"{name} can't be read: {error.strerror or type(error).__name__}."
    return str(error)
