"""Reads the Python files and notebooks that come with a model, to learn how it was trained."""

import gc
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from deployments.contract.findings import Finding, Hints
from deployments.contract.source import Source
from deployments.machine.store import Entry, Store
from deployments.prepare.formats.names import stem_of
from deployments.sources.code.cells import MOST_CODE_BYTES
from deployments.sources.code.findings import find, unread
from deployments.sources.finder import Finder

_MOST_FILES = 200
_MOST_BYTES = {".py": MOST_CODE_BYTES, ".ipynb": 32 * 2**20}
# A server lists these at each scan. Other folders beside a model may hold a million photos.
_CODE_FOLDERS = re.compile(r"(?i)src|source|code|scripts?|notebooks?|training|utils?")
_OTHER_PEOPLES = re.compile(r"(?i)v?env|site-packages|node_modules")


class CodeReader:
    def __init__(self, store: Store, finder: Finder) -> None:
        self._store, self._finder = store, finder

    def added(self, source: Source, folder: str, entries: list[Entry]) -> Source:
        """Adds to a source the findings that could tell what its settings don't, as a change reloads it."""
        if not (files := self.files(entries)):
            return source
        image, output = source.settings.image, source.settings.output
        stated = {
            "scale": image.states_scale,
            "step": image.states_scale,
            "color": image.color or image.preset,
            "resize": image.filter,
            "activation": output.activation or output.kind == "raw",
            "labels": output.labels or output.alphabet,
        }
        found = (each for each in self.findings(folder, files, source) if not stated[each.topic])
        used = tuple(each for each in found if each.role == "training" or each.topic != "labels")
        return replace(source, code=tuple(each.path for each in files), hints=Hints(findings=used))

    def may_be_among(self, entries: list[Entry]) -> bool:
        return any(map(_is_code, entries))

    def files(self, entries: Iterable[Entry], everywhere: bool = False) -> list[Entry]:
        """Returns the code among these entries and in their folders of code, or in all of their folders."""

        def wanted(listed: Iterable[Entry]) -> Iterator[Entry]:
            for each in listed:
                if each.is_folder and (
                    _is_code(each) or (everywhere and not _OTHER_PEOPLES.fullmatch(each.name))
                ):
                    yield from wanted(self._finder.entries(each.path))
                elif _is_code(each):
                    yield each

        return list(islice(wanted(entries), _MOST_FILES + 1))

    def findings(self, root: str, files: list[Entry], source: Source) -> tuple[Finding, ...]:
        """Returns what the files say of a model. They are read again only when one of them has changed."""
        if len(files) > _MOST_FILES:
            return (unread(f"There are over {_MOST_FILES} files of code, so none is read."),)
        stems = [stem_of(name.removeprefix("model/")) for name in source.files if name.startswith("model/")]

        def contents() -> Iterator[tuple[str, bytes]]:
            for file in files:
                most = _MOST_BYTES[posixpath.splitext(file.name)[1]]
                if len(data := self._store.read(file.path, most + 1)) <= most:
                    yield posixpath.relpath(file.path, root), data

        def read() -> list[Finding]:
            gc.disable()  # or it would go through all the syntax trees again and again as they grow
            try:
                return find(contents(), stems)
            except PermissionError as error:
                return [
                    unread(f"{posixpath.basename(str(error.filename))} may not be read, so no code is used.")
                ]
            except OSError:
                raise  # it may pass, and the scan then keeps what it knew
            except Exception as error:  # one model's code must not stop the scan of the others
                return [unread(f"Reading the code failed with {type(error).__name__}.")]
            finally:
                gc.enable()

        found = self._finder.once(("code", *files, *stems), read) if files else []
        return tuple(filter(None, (self._with_names(root, each) for each in found)))

    def _with_names(self, root: str, finding: Finding) -> Finding | None:
        """Turns a dataset's folder into the names of its classes, if it lies within `root`."""
        if (folder := finding.settings.get("folder")) is None:
            return finding
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
            if not folder.startswith(("/", "..")) and ":" not in folder:
                names = sorted(
                    each.name for each in self._finder.entries(f"{root}/{folder}") if each.is_folder
                )
                return finding.model_copy(update={"settings": {"labels": names}}) if len(names) > 1 else None
        return None


def _is_code(entry: Entry) -> bool:
    if entry.is_folder:
        return bool(_CODE_FOLDERS.fullmatch(entry.name))
    return entry.name.endswith(tuple(_MOST_BYTES))
