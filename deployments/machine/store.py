"""Where the models folder lives: on this machine, or behind a URI."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from stat import S_ISDIR, S_ISREG
from typing import IO, Any, NamedTuple, Protocol

from deployments.contract.errors import LoadError, cause_of

CHUNK_BYTES = 8 * 2**20

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# These mean a file just removed, or a dangling or looping link. After other errors the file may still exist.
_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_CAUSES: dict[type[OSError], str] = {
    FileNotFoundError: "It is not there",
    FileExistsError: "It is there already",
    PermissionError: "Access is denied, so the credentials are missing or lack the right",
    ConnectionError: "Its server does not answer",
}


class Entry(NamedTuple):
    path: str
    is_folder: bool
    stamp: str
    failure: str | None = None
    """Why the entry could not be read, in which case only its name is known."""
    size: int = 0
    """Given only by a bucket."""

    @property
    def name(self) -> str:
        return self.path.rsplit("/", 1)[-1]


class Store(Protocol):
    """A folder or bucket. Paths use `/`. Failures are `OSError`s; a missing path's is `FileNotFoundError`."""

    location: str
    """What `open_store` takes to open it again."""
    root: str
    _files: Any

    def entry(self, path: str) -> Entry: ...

    def entries(self, folder: str) -> list[Entry]: ...

    def open(self, path: str) -> IO[bytes]: ...

    def read(self, path: str, size: int = -1) -> bytes:
        with _as_os_error(path), self.open(path) as file:
            return file.read(size)

    def walk(self, folder: str, listing: Callable[[str], Iterable[Entry]] | None = None) -> Iterator[Entry]:
        """Yields the files below `folder` lazily, depth first. `listing` picks and orders the entries."""
        for entry in (listing or self.entries)(folder):
            yield from self.walk(entry.path, listing) if entry.is_folder else [entry]

    def matches(self, pattern: str) -> list[Entry]:
        with _as_os_error(pattern):
            return sorted(map(_from_info, self._files.glob(pattern, detail=True).values()))

    def uri_of(self, path: str) -> str:
        """Returns a path as `location` would name it, with its scheme and any chained stores."""
        first, *rest = self.location.partition("::")
        start = first[: first.rfind(self.root)] if self.root else first
        return "".join([start if self.root in first else first.partition("://")[0] + "://", path, *rest])

    def write(self, path: str, data: bytes, exclusive: bool = False) -> None:
        with _as_os_error(path), self._files.open(path, "xb" if exclusive else "wb") as file:
            file.write(data)

    def put(self, path: str, data: bytes, durable: bool = False) -> None:
        """Writes a file whole or not at all. If `durable`, it also outlasts a power cut."""
        with _as_os_error(path):
            self._files.pipe_file(path, data)

    def move(self, path: str, target: str) -> None:
        self.copy(path, target)
        self.remove_file(path)

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of each file in a folder, by name. A missing folder has none."""
        with suppress(FileNotFoundError), _as_os_error(folder):
            files = (each for each in self._files.ls(folder, detail=True) if each["type"] == "file")
            return {each["name"].rpartition("/")[2]: each["size"] for each in files}
        return {}

    def upload(self, local_file: str, path: str) -> None:
        with _as_os_error(path):
            self._files.put_file(local_file, path)

    def copy(self, path: str, target: str) -> None:
        with _as_os_error(target):
            self._files.cp_file(path, target)

    def remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError), _as_os_error(path):
            self._files.rm_file(path)

    def remove(self, folder: str, first: Iterable[str] = ()) -> None:
        for name in first:
            self.remove_file(f"{folder}/{name}")
        with _as_os_error(folder):
            self._files.rm(folder, recursive=True)


def open_store(location: str) -> Store:
    return RemoteStore(location) if is_bucket(location) else LocalStore(location.removeprefix("file://"))


def is_bucket(location: str) -> bool:
    return "://" in location.removeprefix("file://")


def absolute(location: str) -> str:
    """Makes a local path absolute, because replicas have another working folder than the launcher."""
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


def is_within(location: str, folder: str) -> bool:
    def plain(name: str) -> str:
        name = name.removeprefix("file://")
        return (name if "://" in name else os.path.realpath(name)).rstrip("/") + "/"

    # fsspec reads `::` as a chain of stores, and some stores resolve `..`.
    indirect = "::" in location or "/../" in plain(location)
    return not indirect and plain(location).startswith(plain(folder))


def skim(folder: str) -> Iterator[Entry]:
    """Lists a local folder with no stamps, files first. What can't be read is listed as a file."""
    if not (listed := next(os.walk(folder), None)):
        yield Entry(folder, False, "")  # so that whoever opens it reports it
        return
    _, folders, files = listed
    yield from (Entry(os.path.join(folder, name), False, "") for name in sorted(files))
    yield from (Entry(os.path.join(folder, name), True, "") for name in sorted(folders))


class LocalStore(Store):
    def __init__(self, root: str) -> None:
        self.location = self.root = absolute(root)

    @cached_property
    def _files(self) -> Any:
        import fsspec  # slow to import, and only writing needs it

        return fsspec.filesystem("file", auto_mkdir=True)

    def entry(self, path: str) -> Entry:
        facts = os.stat(path)
        if not (S_ISDIR(facts.st_mode) or S_ISREG(facts.st_mode)):
            raise FileNotFoundError(errno.ENOENT, "It is no plain file")  # reading a pipe might never end
        # Copying tools can preserve the modification time, but never the change time.
        stamp = f"{facts.st_size}-{facts.st_mtime_ns}-{facts.st_ctime_ns}"
        return Entry(path, S_ISDIR(facts.st_mode), stamp)

    def entries(self, folder: str) -> list[Entry]:
        found = []
        with os.scandir(folder) as listed:
            for each in listed:
                try:
                    entry = self.entry(each.path)
                    if not (entry.is_folder and each.is_symlink() and is_within(folder, each.path)):
                        found.append(entry)  # a link to a folder above it would be followed for ever
                except OSError as error:
                    if error.errno not in _NOTHING_THERE:
                        found.append(Entry(each.path, False, "", cause_of(error)))
        return sorted(found)

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def put(self, path: str, data: bytes, durable: bool = False) -> None:
        """Writes a hidden draft and renames it. A folder that this makes is only for its owner."""
        folder, name = os.path.split(path)
        os.makedirs(folder, 0o700, exist_ok=True)
        draft = f"{folder}/.{name}.{os.urandom(6).hex()}"
        try:
            with open(draft, "xb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file)
            os.replace(draft, path)
        except OSError:
            self.remove_file(draft)
            raise
        if durable:
            with ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                os.fsync(descriptor)

    def move(self, path: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        os.replace(path, target)

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(folder) as listed:
            for each in listed:
                with suppress(FileNotFoundError):  # it has just been moved or removed
                    sizes[each.name] = each.stat().st_size
        return sizes


class RemoteStore(Store):
    def __init__(self, uri: str) -> None:
        # Or gcsfs asks a second API about each bucket, for which rights to a prefix are not enough.
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        try:
            import fsspec

            self._files, root = fsspec.core.url_to_fs(uri, use_listings_cache=False)
        except (ImportError, ValueError):
            scheme = uri.partition("://")[0]
            extra = _EXTRAS.get(scheme)
            package = f"the `{extra}` extra: pip install '.[{extra}]'" if extra else "its fsspec package"
            raise LoadError(f"Using {scheme}:// needs {package}.") from None
        self.location, self.root = uri, str(root).rstrip("/")

    def entry(self, path: str) -> Entry:
        try:
            with _as_os_error(path):
                return _from_info(self._files.info(path))
        except PermissionError:
            # Credentials for one prefix may ask about neither its bare name nor a missing key, but may list.
            files = (each for each in self._list(path) if each.path == path and not each.is_folder)
            return next(files, Entry(path, True, ""))

    def entries(self, folder: str) -> list[Entry]:
        # Consoles make an empty object for each folder, which lists as the folder's own child.
        return sorted(each for each in self._list(folder) if each.path != folder)

    def open(self, path: str) -> IO[bytes]:
        with _as_os_error(path):
            stream: IO[bytes] = self._files.open(path, "rb", cache_type="none")
        return stream

    def _list(self, path: str) -> list[Entry]:
        with _as_os_error(path):
            return [_from_info(each) for each in self._files.ls(path, detail=True)]


@contextmanager
def _as_os_error(path: str) -> Iterator[None]:
    """Turns any error into an `OSError`, because every remote store has errors of its own."""
    try:
        yield
    except Exception as error:
        kind = _kind_of(error)
        cause = getattr(error, "strerror", None) or _CAUSES.get(kind) or cause_of(error)
        raise kind(errno.EIO, cause, path) from error


def _kind_of(error: Exception) -> type[OSError]:
    """Returns an error's kind. Where a store's library gives none, the HTTP status behind it does."""
    reply = getattr(error.__cause__, "response", None)
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(reply, dict) else None
    if status in (409, 412):  # another writer was first
        return FileExistsError
    if str(error).startswith("Forbidden") or getattr(error, "code", None) == 401:  # as gcsfs has them
        return PermissionError
    if type(cause := error.__cause__).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError):
        # Over HTTP, fsspec calls any failure a missing file.
        by_status = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
        return by_status.get(getattr(cause, "status", 0), ConnectionError)
    return next((each for each in _CAUSES if isinstance(error, each)), OSError)


def _from_info(info: dict[str, Any]) -> Entry:
    keys = ("ETag", "etag", "generation", "mtime", "LastModified", "updated", "created")
    version = next((info[key] for key in keys if info.get(key)), "")
    is_folder = info["type"] == "directory" or info["name"].endswith("/")
    size = info.get("size") or 0
    return Entry(info["name"].rstrip("/"), is_folder, f"{info.get('size')}-{version}", None, size)
