"""Finds image files among the paths that a person names."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from deployments.evaluation.photos import is_photo, leads_to_photos
from deployments.machine.store import Entry, LocalStore, skim


def find_photos(paths: Iterable[str | Path]) -> Iterator[Path]:
    """Yields the photos in a stable order, a folder at a time. A file named outright is always taken."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from _walk(path)
        elif not path.exists() and glob.has_magic(str(path)):
            for match in map(Path, sorted(glob.iglob(str(path), recursive=True))):
                if match.is_dir() and "**" not in str(path):
                    yield from _walk(match)
                elif is_photo(match.name) and match.is_file():
                    yield match
        else:
            yield path


def absolute(path: str | Path) -> Path:
    """Makes a path absolute without resolving links, since those are the folders that a person sees."""
    return Path(os.path.abspath(path))


def common_folder(paths: Iterable[str]) -> Path:
    """Returns the deepest folder that holds all that `find_photos` finds."""

    def top(path: Path) -> Path:
        if not path.exists() and glob.has_magic(str(path)):
            return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        return path if path.is_dir() else path.parent

    return Path(os.path.commonpath([absolute(top(Path(path))) for path in paths]))


def _walk(top: Path) -> Iterator[Path]:
    seen: set[str] = set()

    def once(folder: str) -> Iterator[Entry]:
        if (real := os.path.realpath(folder)) not in seen:  # a link may lead back
            seen.add(real)
            yield from (each for each in skim(folder) if each.path == folder or leads_to_photos(each))

    return (Path(each.path) for each in LocalStore(str(top)).walk(str(top), once))
