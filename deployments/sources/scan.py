"""Reads the models folder: which tags and versions it holds, with their files and settings."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.settings import OF_THE_TAG, Settings
from deployments.contract.settings_file import merge_settings
from deployments.contract.source import CALIBRATION, Source, SourceFile, TagSources
from deployments.evaluation.photos import is_photo
from deployments.machine.store import Entry, Store, absolute, is_within
from deployments.prepare import companions
from deployments.prepare.formats.names import may_be_a_model, stem_of
from deployments.sources import gates
from deployments.sources.code import CodeReader
from deployments.sources.finder import VERSION, Finder
from deployments.sources.settings_files import SETTINGS_SUFFIXES, SettingsFiles, settings_file_in
from deployments.sources.triton_config import TRITON_CONFIG, read_triton_config

_MOST_CALIBRATION_PHOTOS = 500
_WORD_END = re.compile(r"[-_.]")


class Scanner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._finder = Finder(store)
        self._code = CodeReader(store, self._finder)
        self._settings = SettingsFiles(store, self._finder)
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
            verdicts = self._finder.verdicts(f"{folder}/{tag}")
        except (LoadError, OSError) as error:
            return broken(tag, self._describe(error))
        source = self._with_code(
            _with_companions(self._source(tag, 1, model, [values], [folder]), near), folder, code
        )
        found = TagSources(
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
        )
        return self._with_capture(tag, found, settings)

    def _with_capture(self, tag: str, found: TagSources, settings: Settings) -> TagSources:
        if not (capture := settings.capture):
            return found
        to = absolute(capture.to).rstrip("/")
        if is_within(f"{to}/{tag}", self._store.location):
            advice = (
                "`capture.to` is inside the models folder, so no image is kept. Name a folder outside it."
            )
            return _warned(found, [advice])
        return replace(found, capture=capture.model_copy(update={"to": to}))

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
            values = _with_found_labels(values, entries, {})
            values, labels = self._with_triton_config(values, entries, warnings)
            settings = merge_settings(values)
            inside = None if tag == "model" else settings_file_in(entries, tag)
            own = [self._settings.of_version(versions[number][0]) for number in sorted(versions)]
            path, gate = next(self._settings.gates([settings_file, inside, beside, *own]), ("", None))
        except (LoadError, OSError) as error:
            return broken(tag, self._describe(error, folder), *versions, folder=folder)
        if inside and not settings_file:
            warnings.append(f"{tag}/{tag}.yaml is not read. Rename it to model.yaml.")
        if beside:
            warnings.append(f"{tag}.yaml is not read. A folder's settings are in {tag}/model.yaml.")
        if versions:
            sources = {
                number: self._version(tag, number, found, values) for number, found in versions.items()
            }
        else:
            source = self._source(tag, 1, model, [values], [folder], entries)
            sources = {1: self._editable_in(self._with_code(source, folder, entries), folder, entries)}
        sources = {
            number: _with_companions(each, entries + self._beside_model(each), labels)
            for number, each in sources.items()
        }
        gate, misplaced = gates.adopted(self._store, folder, path, gate) if gate else (None, None)
        found = TagSources(sources, settings.versions, gate, misplaced, verdicts, folder, bool(settings_file))
        found = self._with_capture(tag, found, settings)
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
            values = _with_found_labels(
                self._settings.read(settings_file_in(entries, "model")), entries, inherited
            )
            model = self._finder.model(entries)
        except (LoadError, OSError) as error:
            return broken(tag, self._describe(error, path), number, folder=path).versions[number]
        source = self._source(
            tag, number, model, [inherited, values], [path, posixpath.dirname(path)], entries
        )
        ignored = [key for key in OF_THE_TAG if key in values and (key != "evaluation" or key in inherited)]
        advice = "has no effect in a version's settings. Move it to the tag's."
        source = replace(source, warnings=tuple(f"`{key}` {advice}" for key in ignored))
        source = self._editable_in(
            self._with_code(_with_companions(source, entries), path, entries), path, entries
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
            return replace(source, problem=self._describe(error, folder))

    def _editable_in(self, source: Source, folder: str, entries: list[Entry], stem: str = "model") -> Source:
        found = settings_file_in(entries, stem)
        return replace(
            source, settings_file=found.path if found else f"{folder}/{stem}.yaml", location=folder
        )

    def _source(
        self,
        tag: str,
        version: int,
        model: dict[str, Entry],
        values: list[dict[str, Any]],
        folders: list[str],
        beside: list[Entry] | None = None,
    ) -> Source:
        """Builds one version's `Source`. Looks in `folders`, in order, for files that the settings name."""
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
            if name := settings.module:
                changes["module"] = take("module", name if "." in name else f"{name}.py", "module")
            changes["calibration"] = CALIBRATION if settings.rechecks else None
            if changes["calibration"]:
                files |= calibration_files(self._calibration_photos(settings, folders))
            changes["steps"] = list(settings.steps)
            for at, step in enumerate(settings.steps):
                if step.python:
                    name, _, function = step.python.rpartition(":")
                    python = f"{take(f'Step {at + 1}', name, 'module')}:{function}"
                    changes["steps"][at] = step.model_copy(update={"python": python})
            # Code may import or read whatever lies beside it in the model's folder.
            for entry in (
                (beside or []) if settings.module or any(step.python for step in settings.steps) else ()
            ):
                if not (
                    entry.is_folder
                    or entry in model.values()
                    or entry.name.endswith((*SETTINGS_SUFFIXES, ".ipynb"))
                ):
                    take("module", entry.name, "module")
            if settings.steps and (own := [name for name in model if not name.endswith(SETTINGS_SUFFIXES)]):
                raise LoadError(f"A pipeline has no model file, but {own[0]} has its tag. Give that another.")
            if not settings.steps and model and all(name.endswith(SETTINGS_SUFFIXES) for name in model):
                raise LoadError(
                    "The pipeline has no steps. List them, as in `steps: [{model: faces}, crop]`."
                )
        except (LoadError, OSError) as error:
            return Source(tag, version, files, problem=self._describe(error))
        empty = None if model or settings.steps else "There is no model in this folder yet. Copy one in."
        settings = settings.model_copy(update=changes)
        return Source(tag, version, files, settings, empty, store=self._store.location)

    def _calibration_photos(self, settings: Settings, folders: list[str]) -> list[Entry]:
        if (name := settings.calibration) is None:
            message = f"`precision: {settings.precision}` needs photos like your callers'."
            raise LoadError(f"{message} Add `calibration: photos/`.")
        top = self._find("calibration", name, folders, is_folder=True)
        return [each for each in self._store.walk(top.path, self._finder.entries) if is_photo(each.name)]

    def _find(self, key: str, name: str, folders: list[str], is_folder: bool = False) -> Entry:
        for folder in folders:
            try:
                entry = self._store.entry(posixpath.normpath(posixpath.join(folder, name.replace("\\", "/"))))
            except (FileNotFoundError, NotADirectoryError):
                continue
            if entry.is_folder == is_folder:
                return entry
        what = "folder" if is_folder else "file"
        raise LoadError(f"{key}: there is no {what} {name!r} beside the settings. Copy it there.")

    def _describe(self, error: LoadError | OSError, folder: str | None = None) -> str:
        """Returns an error's message. A failed read also marks `folder` as unread, or else only its file."""
        if isinstance(error, LoadError):
            return error.message
        return self._finder.failed(folder or str(error.filename or "A file"), error)


def calibration_files(photos: list[Entry]) -> dict[str, SourceFile]:
    """Picks the photos for calibration, evenly along the list, because sorted photos come class by class."""
    count = min(len(photos), _MOST_CALIBRATION_PHOTOS)
    chosen = (photos[at * len(photos) // count] for at in range(count))
    return {f"{CALIBRATION}/{at:03}": SourceFile(each.path, each.stamp) for at, each in enumerate(chosen)}


def _with_found_labels(
    values: dict[str, Any], entries: list[Entry], inherited: dict[str, Any]
) -> dict[str, Any]:
    """Returns the settings with the folder's labels file named in them, unless they state the labels."""
    output = values.get("output", {})
    names = {entry.name for entry in entries}
    named = inherited.get("output", {}).get("labels")
    found = next(
        (name for name in (named, *companions.LABEL_FILES) if isinstance(name, str) and name in names), None
    )
    return values | {"output": {"labels": found} | output} if found else values


def _with_companions(source: Source, entries: list[Entry], labels_file: str | None = None) -> Source:
    """Adds only the companions that could tell what the settings don't, as a change reloads the model."""
    if source.settings.steps:
        return source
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


def broken(tag: str, problem: str, *versions: int, folder: str = "") -> TagSources:
    """Returns a tag whose versions all have `problem`. `folder` ties later failed reads to the tag."""
    place = folder and f"{folder}/model.yaml"
    return TagSources(
        {n: Source(tag, n, problem=problem, settings_file=place) for n in versions or (1,)}, None
    )
