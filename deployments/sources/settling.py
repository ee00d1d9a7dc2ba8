"""Holds back changes to the models folder until they have stopped changing."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath

from deployments.contract.settings import VersionSettings
from deployments.contract.source import Source, TagSources
from deployments.machine.store import is_bucket

# Replacing a model often means deleting it first.
_REMOVED_AFTER_SECONDS = 3
# A mount that has dropped out looks like a folder with nothing in it, and a sync may delete a file first.
_SLIP_SECONDS = 15
# A bucket shows no file while it grows, so two equal scans may lie between the files of one upload.
_UPLOAD_SECONDS = 15
_SCANS_SHARE_OF_A_CORE = 0.1
_FAILURES_SHOWN = 3


class Settler:
    def __init__(self, settled: dict[str, TagSources] | None = None) -> None:
        """Starts from `settled`. Without it, the first scan is taken as it is."""
        self._settled = settled
        self._previous: dict[str, TagSources] = {}
        self._missing_since: dict[str, float] = {}
        self._same_since: dict[str, float] = {}
        self.is_uploading = False
        """Whether new files in a bucket are being held back, in case more follow."""

    def settle(
        self,
        scan: dict[str, TagSources],
        now: float,
        at_once: Collection[str] = (),
        unread: Collection[str] = (),
    ) -> dict[str, TagSources]:
        """Returns what has settled. Tags in `at_once` change with no wait; `unread` paths failed to read."""
        if unread and self._settled:
            scan = scan | _last_known(self._settled, scan, unread)
        settled = dict(scan if self._settled is None else self._settled)
        gone = {tag for tag in settled if tag not in scan or _lost_settings(settled[tag], scan[tag])}
        self._missing_since = {tag: self._missing_since.get(tag, now) for tag in gone}
        for tag in gone:
            patience = _REMOVED_AFTER_SECONDS if scan and tag not in scan else _SLIP_SECONDS
            if tag in at_once or now - self._missing_since[tag] >= patience:
                del settled[tag]
                settled |= {tag: scan[tag]} if tag in scan else {}
        same = {tag for tag, found in scan.items() if found == self._previous.get(tag)}
        self._same_since = {tag: self._same_since[tag] if tag in same else now for tag in scan}
        uploading = {
            tag
            for tag, found in scan.items()
            if now - self._same_since[tag] < _UPLOAD_SECONDS and _has_new_objects(settled.get(tag), found)
        }
        self.is_uploading = bool(uploading)
        for tag, found in scan.items():
            if tag not in gone and (tag in at_once or (tag in same and tag not in uploading)):
                # Broken settings can't say which versions to serve, so the last good word stands.
                is_broken = found.policy is None and tag in settled
                settled[tag] = replace(settled[tag], versions=found.versions) if is_broken else found
        self._settled, self._previous = settled, scan
        return settled


def _has_new_objects(before: TagSources | None, now: TagSources) -> bool:
    """Says whether a version in a bucket is new or changed. A change of `versions` alone need not wait."""
    known = {each.revision for each in before.versions.values()} if before else set()
    return any(is_bucket(each.store) and each.revision not in known for each in now.versions.values())


def _lost_settings(before: TagSources, now: TagSources) -> bool:
    """Says whether a settings file that held versions back has gone."""
    held_back = before.gate or before.policy != VersionSettings()
    is_gone = (before.has_settings and not now.has_settings) or (before.misplaced_gate and not now.gate)
    return bool(held_back and is_gone and now.policy)


def _last_known(
    known: dict[str, TagSources], scan: dict[str, TagSources], unread: Collection[str]
) -> dict[str, TagSources]:
    """Keeps each version that a failed read touches as it was, since that is no evidence of a change."""

    def is_touched(source: Source) -> bool:
        paths = map(PurePosixPath, (source.settings_file, *(file.path for file in source.files.values())))
        return any(str(each) in unread for path in paths for each in (path, *path.parents))

    tags = {}
    for tag, before in known.items():
        if kept := {number: each for number, each in before.versions.items() if is_touched(each)}:
            found = scan.get(tag)
            if found and found.policy:  # a misplaced gate may lie in the version that can't be read
                gate = found.gate or (before.gate if before.misplaced_gate else None)
                misplaced = found.misplaced_gate if found.gate else before.misplaced_gate
                tags[tag] = replace(
                    found, versions=found.versions | kept, gate=gate, misplaced_gate=misplaced
                )
            else:
                tags[tag] = before
    return tags


def unread_warning(unread: dict[str, str]) -> str | None:
    if not (reasons := sorted(set(unread.values()))):
        return None
    more = len(reasons) - _FAILURES_SHOWN
    shown = reasons[:_FAILURES_SHOWN] + ([f"{more} more can't be read."] if more > 0 else [])
    return " ".join([*shown, "What was served from there stays as it was. Mend it, or remove it."])


def pause_after_scan(poll_seconds: float, cpu_seconds: float) -> float:
    """Returns the pause that holds scans to their share of a core, however large the folder is."""
    return max(poll_seconds, cpu_seconds / _SCANS_SHARE_OF_A_CORE - cpu_seconds)
