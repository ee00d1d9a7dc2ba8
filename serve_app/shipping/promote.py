"""Says in a tag's settings which versions take its traffic."""

import asyncio
import posixpath
import shlex
from collections.abc import Callable
from typing import Any

from deployments.contract.errors import LoadError, listing
from deployments.contract.question import with_questions
from deployments.contract.settings import VersionSettings
from deployments.contract.settings_file import merge_settings, read_settings
from deployments.evaluation.holdout import Holdout
from deployments.snapshots.cache import default_folder
from deployments.sources.verdicts import Verdicts
from serve_app import offline
from serve_app.offline.editing import edited
from serve_app.shipping.folder import TagFolder


def promote(
    folder: TagFolder,
    version: int,
    percent: float | None,
    check: Callable[[int], None],
    confirm: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Gives a version `percent` of the traffic, or for None makes it the shadow. Returns the settings.

    `check` raises for a version that can't take traffic. If `confirm` raises afterwards, the edit is undone.
    """
    found = folder.scan() if folder.versions() else None
    on_disk = sorted(found.versions) if found else []
    if not found or version not in on_disk:
        raise LoadError(
            f"{folder.location} has no folder for version {version}. "
            f"Its numbered folders are: {listing(on_disk)}. "
            f"To add one: tagserve deploy FILE {_place(folder)} --tag {shlex.quote(folder.tag)}"
        )
    check(version)
    policy = found.policy or VersionSettings()
    for other in promoted(folder, policy, on_disk, version, percent)["traffic"].keys() - {version}:
        if not policy.traffic.get(other):  # it is new to traffic too
            check(other)
    with folder.locked():
        name = next(
            (each.name for each in folder.entries() if each.name in ("model.yaml", "model.yml")), None
        )
        before = folder.store.read(f"{folder.path}/{name}") if name else b""
        policy = merge_settings(read_settings(before, name := name or "model.yaml")).versions
        values = promoted(folder, policy, on_disk, version, percent)
        removed = ["shadow"] if policy.shadow in values["traffic"] else []
        folder.replace(name, after := edited(before, name, "versions", values, removed))
    try:
        confirm()
    except LoadError as error:
        with folder.locked():
            if folder.store.read(f"{folder.path}/{name}") != after:  # somebody has changed them since
                raise
            folder.replace(name, before or b"{}\n")
        raise LoadError(f"The settings are as they were. {error}") from None
    return values


def check_in_folder(folder: TagFolder, version: int) -> None:
    """Raises if a version has been stopped or can't be opened, as far as that shows with no server."""
    found = folder.scan()
    assert found
    source, name = found.versions[version], f"{folder.tag} v{version}"
    try:
        with offline.prepared(source) as snapshot:
            manifest = with_questions(snapshot.manifest, source, for_callers=False)
        if not found.gate:
            return
        verdict = Verdicts(default_folder()).find(found, source, manifest.digest, None)
        if verdict and not verdict.passed:
            asyncio.run((holdout := Holdout(found.gate)).look())
            if verdict.stands(found.gate, holdout.digest):
                raise LoadError(verdict.summary)
        elif not verdict and (question := manifest.default.question):
            raise LoadError(
                f"It can't be evaluated. {question} If the server has `--scale`, pass that here too."
            )
    except LoadError as error:
        raise LoadError(f"{name} does not serve. {error}") from None


def _place(folder: TagFolder) -> str:
    return f"--to {shlex.quote(posixpath.dirname(folder.location))}"


def promoted(
    folder: TagFolder, policy: VersionSettings, on_disk: list[int], version: int, percent: float | None
) -> dict[str, Any]:
    """Returns the new settings. Other traffic keeps its proportions, or goes to the only other version."""
    if percent == 100:
        return {"traffic": {version: 100}}
    others = {
        each: weight
        for each, weight in policy.traffic.items()
        if weight and each != version and each in on_disk
    }
    if not others:
        served = policy.serve if isinstance(policy.serve, list) else on_disk
        rest = [each for each in served if each in on_disk and each not in (version, policy.shadow)]
        if not rest:
            raise LoadError(
                f"There is no version but {version} to take the rest of the traffic. "
                f"To add one: tagserve deploy FILE {_place(folder)} --tag {shlex.quote(folder.tag)}"
            )
        # The gate may have stopped any of several, and to make a shadow is no way to choose its successor.
        if len(rest) > 1 or (percent is None and policy.traffic.get(version)):
            raise LoadError(
                "The settings don't say which version is to take the rest. Promote that one first, as in: "
                f"tagserve promote {shlex.quote(folder.tag)} {rest[-1]} {_place(folder)}"
            )
        others = {rest[0]: 1}
    scale = (100 - (percent or 0)) / sum(others.values())
    shares = {each: weight * scale for each, weight in others.items()} | (
        {version: percent} if percent else {}
    )
    traffic = {
        each: round(share) if share % 1 == 0 else round(share, 4) for each, share in sorted(shares.items())
    }
    return {"traffic": traffic} | ({"shadow": version} if percent is None else {})
