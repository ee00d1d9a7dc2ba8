"""A folder of photos, on this machine or behind a URI."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress

from deployments.contract.errors import LoadError, TagserveError, cause_of
from deployments.machine.store import Entry, open_store

SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .gif .bmp .tif .tiff .avif .heic .heif".split()  # noqa: SIM905
)


def is_photo(name: str) -> bool:
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES


def leads_to_photos(entry: Entry) -> bool:
    return not entry.name.startswith((".", "__MACOSX")) if entry.is_folder else is_photo(entry.name)


class NoImage(TagserveError):
    """The file is no image, so it is left out. Any other error counts as a wrong answer."""


class Photos:
    def __init__(self, location: str, labels: str | None = None) -> None:
        """Opens the folder. `labels` is a CSV file, by default the folder's labels.csv if there is one."""
        self._store, self._labels = open_store(location), labels
        self._root = self._store.root
        self.name = posixpath.basename(self._root)

    def __iter__(self) -> Iterator[str]:
        """Yields the photos' names within the folder, in a stable order."""
        return (name for name, _ in self.stamped())

    def stamped(self) -> Iterator[tuple[str, str]]:
        """Yields each name with a value that changes whenever the photo does."""
        for each in self._store.walk(self._root, self._list):
            yield each.path.removeprefix(self._root + "/"), each.stamp

    def read(self, name: str) -> bytes | TagserveError:
        """Returns a photo's bytes, or `NoImage` if it is missing. Raises if the store itself fails."""
        try:
            return self._store.read(f"{self._root}/{name}")
        except OSError as error:
            message = f"{name} can't be read: {cause_of(error)}."
            if isinstance(error, FileNotFoundError):  # such as a link that leads nowhere
                return NoImage("bad_image", message)
            raise LoadError(message) from None

    def table(self) -> tuple[str, bytes] | None:
        """Returns the name and contents of the CSV file of labels, if there is one."""
        if self._labels is None:
            with suppress(FileNotFoundError, PermissionError):  # some buckets refuse a missing key
                return "labels.csv", self._store.read(f"{self._root}/labels.csv")
            return None
        name = posixpath.basename((store := open_store(self._labels)).root)
        try:
            return name, store.read(store.root)
        except OSError as error:
            raise LoadError(f"{name} can't be read: {cause_of(error)}. Check its path.") from None

    def _list(self, folder: str) -> Iterator[Entry]:
        try:
            return filter(leads_to_photos, self._store.entries(folder))
        except OSError as error:
            message = f"The folder {posixpath.basename(folder)!r} can't be read: {cause_of(error)}."
            raise LoadError(f"{message} Check its path.") from None
