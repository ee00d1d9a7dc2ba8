"""Unpacks a zip or tar file within limits, and never outside its folder."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from deployments.contract.errors import LoadError, cause_of
from deployments.prepare.formats.base import damaged, head_of

MOST_FILES = 10_000
MOST_BYTES = 8 * 2**30
# RuntimeError is for a password, and for a method of compression that Python lacks.
UNPACKING_ERRORS = (
    zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError,
    EOFError, OSError, ValueError, RuntimeError,
)  # fmt: skip


def unpack(path: Path, folder: Path) -> None:
    """Unpacks an archive into `folder`, leaving out links, hidden files and what macOS adds."""
    folder.mkdir()
    total = 0
    try:
        for count, (name, size, opened) in enumerate(_members(path), 1):
            parts = PurePosixPath(name.replace("\\", "/")).parts
            if {"..", "/", "//"} & set(parts):
                raise LoadError(f"{path.name} holds {name!r}, which lies outside it. Pack the model again.")
            if (total := total + size) > MOST_BYTES or count > MOST_FILES:
                raise LoadError(
                    f"{path.name} unpacks to more than {MOST_BYTES // 2**30} GiB or {MOST_FILES:,} files. "
                    "Unpack it yourself, and copy in only the model."
                )
            if opened and not any(part.startswith((".", "__MACOSX")) for part in parts):
                (target := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                with opened() as member, target.open("wb") as copy:
                    shutil.copyfileobj(member, copy)
    except UNPACKING_ERRORS as error:
        if "password" in str(error):
            raise LoadError(f"{path.name} needs a password. Unpack it yourself.") from None
        if getattr(error, "errno", None):
            raise LoadError(
                f"{path.name} can't be unpacked: {cause_of(error)}. Unpack it yourself."
            ) from None
        raise damaged(path, error) from None


def _members(path: Path) -> Iterator[tuple[str, int, Callable[[], Any] | None]]:
    """Yields each member's name, size and, for a plain file, an opener that reads no more than that size."""
    if head_of(path).startswith(b"PK"):
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                is_folder = entry.filename.endswith(("/", "\\"))
                yield entry.filename, entry.file_size, None if is_folder else partial(zipped.open, entry)
    else:
        with tarfile.open(path) as tarred:
            for each in tarred:
                yield each.name, each.size, partial(tarred.extractfile, each) if each.isfile() else None
