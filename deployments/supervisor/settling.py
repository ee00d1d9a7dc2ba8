"""Holds back changes to the models folder until they have stopped changing."""

from collections.abc import Collection

from deployments.contract.source import TagSources

# Replacing a model often means deleting it first.
_REMOVED_AFTER_SECONDS = 3
# A mount that has dropped out looks like a folder with nothing in it.
_ALL_REMOVED_AFTER_SECONDS = 15


class Settler:
    def __init__(self, settled: dict[str, TagSources] | None = None) -> None:
        """Without `settled`, the first scan is taken as it is."""
        self._settled = settled
        self._previous: dict[str, TagSources] = {}
        self._missing_since: dict[str, float] = {}

    def settle(
        self, scan: dict[str, TagSources], now: float, at_once: Collection[str] = ()
    ) -> dict[str, TagSources]:
        """`at_once` are tags whose change somebody has asked for."""
        settled = dict(scan if self._settled is None else self._settled)
        for tag, found in scan.items():
            if tag in at_once or found == self._previous.get(tag):
                # Broken settings can't say which versions to serve, so the last good word stands.
                policy = found.policy or (settled[tag].policy if tag in settled else None)
                settled[tag] = TagSources(found.versions, policy)
        self._missing_since = {tag: self._missing_since.get(tag, now) for tag in settled.keys() - scan.keys()}
        for tag, since in self._missing_since.items():
            if tag in at_once or now - since >= (
                _REMOVED_AFTER_SECONDS if scan else _ALL_REMOVED_AFTER_SECONDS
            ):
                del settled[tag]
        self._settled, self._previous = settled, scan
        return settled
