"""Where the models folder lives: on this machine, or behind a URI."""

import os
from contextlib import suppress
from dataclasses import dataclass
from stat import S_ISDIR, S_ISREG
from typing import IO, Any, Protocol

from deployments.contract.errors import LoadError

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@dataclass(frozen=True)
class Entry:
    path: str
    is_folder: bool
    stamp: str

    @property
    def name(self) -> str:
        return self.path.rsplit("/", 1)[-1]


class Store(Protocol):
    """Paths use forward slashes. A missing one raises `FileNotFoundError`."""

    location: str
    """What `open_store` takes to open it again."""
    root: str

    def entry(self, path: str) -> Entry: ...

    def entries(self, folder: str) -> list[Entry]: ...

    def open(self, path: str) -> IO[bytes]: ...


def open_store(location: str) -> Store:
    location = location.removeprefix("file://")
    return RemoteStore(location) if "://" in location else LocalStore(location)


def absolute(location: str) -> str:
    """Replicas have another working folder than the person who named this."""
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


def is_within(location: str, folder: str) -> bool:
    def plain(name: str) -> str:
        name = name.removeprefix("file://")
        return (name if "://" in name else os.path.realpath(name)).rstrip("/") + "/"

    # fsspec reads `::` as a chain of stores, and some stores resolve `..`.
    indirect = "::" in location or "/../" in plain(location)
    return not indirect and plain(location).startswith(plain(folder))


class LocalStore:
    def __init__(self, root: str) -> None:
        self.location = self.root = absolute(root)

    def entry(self, path: str) -> Entry:
        facts = os.stat(path)
        if not (S_ISDIR(facts.st_mode) or S_ISREG(facts.st_mode)):
            raise FileNotFoundError(path)  # reading a pipe or a device might never end
        # Copying tools can preserve the modification time, but never the change time.
        stamp = f"{facts.st_size}-{facts.st_mtime_ns}-{facts.st_ctime_ns}"
        return Entry(path, S_ISDIR(facts.st_mode), stamp)

    def entries(self, folder: str) -> list[Entry]:
        found = []
        for name in sorted(os.listdir(folder)):
            with suppress(FileNotFoundError):  # just removed, or a dangling link
                found.append(self.entry(os.path.join(folder, name)))
        return found

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")


class RemoteStore:
    def __init__(self, uri: str) -> None:
        try:
            import fsspec

            self._files, root = fsspec.core.url_to_fs(uri, use_listings_cache=False)
        except (ImportError, ValueError):
            scheme = uri.partition("://")[0]
            extra = _EXTRAS.get(scheme)
            package = f"the `{extra}` extra: pip install '.[{extra}]'" if extra else "its fsspec package"
            raise LoadError(f"Reading models from {scheme}:// needs {package}.") from None
        self.location, self.root = uri, str(root).rstrip("/")

    def entry(self, path: str) -> Entry:
        return _from_info(self._files.info(path))

    def entries(self, folder: str) -> list[Entry]:
        found = map(_from_info, self._files.ls(folder, detail=True))
        # Consoles make an empty object for each folder, which lists as the folder's own child.
        return sorted((each for each in found if each.path != folder), key=lambda each: each.path)

    def open(self, path: str) -> IO[bytes]:
        stream: IO[bytes] = self._files.open(path, "rb", cache_type="none")
        return stream


def _from_info(info: dict[str, Any]) -> Entry:
    keys = ("ETag", "etag", "generation", "mtime", "LastModified", "updated", "created")
    version = next((info[key] for key in keys if info.get(key)), "")
    return Entry(info["name"].rstrip("/"), info["type"] == "directory", f"{info.get('size')}-{version}")
