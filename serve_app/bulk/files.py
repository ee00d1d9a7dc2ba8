"""Finds the files among the paths and URIs that a person names."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import IO

from deployments.contract.errors import TagserveError, cause_of, listing
from deployments.evaluation.photos import is_photo, leads_to_photos
from deployments.machine.store import CHUNK_BYTES, Entry, LocalStore, Store, is_bucket, open_store, skim
from serve_app.bulk.names import is_live, is_video, is_web, name_of, suffix_of, without_secrets


class StoreFailed(TagserveError):
    """A bucket has failed, which is no file's fault. The run stops, so that no good file counts as bad."""


@dataclass(frozen=True)
class File:
    path: str
    store: Store | None = None
    """None for a file on this machine."""
    size: int = 0

    @property
    def name(self) -> str:
        """As rows and messages show it."""
        return without_secrets(self.store.uri_of(self.path)) if self.store else name_of(self.path)

    def read(self) -> bytes:
        with self._failing():
            return self.store.read(self.path) if self.store else Path(self.path).read_bytes()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """A bucket's file is copied to the disk first, since decoders make many small reads."""
        with self._failing():
            file = tempfile.TemporaryFile() if self.store else open(self.path, "rb")  # noqa: SIM115
        with file:
            if self.store:
                with self._failing(), self.store.open(self.path) as remote:
                    if is_video(self.path) and getattr(remote, "size", 0) is None:
                        advice = "If it is a stream, add --live. Otherwise download it, and name the file."
                        raise StoreFailed("bad_request", f"{self.name} has no length. {advice}")
                    shutil.copyfileobj(remote, file, CHUNK_BYTES)
                    file.seek(0)
            yield file

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except StoreFailed:
            raise
        except Exception as error:  # every store has errors of its own
            message = f"{self.name} can't be read: {cause_of(error)}."
            if self.store and not isinstance(error, FileNotFoundError | PermissionError):
                raise StoreFailed("unavailable", message) from None
            raise TagserveError("bad_image", message) from None


def find_files(paths: Sequence[str | Path], videos: bool = False) -> Iterator[File]:
    """Yields photos in a stable order, a folder at a time. A file named outright is always taken.

    Videos are found only if `videos` is set or a pattern names them, since a phone puts them among photos.
    """
    uris = {each for each in map(str, paths) if is_bucket(each)}
    if len(set(map(without_secrets, uris))) < len(uris):
        message = "Two of these URLs differ only in a password or a key, which rows leave out."
        raise TagserveError("bad_request", f"{message} Give each a run of its own.")
    for path in map(str, paths):

        def is_wanted(entry: Entry, path: str = path) -> bool:
            return leads_to_photos(entry) or ((videos or is_video(path)) and is_video(entry.name))

        if is_bucket(path):
            yield from _in_bucket(open_store(path), is_wanted)
        else:
            yield from _on_disk(Path(path.removeprefix("file://")), is_wanted)


def none_found(paths: Iterable[str], advice: str = "") -> TagserveError:
    message = f"There is no image in {listing(map(without_secrets, paths))}. Check the paths."
    return TagserveError("not_found", message + advice)


def _on_disk(path: Path, is_wanted: Callable[[Entry], bool]) -> Iterator[File]:
    seen: set[str] = set()

    def once(folder: str) -> Iterator[Entry]:
        if (real := os.path.realpath(folder)) not in seen:  # a link may lead back
            seen.add(real)
            yield from (each for each in skim(folder) if each.path == folder or is_wanted(each))

    is_pattern = not path.exists() and glob.has_magic(str(path))
    for match in sorted(glob.iglob(str(path), recursive=True)) if is_pattern else [str(path)]:
        if os.path.isdir(match) and not (is_pattern and "**" in str(path)):
            yield from (File(str(Path(each.path))) for each in LocalStore(match).walk(match, once))
        elif not is_pattern or (os.path.isfile(match) and is_wanted(Entry(match, False, ""))):
            yield File(match)


def _in_bucket(store: Store, is_wanted: Callable[[Entry], bool]) -> Iterator[File]:
    try:
        named = _named(store)
        for match in [named] if named else filter(is_wanted, store.matches(store.root)):
            if not match.is_folder:
                yield File(match.path, store, match.size)
            elif named or "**" not in store.root:
                found = store.walk(match.path, lambda folder: filter(is_wanted, store.entries(folder)))
                yield from (File(each.path, store, each.size) for each in found)
    except OSError as error:
        message = f"{without_secrets(store.location)} can't be listed: {cause_of(error).rstrip('.')}."
        raise StoreFailed("unavailable", message) from None


def _named(store: Store) -> Entry | None:
    """Returns what a URI names outright, or None if it is a pattern."""
    if not is_web(store.location):
        with suppress(FileNotFoundError):
            if "*" not in store.root:
                return store.entry(store.root)
        if glob.has_magic(store.root):
            return None
        if not suffix_of(store.root):
            raise none_found([store.location])
    return Entry(store.root, False, "")


def absolute(path: str | Path) -> Path:
    """Makes a path absolute without resolving links, since those are the folders that a person sees."""
    return Path(os.path.abspath(path))


def as_path(name: str) -> Path:
    """Returns the place of a path or a URI in one tree, which a folder of pictures mirrors."""
    if not is_bucket(name):
        return absolute(name.removeprefix("file://"))
    return absolute("/" + without_secrets(name).partition("::")[0].partition("?")[0].replace("://", "/", 1))


def common_folder(paths: Iterable[str]) -> Path:
    """Returns the deepest folder that holds all that `find_files` finds."""

    def top(name: str) -> Path:
        path = as_path(name)
        if not path.exists() and glob.has_magic(name) and not (is_web(name) or is_live(name)):
            return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        is_file = is_photo(path.name) or is_video(path.name) or is_web(name) or is_live(name)
        return path if (not is_file if is_bucket(name) else path.is_dir()) else path.parent

    return Path(os.path.commonpath(list(map(top, paths))))
