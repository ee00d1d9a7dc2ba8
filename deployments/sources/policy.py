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
    admitted: bool = False
    """Whether it has loaded, answered its warm-up call and passed its examples."""
    failed: bool = False
    needs_baseline: bool = False
    """Whether the gate must compare it with an older version, and none serves."""


@dataclass
class Decision:
    load: list[Source] = field(default_factory=list)
    retire: list[str] = field(default_factory=list)
    routes: dict[int, str] = field(default_factory=dict)
    """The revision that answers for each version."""
    traffic: dict[int, float] = field(default_factory=dict)
    version_labels: dict[str, int] = field(default_factory=dict)
    shadow: int | None = None
    missing: list[int] = field(default_factory=list)
    """Versions that the settings name and the folder lacks."""


def decide(
    sources: TagSources | None,
    known: Sequence[Known],
    version_labels: dict[str, int],
    traffic: dict[int, float] | None = None,
) -> Decision:
    """Decides what a tag loads, retires and routes. What answers stays until its replacement is admitted.

    `known` is oldest first. `version_labels` and `traffic` are those in force.
    """
    if sources is None:
        return Decision(retire=[each.revision for each in known])
    policy = sources.policy or VersionSettings()
    current = {source.revision: version for version, source in sources.versions.items()}
    failed = {current[each.revision] for each in known if each.failed and each.revision in current}
    failed |= {version for version, source in sources.versions.items() if source.problem}
    # Of a version's admitted revisions, the one that is on disk wins, and then the newest.
    ranked = sorted((each for each in known if each.admitted), key=lambda each: each.revision in current)
    admitted = {each.version: each.revision for each in ranked}

    shadows = set() if policy.shadow is None else {policy.shadow}
    unusable = (failed | {each.version for each in known if each.needs_baseline}) - admitted.keys()
    served = _served(policy, sorted(sources.versions.keys() - shadows, reverse=True), unusable)
    named = {*served, *policy.labels.values(), *policy.traffic, *shadows}
    wanted = named & sources.versions.keys()
    routes = {version: admitted[version] for version in wanted if version in admitted}
    if wanted - routes.keys() - failed or not routes.keys() & {*served, *policy.traffic}:
        routes = admitted

    in_force = {}
    for label, version in policy.labels.items():
        stand_in = version_labels.get(label)
        in_force[label] = stand_in if version not in admitted and stand_in in admitted else version
        if in_force[label] in admitted:
            routes[in_force[label]] = admitted[in_force[label]]

    before = {version: weight for version, weight in (traffic or {}).items() if version in admitted}
    weights = {version: weight for version, weight in policy.traffic.items() if weight}
    traffic = {version: weight for version, weight in weights.items() if version in routes}
    # Without this check, a canary would take all the traffic of a version that is loading, or has failed.
    is_outweighed = sum(weights[each] for each in weights.keys() & wanted - routes.keys()) > sum(
        traffic.values()
    )
    if not traffic or (is_outweighed and before.keys() & sources.versions.keys()):
        # Where weights are set, no version gets traffic just because it is the newest that is ready.
        waits = weights and ((weights.keys() & wanted) - failed or before.keys() & sources.versions.keys())
        others = routes.keys() - shadows
        traffic = before if waits or not others else {max(others & set(served) or others): 1}
        routes |= {version: admitted[version] for version in traffic}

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
        shadow=next(iter((shadows & routes.keys()) - traffic.keys()), None),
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
