"""Decides, for one tag, what to load, what to retire and who answers. No state, no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from deployments.contract.settings import VersionSettings
from deployments.contract.source import Source, TagSources


@dataclass(frozen=True)
class Known:
    """A revision that the Supervisor has already taken up."""

    revision: str
    version: int
    proven: bool = False
    """It has loaded, answered its warm-up call and passed its examples."""
    failed: bool = False


@dataclass
class Decision:
    load: list[Source] = field(default_factory=list)
    retire: list[str] = field(default_factory=list)
    routes: dict[int, str] = field(default_factory=dict)
    """Version to revision."""
    traffic: dict[int, float] = field(default_factory=dict)
    version_labels: dict[str, int] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    """Versions that the settings name and the folder lacks."""


def decide(sources: TagSources | None, known: Sequence[Known], version_labels: dict[str, int]) -> Decision:
    """`known` is oldest first, and `version_labels` are those in force. Nothing that answers is
    retired before what replaces it is proven."""
    if sources is None:
        return Decision(retire=[each.revision for each in known])
    policy = sources.policy or VersionSettings()
    current = {source.revision: version for version, source in sources.versions.items()}
    failed = {current[each.revision] for each in known if each.failed and each.revision in current}
    failed |= {version for version, source in sources.versions.items() if source.problem}
    # Of a version's proven revisions, the one that is on disk wins, and then the newest.
    ranked = sorted((each for each in known if each.proven), key=lambda each: each.revision in current)
    proven = {each.version: each.revision for each in ranked}

    served = _served(policy, sorted(sources.versions, reverse=True), failed - proven.keys())
    named = {*served, *policy.labels.values(), *policy.traffic}
    wanted = named & sources.versions.keys()
    routes = {version: proven[version] for version in wanted if version in proven}
    if wanted - routes.keys() - failed or not routes.keys() & {*served, *policy.traffic}:
        routes = proven

    in_force = {}
    for label, version in policy.labels.items():
        stand_in = version_labels.get(label)
        in_force[label] = stand_in if version not in proven and stand_in in proven else version
        if in_force[label] in proven:
            routes[in_force[label]] = proven[in_force[label]]

    traffic = {version: weight for version, weight in policy.traffic.items() if weight and version in routes}
    if routes and not traffic:
        traffic = {max(routes.keys() & set(served) or routes): 1}

    keep = {*routes.values(), *(sources.versions[version].revision for version in wanted)}
    taken = {each.revision for each in known}
    return Decision(
        load=[
            sources.versions[version]
            for version in sorted(wanted, reverse=True)
            if sources.versions[version].revision not in taken
        ],
        retire=[each.revision for each in known if each.revision not in keep],
        routes=routes,
        traffic=traffic,
        version_labels=in_force,
        missing=sorted(named - wanted),
    )


def _served(policy: VersionSettings, newest_first: list[int], unusable: set[int]) -> list[int]:
    if isinstance(policy.serve, list):
        return policy.serve
    if policy.serve == "all":
        return newest_first
    # Broken versions stay wanted, so that their reasons show, but don't count.
    count = int(policy.serve.removeprefix("latest") or 1)
    usable = [version for version in newest_first if version not in unusable][:count]
    return [version for version in newest_first if len(usable) < count or version >= usable[-1]]
