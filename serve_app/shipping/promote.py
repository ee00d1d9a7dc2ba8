"""Says in a tag's settings which versions take its traffic."""

from typing import Any

from deployments.contract.errors import LoadError, listing
from deployments.contract.settings import VersionSettings
from deployments.contract.settings_file import merge_settings, read_settings
from serve_app import offline
from serve_app.offline.editing import edited
from serve_app.shipping.folder import TagFolder


def promote(folder: TagFolder, version: int, percent: float | None) -> dict[str, Any]:
    """Gives a version `percent` of the traffic, or for None makes it the shadow. Returns the settings."""
    name = next((each.name for each in folder.entries() if each.name in ("model.yaml", "model.yml")), None)
    with folder.naming_failures():
        before = folder.store.read(f"{folder.path}/{name}") if name else b""
    policy = merge_settings(read_settings(before, name := name or "model.yaml")).versions
    found = offline.scan(folder.location, one_model=True) if folder.versions() else {}
    on_disk = sorted(number for each in found.values() for number in each.versions)
    if version not in on_disk:
        raise LoadError(
            f"{folder.location} has no folder for version {version}. Its versions are: {listing(on_disk)}."
        )
    values = promoted(policy, on_disk, version, percent)
    removed = ["shadow"] if policy.shadow in values["traffic"] else []
    folder.replace(name, edited(before, name, "versions", values, removed))
    return values


def promoted(
    policy: VersionSettings, on_disk: list[int], version: int, percent: float | None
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
                f"There is no version but {version} to take the rest of the traffic. Deploy one first."
            )
        if len(rest) > 1:  # the gate may have stopped any of them
            raise LoadError(
                "The settings don't say which version is to take the rest. Promote that one first."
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
