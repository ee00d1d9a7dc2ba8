"""A tag's folder, on this machine or in a bucket, for writing."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deployments.contract.errors import TagserveError, cause_of
from deployments.contract.source import DEPLOY_BEGUN, TagSources
from deployments.contract.verdict import FOLDER as VERDICTS
from deployments.contract.verdict import Verdict
from deployments.machine.store import Entry, is_bucket, open_store
from deployments.sources.finder import VERSION
from deployments.sources.scan import Scanner
from serve_app import offline
from serve_app.client import Client
from serve_app.offline.editing import replace_file

_LOCK = ".lock"
_LOCK_SECONDS = 20


class TagFolder:
    def __init__(self, models: str, tag: str) -> None:
        if not tag.isprintable() or tag.startswith(".") or not tag or {"/", "\\"} & set(tag):
            raise TagserveError("bad_request", f"{tag!r} can't be a folder's name. Choose another tag.")
        self.tag, self.location = tag, f"{models.rstrip('/')}/{tag}"
        self.store = open_store(models)
        self.path = f"{self.store.root}/{tag}"
        self.is_local = not is_bucket(self.store.location)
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

    def scan(self) -> TagSources | None:
        """Reads the tag as a server does, with whatever lies beside its folder."""
        with self.naming_failures(), suppress(FileNotFoundError):
            return offline.with_scale(Scanner(self.store).scan()).get(self.tag)
        return None

    def is_served_by(self, client: Client) -> bool:
        """Says whether a server answers there, and serves these very files."""
        found = self.scan()
        with suppress(TagserveError):
            revisions = {each["revision"] for each in client[self.tag].describe()["versions"]}
            return found is not None and any(each.revision in revisions for each in found.versions.values())
        return False

    def claim(self, version: int) -> None:
        """Hides a new version's folder from scans. Raises `FileExistsError` if another writer was first."""
        note = b"tagserve deploy made this version. It is served once .deploy-done is here too.\n"
        self.store.write(f"{self.path}/{version}/{DEPLOY_BEGUN}", note, exclusive=True)

    def store_verdicts(self, verdicts: Iterable[object]) -> None:
        """Stores verdicts as a server has described them, so that no new server judges those models again."""
        for verdict in map(Verdict.model_validate, verdicts):
            self.replace(f"{VERDICTS}/{verdict.digest}.json", verdict.model_dump_json(indent=2).encode())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lets one command at a time edit the tag. The lock is a file, since a bucket has no other kind."""
        deadline, path = time.monotonic() + _LOCK_SECONDS, f"{self.path}/{_LOCK}"
        with self.naming_failures():
            while True:
                with suppress(FileExistsError):
                    self.store.write(path, b"A tagserve command is changing this tag.\n", exclusive=True)
                    break
                if time.monotonic() > deadline:
                    message = f"Another command is changing {self.tag}. If none is running, delete"
                    raise TagserveError("unavailable", f"{message} {self.location}/{_LOCK}")
                time.sleep(0.1)
            try:
                yield
            finally:
                self.store.remove_file(path)

    def replace(self, name: str, data: bytes) -> None:
        with self.naming_failures():
            if self.is_local:
                Path(self.path, name).parent.mkdir(parents=True, exist_ok=True)
                replace_file(Path(self.path, name), data)
            else:
                self.store.write(f"{self.path}/{name}", data)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"{self.location} can't be changed: {cause_of(error)}."
            raise TagserveError("unavailable", f"{message} Check its path, room and permissions.") from None
