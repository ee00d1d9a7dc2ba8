"""Finds and reads the settings files in the models folder."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.settings import EvaluationSettings
from deployments.contract.settings_file import read_settings
from deployments.machine.store import Entry, Store
from deployments.sources.finder import Finder

SETTINGS_SUFFIXES = (".yaml", ".yml")


def settings_file_in(entries: list[Entry], stem: str) -> Entry | None:
    names = [stem + suffix for suffix in SETTINGS_SUFFIXES]
    return next((entry for entry in entries if entry.name in names), None)


class SettingsFiles:
    def __init__(self, store: Store, finder: Finder) -> None:
        self._store, self._finder = store, finder
        self._were_filled: set[str] = set()

    def of_version(self, version: Entry) -> Entry | None:
        with suppress(OSError):  # the version says so itself
            return settings_file_in(self._finder.entries(version.path), "model")
        return None

    def gates(self, files: list[Entry | None]) -> Iterator[tuple[str, EvaluationSettings]]:
        """Yields the path and the gate of each of these settings files that has one."""
        for file in filter(None, files):
            with suppress(OSError):
                # A file with no gate is not parsed here, so a mistake in it harms no other version.
                names_one = self._finder.read(
                    "gate", file, lambda data: b"evaluation" in data.replace(b"\0", b"")
                )
                if names_one and "evaluation" in (values := self.read(file)):
                    yield file.path, EvaluationSettings.model_validate(values["evaluation"])

    def read(self, entry: Entry | None, holds_back: bool = False) -> dict[str, Any]:
        """Reads a settings file. It may be empty, unless it once was not or may have held versions back."""
        if entry is None:
            return {}
        name = entry.path.removeprefix(self._store.root + "/")
        name = name if name != entry.path else entry.name
        values = self._finder.read(
            "settings", entry, lambda data: read_settings(data, name) if data.strip() else None
        )
        if values is not None:
            self._were_filled.add(entry.path)
        elif holds_back or entry.path in self._were_filled:
            advice = "Save it again. If it is meant to have no settings, write `{}` in it."
            raise LoadError(f"{name} is empty, which is what a failed save leaves. {advice}")
        return values or {}
