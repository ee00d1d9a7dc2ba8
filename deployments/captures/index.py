"""What a tag's folder holds, kept in memory, and the changes that review and feedback make to it."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from errno import EDQUOT, ENOSPC
from typing import TypeVar

from deployments.captures import retention
from deployments.captures.folder import EVICTED, CaptureFolder
from deployments.captures.records import LABELLED, UNLABELLED, Capture, Label, Record, new_stamp, read_record
from deployments.machine.store import is_bucket

Given = TypeVar("Given")
Value = TypeVar("Value")

_NAME = re.compile(r"[0-9a-f]{32}\.[\w.-]+")
_BLOCK = 4096
_BUCKET_THREADS = 16
# What a killed writer left is told from a write under way by its age.
_LEFTOVER_SECONDS = 60
_SPARE_BYTES = 2**20


class Index:
    """For several threads. Other processes may change the folder too, which `look` finds out."""

    def __init__(self, folder: CaptureFolder) -> None:
        self.folder = folder
        self.captures: dict[str, Capture] = {}
        self.changes = 0
        self.evicted_until = ""
        """Unlabelled images that were last seen by then may have made room."""
        self._sizes: dict[str, int] = {}
        """What each file takes on a disk."""
        self._lock = threading.RLock()
        self._touched: set[str] = set()
        """The files that we have changed since the listing began, and so know better than it."""
        self._drafts: list[str] = []
        self._leftover_since: dict[str, float] = {}

    def whole(self) -> list[Capture]:
        return [each for each in list(self.captures.values()) if each.is_whole]

    def labelled_bytes(self) -> int:
        with self._lock:
            return sum(size for path, size in self._sizes.items() if path.startswith(LABELLED))

    def look(self) -> None:
        """Lists the folder, and reads the records that are new. Labelling goes on meanwhile."""
        self._touched, listed, drafts = set(), {}, []
        for shelf in (UNLABELLED, LABELLED):  # in the direction that files move, so that none is missed
            for name, size in self.folder.store.sizes(self.folder.at(shelf)).items():
                if (path := f"{shelf}/{name}") in self._sizes or _NAME.fullmatch(name):
                    listed[path] = size
                elif _NAME.fullmatch(name, 1):
                    drafts.append(path)
        with suppress(FileNotFoundError, ValueError):
            self.evicted_until = max(self.evicted_until, self.folder.read_json(EVICTED)["until"])
        new = [path for path in listed if path not in self._sizes]
        found = {path: record for each in self._for_each(self._read, new) for path, record in each.items()}
        with self._lock:
            gone = self._sizes.keys() - listed.keys() - self._touched
            self._note(gone, {path: (listed[path], found[path]) for path in found.keys() - self._touched})
        self._drafts = drafts

    def tidy(self, max_bytes: float) -> None:
        """Removes what killed writers left, and unlabelled images that don't fit."""
        with self._lock:
            parts = (path for each in self.captures.values() if not each.is_whole for path in each.files)
            leftovers = [*self._drafts, *(path for path in parts if path.startswith(UNLABELLED))]
            now = time.monotonic()
            since = self._leftover_since = {path: self._leftover_since.get(path, now) for path in leftovers}
            self.remove(path for path in since if now - since[path] >= _LEFTOVER_SECONDS)
            repeated = (each for each in self.captures.values() if len(each.files) > 2)
            self.remove(path for each in repeated for path in retention.repeats(each))
            self._evict(list(retention.to_evict(self.captures.values(), self._sizes, max_bytes)))
            # Routers write every sighting to `unlabelled/`, even a labelled image's.
            shelved = [each for each in self.captures.values() if each.is_shelved]
            self._for_each(self._shelve, list(filter(retention.unlabelled_files, shelved)))

    def label(self, labels: dict[str, tuple[str | None, Label]], stamp: str) -> list[str]:
        """Labels each id whose label in force still has the given time, and returns those ids."""
        with self._lock:
            unchanged = [
                each
                for id, (seen, _) in labels.items()
                if (each := self.captures.get(id))
                and each.is_whole
                and (each.label and each.label.time) == seen
            ]
            done = self._for_each(lambda each: self._label(each, labels[each.id][1], stamp), unchanged)
            return [each.id for each, has_label in zip(unchanged, done, strict=True) if has_label]

    def add_labelled(self, image: bytes, label: Label) -> str:
        with self._lock:
            id, path = self.making_room(lambda: self.folder.put_image(LABELLED, image, True), len(image))
            self._note((), {path: (len(image), None)})
            self._label(self.captures[id], label, new_stamp())
            return id

    def remove(self, paths: Iterable[str]) -> None:
        """Removes images before their records, so that a kill leaves none that can't be found."""
        with self._lock:
            paths = list(paths)
            for of_records in (False, True):
                part = [path for path in paths if path.endswith(".json") == of_records]
                self._for_each(lambda path: self.folder.store.remove_file(self.folder.at(path)), part)
                self._note(part, {})

    def _evict(self, captures: list[Capture]) -> None:
        self.remove(path for each in captures for path in retention.unlabelled_files(each))
        if times := [each.last_seen for each in captures if each.sightings and not each.is_discarded]:
            self.evicted_until = max(self.evicted_until, *times)
            with suppress(OSError):  # on a full disk, the next eviction writes it
                self.folder.put_json(EVICTED, {"until": self.evicted_until})

    def _shelve(self, capture: Capture) -> None:
        """Moves its files to `labelled/`, the image first."""
        for path in sorted(capture.files, key=lambda path: path.endswith(".json")):
            if (target := path.replace(UNLABELLED, LABELLED, 1)) not in capture.files:
                with suppress(FileNotFoundError):  # another server has moved or removed it
                    self.folder.store.move(self.folder.at(path), self.folder.at(target))
                    self._note([path], {target: (self._sizes[path], capture.files[path])})

    def _label(self, capture: Capture, label: Label, stamp: str) -> bool:
        """Moves the image to safety, and then writes its label. Returns False if the image has gone."""
        folder, shelf = self.folder, LABELLED
        assert capture.image
        if label.label is None and not capture.is_shelved:
            shelf = UNLABELLED  # a discarded image is the first to make room
        else:
            self._shelve(capture)
            try:
                folder.store.entry(folder.at(capture.image.replace(UNLABELLED, LABELLED, 1)))
            except FileNotFoundError:
                return False
        path = f"{shelf}/{capture.id}.{stamp}.json"
        self._note((), {path: (self.making_room(lambda: folder.put_json(path, label, True)), label)})
        return True

    def making_room(self, write: Callable[[], Value], size: int = 0) -> Value:
        """On a full disk, unlabelled images give way to a label."""
        try:
            return write()
        except OSError as error:
            if error.errno not in (ENOSPC, EDQUOT):
                raise
        self.tidy(sum(self._sizes.values()) - size - _SPARE_BYTES)
        return write()

    def _read(self, path: str) -> dict[str, Record | None]:
        with suppress(FileNotFoundError):
            return {path: read_record(self.folder.read(path)) if path.endswith(".json") else None}
        return {}

    def _note(self, gone: Iterable[str], new: dict[str, tuple[int, Record | None]]) -> None:
        by_id: dict[str, list[str]] = defaultdict(list)
        for path in (*gone, *new):
            by_id[path.partition("/")[2].partition(".")[0]].append(path)
        for id, paths in by_id.items():
            files = dict(self.captures[id].files) if id in self.captures else {}
            for path in paths:
                if path in new:
                    size, files[path] = new[path]
                    self._sizes[path] = size + -size % _BLOCK
                elif path in files:
                    del files[path], self._sizes[path]
            self._touched.update(paths)
            if files:
                self.captures[id] = Capture.of(id, files)
            else:
                self.captures.pop(id, None)
            self.changes += 1

    def _for_each(self, work: Callable[[Given], Value], given: list[Given]) -> list[Value]:
        if not is_bucket(self.folder.store.location):
            return list(map(work, given))
        with ThreadPoolExecutor(_BUCKET_THREADS) as threads:
            return list(threads.map(work, given))
