"""A tag's folder, on this machine or in a bucket, for writing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deployments.contract.errors import TagserveError, cause_of
from deployments.machine.store import Entry, open_store
from deployments.sources.finder import VERSION
from serve_app.offline.editing import replace_file


class TagFolder:
    def __init__(self, models: str, tag: str) -> None:
        if not tag.isprintable() or tag.startswith(".") or not tag or {"/", "\\"} & set(tag):
            raise TagserveError("bad_request", f"{tag!r} can't be a folder's name. Choose another tag.")
        self.tag, self.location = tag, f"{models.rstrip('/')}/{tag}"
        self.store = open_store(models)
        self.path = f"{self.store.root}/{tag}"
        self.is_local = "://" not in self.store.location
        if self.is_local and not Path(self.store.root).is_dir():
            raise TagserveError("not_found", f"There is no folder {models}. Check --to, or make it first.")

    def entries(self) -> list[Entry]:
        with self.naming_failures(), suppress(FileNotFoundError):
            return self.store.entries(self.path)
        return []

    def versions(self) -> list[int]:
        return sorted(
            int(each.name) for each in self.entries() if each.is_folder and VERSION.fullmatch(each.name)
        )

    def replace(self, name: str, data: bytes) -> None:
        if self.is_local:
            replace_file(Path(self.path, name), data)
        else:
            with self.naming_failures():
                self.store.write(f"{self.path}/{name}", data)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"{self.location} can't be changed: {cause_of(error)}."
            raise TagserveError("unavailable", f"{message} Check its path, room and permissions.") from None
