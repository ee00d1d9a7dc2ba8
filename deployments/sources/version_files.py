"""Which files make up one version: its model, what its settings name, and its companions."""

import posixpath
from dataclasses import replace
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings
from deployments.contract.settings_file import merge_settings
from deployments.contract.source import CALIBRATION, Source, SourceFile
from deployments.evaluation.photos import is_photo
from deployments.machine.store import Entry, Store
from deployments.prepare import companions
from deployments.sources.finder import Finder
from deployments.sources.settings_files import SETTINGS_SUFFIXES

_MOST_CALIBRATION_PHOTOS = 500


class VersionFiles:
    def __init__(self, store: Store, finder: Finder) -> None:
        self._store, self._finder = store, finder

    def source(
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
            return Source(tag, version, files, problem=self._finder.describe(error))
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


def calibration_files(photos: list[Entry]) -> dict[str, SourceFile]:
    """Picks the photos for calibration, evenly along the list, because sorted photos come class by class."""
    count = min(len(photos), _MOST_CALIBRATION_PHOTOS)
    chosen = (photos[at * len(photos) // count] for at in range(count))
    return {f"{CALIBRATION}/{at:03}": SourceFile(each.path, each.stamp) for at, each in enumerate(chosen)}


def with_found_labels(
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


def with_companions(source: Source, entries: list[Entry], labels_file: str | None = None) -> Source:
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
