"""Turns a source into a snapshot, working on a private copy that nobody can overwrite."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from deployments.contract.errors import LoadError, cause_of
from deployments.contract.source import HINTS, Source, SourceFile
from deployments.machine.store import CHUNK_BYTES, Store, open_store
from deployments.prepare.launch import prepare, snapshot_key
from deployments.snapshots.cache import Cache, CancelCheck, writing
from deployments.snapshots.snapshot import Snapshot


class CopyError(LoadError):
    """The files could not be copied as they were scanned. Trying again may work."""


def prepare_source(
    source: Source, cache: Cache, check_cancelled: CancelCheck | None = None
) -> tuple[Snapshot, IO[bytes]]:
    """Prepares a source, and returns its snapshot with the pin that keeps it in the cache."""
    if source.problem:
        raise LoadError(source.problem)
    with writing(), cache.scratch() as staged:
        key = snapshot_key(stage(source, staged, check_cancelled), source.settings)
        cache.drop_expired_choices(key)
        pin = cache.pin(key)
        try:
            return prepare(cache, key, staged, source.settings, check_cancelled), pin
        except BaseException:
            pin.close()
            raise


def stage(source: Source, folder: Path, check_cancelled: CancelCheck | None = None) -> dict[str, str]:
    """Copies the source's files, and returns the digest of each."""
    store, digests = open_store(source.store), {}
    for name, file in source.files.items():
        digest = hashlib.sha256()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as copy:
            for chunk in _chunks(store, file):
                if check_cancelled:
                    check_cancelled()
                digest.update(chunk)
                copy.write(chunk)
        digests[name] = digest.hexdigest()
    if hints := source.hints.without_places():
        (folder / HINTS).write_bytes(hints)
        digests[HINTS] = hashlib.sha256(hints).hexdigest()
    return digests


def _chunks(store: Store, file: SourceFile) -> Iterator[bytes]:
    name = Path(file.path).name
    try:
        with store.open(file.path) as original:
            while chunk := original.read(CHUNK_BYTES):
                yield chunk
        changed = store.entry(file.path).stamp != file.stamp
    except Exception as error:  # every remote store has errors of its own
        raise CopyError(f"{name} can't be copied to the cache: {cause_of(error)}.") from error
    if changed:
        raise CopyError(f"{name} changed while it was read.")
