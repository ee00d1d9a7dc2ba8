"""The folder of snapshots, which every tagserve process of a user shares.

A snapshot that is missing or damaged is prepared again. The gate's verdicts lie here too.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from deployments.contract.errors import LoadError, cause_of
from deployments.snapshots.snapshot import Snapshot

_UNWRITABLE = "The cache folder can't be written"
_DISK_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))
_LEAST_ROOM_BYTES = 2**20
POLL_SECONDS = 0.05

CancelCheck = Callable[[], object]
"""A function that long work calls now and then, and that raises to end the work."""


class CacheError(LoadError):
    """The cache is at fault and not the model, so trying again may work."""

    @classmethod
    def because(cls, cause: str) -> "CacheError":
        advice = "Free some space there" if cause in _DISK_FULL else "Make it writable"
        return cls(f"{_UNWRITABLE} ({cause}). {advice}, or set TAGSERVE_CACHE to another folder.")

    @staticmethod
    def explains(reason: str) -> bool:
        """Whether a failure that came from a replica as text is the cache's fault."""
        return _UNWRITABLE in reason


@contextmanager
def writing() -> Iterator[None]:
    """Turns an `OSError` into a `CacheError`, for code that touches no files but the cache's."""
    try:
        yield
    except OSError as error:
        raise CacheError.because(cause_of(error)) from error


def default_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TAGSERVE_CACHE") or Path(user_cache, "tagserve")).absolute()


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or default_folder()

    def snapshot(self, key: str) -> Snapshot:
        return Snapshot(self._part("snapshots") / key)

    def check_writable(self, size: int = 0) -> None:
        for name in ("locks", "scratch", "snapshots"):
            with writing(), tempfile.TemporaryFile(dir=self._part(name)) as file:
                file.write(bytes(size))

    def rule_out(self, said: str, size: int) -> None:
        """Raises `CacheError` if the cache may have caused a failure with this text and size to write.

        Libraries report a full disk in their own words, and may remove what they had written.
        """
        if cause := next((each for each in _DISK_FULL if each in said), None):
            raise CacheError.because(cause)
        self.check_writable(_LEAST_ROOM_BYTES)
        disk = shutil.disk_usage(self.folder)
        if disk.total and disk.free < size:  # some file systems give no figures
            raise CacheError.because(_DISK_FULL[0])

    def drop_expired_choices(self, key: str) -> None:
        """Has them made again, unless the snapshot is pinned: replicas go on reading an engine's files."""
        for folder, choice in self.snapshot(key).choices().items():
            if choice.expires < time.time():
                _remove_unless_locked(folder, self._part("locks") / f"{key}.use")

    def pin(self, key: str) -> IO[bytes]:
        """Keeps the snapshot from eviction until the result is closed or this process ends."""
        pin = self._lock_file(f"{key}.use")
        fcntl.flock(pin, fcntl.LOCK_SH)
        os.utime(pin.fileno())
        return pin

    @contextmanager
    def building(self, key: str, check_cancelled: CancelCheck | None = None) -> Iterator[None]:
        """Lets one process at a time write this snapshot."""
        with self._lock_file(f"{key}.build") as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if check_cancelled else 0))
                    break
                assert check_cancelled
                check_cancelled()
                time.sleep(POLL_SECONDS)
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a private folder on the snapshots' file system, so that `publish` is one rename."""
        with writing(), self.building("scratch"):  # or `trim` could take it before it is locked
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
        sizes = {folder: size_of(folder) for folder in self._part("snapshots").iterdir()}
        pins = {folder: self._part("locks") / f"{folder.name}.use" for folder in sizes}
        total = sum(sizes.values())
        for folder in sorted(sizes, key=lambda each: _last_used(pins[each])):
            if total > max_bytes and _remove_unless_locked(folder, pins[folder]):
                total -= sizes[folder]

    def _lock_file(self, name: str) -> IO[bytes]:
        with writing():
            return (self._part("locks") / name).open("ab")

    def _part(self, name: str) -> Path:
        with writing():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name


def publish(finished: Path, place: Path) -> None:
    """Moves a folder into place, so that readers see all of it or none. Call it in `Cache.building`."""
    shutil.rmtree(place, ignore_errors=True)
    place.parent.mkdir(exist_ok=True)
    finished.rename(place)


def size_of(folder: Path) -> int:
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
