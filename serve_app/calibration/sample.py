"""The photos that a calibration is given."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from deployments.evaluation.photos import Photos
from deployments.machine.store import absolute, is_bucket


class Sample:
    def __init__(self, location: str, labels: str | None, scratch: Path) -> None:
        """`scratch` is a folder for copies of a bucket's photos."""
        self.photos, self.has_table = Photos(location, labels), labels is not None
        self.names = list(self.photos)
        self._is_copied = is_bucket(location)
        self._folder = scratch if self._is_copied else Path(absolute(location.removeprefix("file://")))

    def files(self, names: Sequence[str], limit: int) -> dict[str, Path]:
        """Picks at most `limit` photos, evenly, because sorted photos come class by class."""
        count = min(limit, len(names))
        return {name: self._file(name) for name in (names[at * len(names) // count] for at in range(count))}

    def _file(self, name: str) -> Path:
        if not self._is_copied:
            return self._folder / name
        file = self._folder / f"{self.names.index(name)}-{posixpath.basename(name)[-60:]}"
        if not file.exists():
            file.write_bytes(data if isinstance(data := self.photos.read(name), bytes) else b"")
        return file
