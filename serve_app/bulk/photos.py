"""Finds image files among the paths that a person names."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .gif .bmp .tif .tiff .avif .heic .heif".split()  # noqa: SIM905
)


def find_photos(paths: Iterable[str | Path]) -> Iterator[Path]:
    """In a stable order, one folder at a time. A file that is named outright is always taken."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from _walk(path)
        elif not path.exists() and glob.has_magic(str(path)):
            for match in map(Path, sorted(glob.iglob(str(path), recursive=True))):
                if match.is_dir() and "**" not in str(path):
                    yield from _walk(match)
                elif _is_photo(match.name) and match.is_file():
                    yield match
        else:
            yield path


def _walk(top: Path) -> Iterator[Path]:
    seen = set()
    for folder, folders, names in os.walk(top, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if (real := os.path.realpath(folder)) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        yield from (Path(folder, name) for name in sorted(names) if _is_photo(name))


def _is_photo(name: str) -> bool:
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES
