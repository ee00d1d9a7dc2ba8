"""Tells which of a folder's entries are versions, and which are a model's files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from deployments.contract.errors import LoadError, cause_of
from deployments.contract.source import DEPLOY_BEGUN, DEPLOY_DONE
from deployments.contract.verdict import FOLDER as VERDICTS
from deployments.contract.verdict import Verdict
from deployments.machine.store import Entry, Store
from deployments.prepare.formats import all_formats, is_lfs_pointer, recognise
from deployments.prepare.formats.base import HEAD_BYTES, FolderLayout, ModelFormat
from deployments.prepare.formats.names import is_meant_as_a_model, may_be_a_model

Value = TypeVar("Value")

# Hidden files, what tools leave behind, and copies that are still under way.
_IGNORED = re.compile(
    r"\..*|__pycache__|__MACOSX|lost\+found|temp-.*|.*(~|\.(tmp|temp|part|partial|crdownload|bak))"
)
VERSION = re.compile(r"[0-9]{1,18}")
_ALMOST_A_VERSION = re.compile(r"(?i)(v|ver|version)?[-_. ]?[0-9].*|.*saved_?model.*|export.*")
_DEEPEST_EXPORT = 2
# A data set has too many of these to open each.
_DATA = re.compile(r"(?i)\.(jpe?g|png|gif|webp|bmp|tiff?|csv|npy|mp4)$")
_STEPS = re.compile(rb"(?m)^[^\w #]*steps\W*?:")
_OTHER_TOOLS_STEPS = re.compile(rb"(?m)^[ -]*(name|script|task|bash|command|run|uses|checkout|template):")
_STEPS_WITHIN_BYTES = 65_536


class Finder:
    """Finds models' files. It remembers what it has read, so a scan of an unchanged folder opens no file."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Hashable, Any] = {}
        self._seen: dict[Hashable, Any] = {}
        self._listings: dict[str, list[Entry]] = {}
        self._hidden: dict[str, set[str]] = {}
        self.unread: dict[str, str] = {}
        """The paths that the last scan failed to read, each with a sentence that says why."""

    @contextmanager
    def scanning(self) -> Iterator[None]:
        """Wraps one scan. If the scan finishes, forgets the files that it did not come across."""
        self._known, self._seen = self._known | self._seen, {}
        self._listings, self._hidden, self.unread = {}, {}, {}
        yield
        self._known, self._listings = {}, {}

    def failed(self, path: str, error: OSError) -> str:
        """Notes that `path` could not be read, and returns a sentence that says why."""
        return self._note(path, str(error.filename or path), cause_of(error))

    def describe(self, error: LoadError | OSError, folder: str | None = None) -> str:
        """Returns an error's message. A failed read also marks `folder` as unread, or else only its file."""
        if isinstance(error, LoadError):
            return error.message
        return self.failed(folder or str(error.filename or "A file"), error)

    def _note(self, path: str, culprit: str, cause: str) -> str:
        name = culprit.removeprefix(self._store.root + "/")
        self.unread[path] = f"{posixpath.basename(name) if name == culprit else name} can't be read: {cause}."
        return self.unread[path]

    def versions(self, entries: list[Entry]) -> dict[int, list[Entry]]:
        versions: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            if entry.is_folder and VERSION.fullmatch(entry.name):
                versions[int(entry.name)].append(entry)
        # Numbered folders of training images may lie beside a model.
        if any(map(self.is_model_file, entries)) and not any(
            self.model_files(self.entries(found[0].path)) for found in versions.values()
        ):
            return {}
        return versions

    def model(self, entries: list[Entry]) -> dict[str, Entry]:
        """Returns the files of the model in a folder, by their names within it."""
        if files := self.model_files(entries):
            return files | self.parts(list(files.values()), entries)
        return {entry.name: entry for entry in entries if not entry.is_folder and may_be_a_model(entry.name)}

    def may_hold_a_model(self, folder: Entry) -> bool:
        with suppress(OSError):
            return bool(self.versions(entries := self.entries(folder.path)) or self.model(entries))
        return True

    def parts(self, files: list[Entry], beside: list[Entry]) -> dict[str, Entry]:
        """Returns the entries of `beside` in which these model files may keep their weights."""
        formats = (self._identify(entry)[0] for entry in files)
        patterns = {each.parts for each in formats if each and each.parts}
        named = (entry for entry in beside for pattern in patterns if re.fullmatch(pattern, entry.name))
        return {entry.name: entry for entry in named if not entry.is_folder}

    def passed_over(self, entries: list[Entry], has_model: bool) -> list[str]:
        """Returns a warning for each of these unserved entries that holds a model, or may."""
        messages = []
        for entry in entries:
            if has_model and not entry.is_folder and may_be_a_model(entry.name):
                messages.append(f"{entry.name} is not served. If it is a model, give it a folder of its own.")
            # Beside a model there may be many folders of data, so only some are opened.
            is_suspect = not has_model or _ALMOST_A_VERSION.fullmatch(entry.name)
            if entry.is_folder and is_suspect and not VERSION.fullmatch(entry.name):
                with suppress(OSError):
                    if self.model_files(self.entries(entry.path), 1):
                        messages.append(
                            f"The model in the folder {entry.name!r} is not served: a version's folder "
                            "is named by a whole number. Rename it to one, such as 1, or move its files up."
                        )
        return messages

    def model_files(self, entries: list[Entry], depth: int = 0) -> dict[str, Entry]:
        files = {entry.name: entry for entry in self.loose_files(entries)}
        folders = [entry for entry in entries if entry.is_folder]
        layouts = [each.layout for each in all_formats() if each.layout]
        # Its weights show such a model even when its main file is missing or damaged.
        by_weights = (each for each in layouts if any(entry.name == each.folders[0] for entry in folders))
        if layout := self.layout(entries) or next(by_weights, None):
            for folder in (entry for entry in folders if entry.name in layout.folders):
                inside = self._store.walk(folder.path, self.entries)
                files |= {folder.name + each.path.removeprefix(folder.path): each for each in inside}
        elif not files and depth < _DEEPEST_EXPORT:
            # Exporters add a folder or two of their own, such as export/1700000000/.
            inner = [self.model_files(self.entries(folder.path), depth + 1) for folder in folders]
            exports = [found for found in inner if any(each.main_file in found for each in layouts)]
            return exports[-1] if exports and (depth or len(exports) == 1) else {}
        return files

    def layout(self, entries: list[Entry]) -> FolderLayout | None:
        """Returns the layout of the model that takes up this whole folder, if there is one."""
        found = (self._identify(entry)[0] for entry in entries if not entry.is_folder)
        return next((each.layout for each in found if each and each.layout), None)

    def loose_files(self, entries: list[Entry]) -> list[Entry]:
        """Returns those of the entries that are a model's files."""
        names = {entry.name for entry in entries}
        return [entry for entry in entries if self.is_model_file(entry, names)]

    def is_model_file(self, entry: Entry, beside: Collection[str] = ()) -> bool:
        if entry.is_folder or _DATA.search(entry.path[-5:]):
            return False
        if is_meant_as_a_model(entry.name, beside):
            return True
        found, is_pointer = self._identify(entry)
        if is_pointer:  # it may stand for data as well as for a model
            return not entry.name.lower().endswith((".txt", ".npz", ".zip"))
        return found is not None

    def is_pipeline(self, entry: Entry) -> bool:
        """Whether a settings file, even a broken one, is a pipeline. Once it is, no edit changes that."""

        def has_our_steps(head: bytes) -> bool:
            text = head.replace(b"\0", b"")
            return bool(_STEPS.search(text)) and not _OTHER_TOOLS_STEPS.search(text)

        try:
            key = "pipeline", Entry(entry.path, False, "")
            if key in self._known or self.read("steps", entry, has_our_steps, _STEPS_WITHIN_BYTES):
                self._seen[key] = True
            return key in self._seen
        except OSError as error:
            self.failed(entry.path, error)
            return False

    def _identify(self, entry: Entry) -> tuple[ModelFormat | None, bool]:
        """Returns a file's format, and whether it is a Git LFS pointer."""
        if entry.path in self.unread or _DATA.search(entry.path[-5:]):
            return None, False
        try:
            return self.read("head", entry, lambda head: (recognise(head), is_lfs_pointer(head)), HEAD_BYTES)
        except OSError as error:
            self.failed(entry.path, error)
            return None, False

    def read(self, purpose: str, entry: Entry, parse: Callable[[bytes], Value], size: int = -1) -> Value:
        return self.once((purpose, entry), lambda: parse(self._store.read(entry.path, size)))

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Computes a value, unless this scan or the last has done so for the same key."""
        if key not in self._seen:
            self._seen[key] = self._known[key] if key in self._known else compute()
        value: Value = self._seen[key]
        return value

    def is_being_deployed(self, entry: Entry) -> bool:
        if entry.is_folder and VERSION.fullmatch(entry.name):
            with suppress(OSError):  # reading the version will report it
                self.entries(entry.path)
        return self._hidden.get(entry.path, set()) & {DEPLOY_BEGUN, DEPLOY_DONE} == {DEPLOY_BEGUN}

    def verdicts(self, folder: str) -> tuple[Verdict, ...]:
        """Reads those in a tag's folder, if this scan saw one. A damaged one's model is judged again."""
        found = []
        for entry in self.entries(f"{folder}/{VERDICTS}") if VERDICTS in self._hidden.get(folder, ()) else ():
            with suppress(ValueError, IsADirectoryError):
                found.append(self.read("verdict", entry, Verdict.model_validate_json))
        return tuple(found)

    def entries(self, folder: str) -> list[Entry]:
        if folder not in self._listings:
            listed = self._store.entries(folder)
            self._hidden[folder] = {entry.name for entry in listed if entry.name.startswith(".")}
            found = [entry for entry in listed if not _IGNORED.fullmatch(entry.name)]
            for entry in found:
                if entry.failure:
                    self._note(entry.path, entry.path, entry.failure)
            self._listings[folder] = found
        return self._listings[folder]
