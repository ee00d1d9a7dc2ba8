"""Reads the models folder: which tags and versions it holds, with their files and settings."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.settings import OF_THE_TAG, CaptureSettings, Settings
from deployments.contract.settings_file import merge_settings
from deployments.contract.source import Source, TagSources
from deployments.machine.store import Entry, Store, absolute, is_within
from deployments.prepare import companions
from deployments.prepare.formats.names import may_be_a_model, stem_of
from deployments.sources import gates
from deployments.sources.code import CodeReader
from deployments.sources.finder import VERSION, Finder
from deployments.sources.settings_files import SETTINGS_SUFFIXES, SettingsFiles, settings_file_in
from deployments.sources.triton_config import TRITON_CONFIG, read_triton_config
from deployments.sources.version_files import VersionFiles, with_companions, with_found_labels

_WORD_END = re.compile(r"[-_.]")


class Scanner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._finder = Finder(store)
        self._code = CodeReader(store, self._finder)
        self._settings = SettingsFiles(store, self._finder)
        self._files = VersionFiles(store, self._finder)
        self.root = store.root

    @property
    def unread(self) -> dict[str, str]:
        """Why the last scan could not read each of these paths. What it says of them proves nothing."""
        return self._finder.unread

    def scan(self) -> dict[str, TagSources]:
        """Returns the folder's models by tag. Raises when the folder itself can't be read."""
        with self._finder.scanning():
            return self._root()

    def scan_one(self, tag: str | None = None) -> dict[str, TagSources]:
        """Takes the root as one model: a file, a model's folder, or one version's folder."""
        with self._finder.scanning():
            return self._one(tag)

    def _root(self) -> dict[str, TagSources]:
        root = self._store.entry(self._store.root)
        if not root.is_folder:
            return self._one()
        entries = self._finder.entries(root.path)
        folders = [entry for entry in entries if entry.is_folder]
        numbered = folders and all(VERSION.fullmatch(entry.name) for entry in folders)
        loose = self._finder.loose_files(entries)
        if self._finder.layout(loose) or (numbered and not loose):
            return self._one()

        settings = [entry for entry in entries if entry.name.endswith(SETTINGS_SUFFIXES)]
        tags = {
            each.name: found
            for each in folders
            if (found := self._folder(each.name, each.path, settings_file_in(settings, each.name)))
        }
        models: dict[str, list[Entry]] = defaultdict(list)
        for entry in loose:
            models[stem_of(entry.name)].append(entry)
        for tag in tags.keys() & models.keys():
            message = f"Both a folder and a file claim the tag {tag!r}. Rename one."
            tags[tag] = broken(tag, message, *tags[tag].versions, folder=f"{root.path}/{tag}")
        for entry in (each for each in entries if not each.is_folder and may_be_a_model(each.name)):
            models.setdefault(stem_of(entry.name), [entry])
        for entry in settings:
            if (
                (tag := stem_of(entry.name)) not in models
                and tag not in tags
                and self._finder.is_pipeline(entry)
            ):
                models[tag] = [entry]
        tags = self._loose_models(models, root.path, entries) | tags
        return {tag: found for tag, found in sorted(tags.items()) if tag.isprintable()}

    def _one(self, tag: str | None = None) -> dict[str, TagSources]:
        root = self._store.entry(self._store.root)
        parent = posixpath.dirname(root.path)
        if not root.is_folder:
            stem = stem_of(root.name)
            beside = self._finder.entries(parent)
            own = [entry for entry in beside if stem_of(entry.name) == stem]
            files = self._finder.loose_files(own) or [root]
            others = (each for each in beside if self._finder.is_model_file(each))
            has_folder = any(
                entry.name in ("model.yaml", *companions.LABEL_FILES) for entry in beside
            ) and not may_be_a_model(root.name)
            if has_folder and not settings_file_in(beside, stem) and all(each in files for each in others):
                found = self._folder(tag or stem, parent)
            else:
                found = self._loose_models({tag or stem: files}, parent, beside)[tag or stem]
            return {tag or stem: found} if found else {}
        if VERSION.fullmatch(root.name) and not self._finder.versions(self._finder.entries(root.path)):
            tag = tag or posixpath.basename(parent)
            found = self._folder(tag, parent)
            version = int(root.name)
            if found and version in found.versions:
                found = replace(found, versions={version: found.versions[version]})
            return {tag: found} if found else {}
        found = self._folder(tag or root.name, root.path)
        return {tag or root.name: found} if found else {}

    def _loose_models(
        self, models: dict[str, list[Entry]], folder: str, beside: list[Entry]
    ) -> dict[str, TagSources]:
        """Reads loose models, given each tag's files. One pass serves all, as `beside` may be long."""
        if not models:
            return {}
        parts = list(
            self._finder.parts([each for files in models.values() for each in files], beside).values()
        )
        stems = {stem_of(each.name) for each in beside if self._finder.is_model_file(each)}
        # `deploy` makes a folder of the model's own name before it moves the model in.
        is_flat = not any(each.is_folder and each.name not in stems for each in beside)
        # Where several models lie together, a file belongs to the one whose name it starts with.
        own: dict[str, list[Entry]] = {stem_of(files[0].name): [] for files in models.values()}
        for entry in beside:
            for mark in _WORD_END.finditer(name := entry.name):
                own.get(name[: mark.start()], []).append(entry)
        tags = {}
        for tag, files in models.items():
            stem = stem_of(files[0].name)
            model = {entry.name: entry for entry in files} | self._finder.parts(files, parts)
            near = beside if is_flat and stems <= {stem} else own[stem]
            # A repository has folders of data too, so its code need only have no other model to belong to.
            others = (each for each in beside if each.is_folder and each.name != stem)
            has_code = stems <= {stem} and self._code.may_be_among(beside)
            is_alone = has_code and not any(map(self._finder.may_hold_a_model, others))
            tags[tag] = self._loose_model(tag, stem, folder, model, near, beside if is_alone else own[stem])
        return tags

    def _loose_model(
        self, tag: str, stem: str, folder: str, model: dict[str, Entry], near: list[Entry], code: list[Entry]
    ) -> TagSources:
        try:
            settings = merge_settings(values := self._settings.read(file := settings_file_in(near, stem)))
            verdicts, capture = self._finder.verdicts(f"{folder}/{tag}"), self._capture(tag, settings)
        except (LoadError, OSError) as error:
            return broken(tag, self._finder.describe(error))
        source = self._with_code(
            with_companions(self._files.source(tag, 1, model, [values], [folder]), near), folder, code
        )
        return TagSources(
            {
                1: replace(
                    self._editable_in(source, folder, near, stem), location=next(iter(model.values())).path
                )
            },
            settings.versions,
            gate=settings.evaluation and gates.located(self._store, folder, settings.evaluation),
            verdicts=verdicts,
            folder=f"{folder}/{tag}",
            has_settings=bool(file),
            capture=capture,
        )

    def _capture(self, tag: str, settings: Settings) -> CaptureSettings | None:
        if not (capture := settings.capture):
            return None
        to = absolute(capture.to).rstrip("/")
        if is_within(f"{to}/{tag}", self._store.location):
            raise LoadError("`capture.to` is inside the models folder. Name a folder outside it.")
        return capture.model_copy(update={"to": to})

    def _folder(self, tag: str, folder: str, beside: Entry | None = None) -> TagSources | None:
        """Reads a tag's folder, or returns None if nobody meant it as one. `beside` is a stray TAG.yaml."""
        versions: dict[int, list[Entry]] = {}
        try:
            entries = [
                each for each in self._finder.entries(folder) if not self._finder.is_being_deployed(each)
            ]
            versions = self._finder.versions(entries)
            settings_file = settings_file_in(entries, "model")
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
            verdicts = self._finder.verdicts(folder)
            values = self._settings.read(settings_file, holds_back=len(versions) > 1 or bool(verdicts))
            values = with_found_labels(values, entries, {})
            values, labels = self._with_triton_config(values, entries, warnings)
            capture = self._capture(tag, settings := merge_settings(values))
            inside = None if tag == "model" else settings_file_in(entries, tag)
            own = [self._settings.of_version(versions[number][0]) for number in sorted(versions)]
            path, gate = next(self._settings.gates([settings_file, inside, beside, *own]), ("", None))
        except (LoadError, OSError) as error:
            return broken(tag, self._finder.describe(error, folder), *versions, folder=folder)
        if inside and not settings_file:
            warnings.append(f"{tag}/{tag}.yaml is not read. Rename it to model.yaml.")
        if beside:
            warnings.append(f"{tag}.yaml is not read. A folder's settings are in {tag}/model.yaml.")
        if versions:
            sources = {
                number: self._version(tag, number, found, values) for number, found in versions.items()
            }
        else:
            source = self._files.source(tag, 1, model, [values], [folder], entries)
            sources = {1: self._editable_in(self._with_code(source, folder, entries), folder, entries)}
        sources = {
            number: with_companions(each, entries + self._beside_model(each), labels)
            for number, each in sources.items()
        }
        gate, misplaced = gates.adopted(self._store, folder, path, gate) if gate else (None, None)
        found = TagSources(
            sources, settings.versions, gate, misplaced, verdicts, folder, bool(settings_file), capture
        )
        return _warned(found, [*warnings, misplaced] if misplaced else warnings)

    def _with_triton_config(
        self, values: dict[str, Any], entries: list[Entry], warnings: list[str]
    ) -> tuple[dict[str, Any], str | None]:
        """Returns the settings laid over Triton's config, and its labels file. Adds to `warnings`."""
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
            values = with_found_labels(
                self._settings.read(settings_file_in(entries, "model")), entries, inherited
            )
            model = self._finder.model(entries)
        except (LoadError, OSError) as error:
            return broken(tag, self._finder.describe(error, path), number, folder=path).versions[number]
        source = self._files.source(
            tag, number, model, [inherited, values], [path, posixpath.dirname(path)], entries
        )
        ignored = [key for key in OF_THE_TAG if key in values and (key != "evaluation" or key in inherited)]
        advice = "has no effect in a version's settings. Move it to the tag's."
        source = replace(source, warnings=tuple(f"`{key}` {advice}" for key in ignored))
        source = self._editable_in(
            self._with_code(with_companions(source, entries), path, entries), path, entries
        )
        return replace(source, inherits_settings="image" in inherited)

    def _beside_model(self, source: Source) -> list[Entry]:
        """Lists the folder of the model's main file, which an exporter may have put in a subfolder."""
        main = (file.path for name, file in source.files.items() if posixpath.dirname(name) == "model")
        return next((self._finder.entries(posixpath.dirname(path)) for path in main), [])

    def _with_code(self, source: Source, folder: str, entries: list[Entry]) -> Source:
        try:
            return (
                source
                if source.problem or source.settings.steps
                else self._code.added(source, folder, entries)
            )
        except OSError as error:
            return replace(source, problem=self._finder.describe(error, folder))

    def _editable_in(self, source: Source, folder: str, entries: list[Entry], stem: str = "model") -> Source:
        found = settings_file_in(entries, stem)
        return replace(
            source, settings_file=found.path if found else f"{folder}/{stem}.yaml", location=folder
        )


def _warned(found: TagSources, warnings: list[str]) -> TagSources:
    versions = {
        number: replace(each, warnings=(*each.warnings, *warnings)) for number, each in found.versions.items()
    }
    return replace(found, versions=versions)


def broken(tag: str, problem: str, *versions: int, folder: str = "") -> TagSources:
    """Returns a tag whose versions all have `problem`. `folder` ties later failed reads to the tag."""
    place = folder and f"{folder}/model.yaml"
    return TagSources(
        {n: Source(tag, n, problem=problem, settings_file=place) for n in versions or (1,)}, None
    )
