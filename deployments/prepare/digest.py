"""Names a model by its contents. Users store the result, so later releases must give the same."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from deployments.contract.findings import Hints
from deployments.contract.settings import Settings
from deployments.contract.source import Source
from deployments.machine.store import LocalStore, Store, open_store


def digest_of(source: Source) -> str:
    paths = (source.files[name].path for name in sorted(source.files, key=Path))
    return _digest(open_store(source.store), paths, source.settings, source.hints)


def digest_of_copy(staged: Path, settings: Settings, hints: Hints) -> str:
    paths = sorted(filter(Path.is_file, [*staged.glob("model/**/*"), *staged.glob("extra/**/*")]))
    return _digest(LocalStore(str(staged)), map(str, paths), settings, hints)


def _digest(store: Store, paths: Iterable[str], settings: Settings, hints: Hints) -> str:
    whole = hashlib.sha256(settings.shaping_answers(exclude_defaults=True).encode() + hints.without_places())
    for path in paths:
        whole.update(store.sha256(path))
    return whole.hexdigest()[:32]
