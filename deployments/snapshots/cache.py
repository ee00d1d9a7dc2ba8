"""The folder of snapshots, which every tagserve process of a user shares.

Nothing in it is precious: whatever is missing or damaged is prepared again.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from deployments.contract.errors import LoadError
from deployments.snapshots.snapshot import Snapshot


def default_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TAGSERVE_CACHE") or Path(user_cache, "tagserve")).absolute()


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or default_folder()

    def snapshot(self, key: str) -> Snapshot:
        return Snapshot(self._part("snapshots") / key)

    def pin(self, key: str) -> IO[bytes]:
        """Keeps the snapshot from eviction until the result is closed or this process ends."""
        pin = self._lock_file(f"{key}.use")
        fcntl.flock(pin, fcntl.LOCK_SH)
        os.utime(pin.fileno())
        return pin

    @contextmanager
    def building(self, key: str) -> Iterator[None]:
        """Lets one process at a time write this snapshot."""
        with self._lock_file(f"{key}.build") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder on the snapshots' file system, so that `publish` is one rename."""
        with self.building("scratch"):  # or `trim` could take it before it is locked
            folder = Path(tempfile.mkdtemp(dir=self._part("scratch")))
            held = os.open(folder, os.O_RDONLY)
            fcntl.flock(held, fcntl.LOCK_EX)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(held)

    def trim(self, max_bytes: float) -> None:
        """Evicts the least recently used snapshots that nobody pins, and what crashes left."""
        with self.building("scratch"):
            for folder in self._part("scratch").iterdir():
                _remove_unless_locked(folder, folder)
        sizes = {folder: _size(folder) for folder in self._part("snapshots").iterdir()}
        pins = {folder: self._part("locks") / f"{folder.name}.use" for folder in sizes}
        total = sum(sizes.values())
        for folder in sorted(sizes, key=lambda each: _last_used(pins[each])):
            if total > max_bytes and _remove_unless_locked(folder, pins[folder]):
                total -= sizes[folder]

    def _lock_file(self, name: str) -> IO[bytes]:
        return (self._part("locks") / name).open("ab")

    def _part(self, name: str) -> Path:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.folder / name).mkdir(exist_ok=True)
        except OSError as error:
            raise LoadError(
                f"The cache folder can't be written ({error.strerror}). "
                "Set TAGSERVE_CACHE to a folder that can."
            ) from None
        return self.folder / name


def publish(finished: Path, place: Path) -> None:
    """Readers see all of a folder or none of it. Call it while `Cache.building`."""
    shutil.rmtree(place, ignore_errors=True)
    place.parent.mkdir(exist_ok=True)
    finished.rename(place)


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # another process may be evicting it
            total += path.stat().st_size
    return total


def _last_used(pin: Path) -> float:
    if not pin.exists():
        pin.touch()
    return pin.stat().st_mtime


def _remove_unless_locked(folder: Path, lock: Path) -> bool:
    try:
        held = os.open(lock, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
    except BlockingIOError:
        return False
    finally:
        os.close(held)
    return True
