"""Decides, for one tag, which versions are wanted, what each is compared with, and who answers. No I/O."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from deployments.contract.settings import VersionSettings
from deployments.contract.source import Source, TagSources

Fitness = Literal["fit", "no_worse", "undecided", "unfit"]
"""A revision that answers photos and suits its pipelines is `fit`. Any other is compared with its
predecessors: it is `unfit` if one of them does better, and `undecided` while one is not prepared yet.
"""

# A tag of models that take only tensors would otherwise prepare every version at each start.
_MOST_PREDECESSORS = 3


@dataclass(frozen=True)
class Known:
    """A revision that the Supervisor has already taken up."""

    revision: str
    version: int
    admitted: bool = False
    """Whether it has loaded, and passed its examples and its gate."""
    failed: bool = False
    given_up: bool = False
    """Whether it has failed in a way, or so often, that nothing should wait for it."""
    rejected: bool = False
    needs_baseline: bool = False
    fitness: Fitness = "fit"
    misfits: bool = False
    """Whether a pipeline's steps don't fit it."""
    answers_photos: bool = True
    takes_labels: bool = True
    """Whether version labels may move to it without breaking a pipeline."""


@dataclass(frozen=True)
class Tag:
    """All that the decisions about a tag follow from."""

    sources: TagSources
    known: Sequence[Known] = ()
    """Oldest first."""
    split: Mapping[int, float] = field(default_factory=dict)
    """The split in force, if it answers every request. A starting server has none."""
    labels: Mapping[str, int] = field(default_factory=dict)
    """The version labels in force."""
    pinned: Collection[int] = ()
    """The versions that pipelines' steps name."""
    holdout: str | None = None
    """The digest of the gate's photos."""

    @cached_property
    def policy(self) -> VersionSettings:
        return self.sources.policy or VersionSettings()

    @cached_property
    def weights(self) -> dict[int, float]:
        return {version: weight for version, weight in self.policy.traffic.items() if weight}

    @cached_property
    def listed(self) -> list[int]:
        return self.policy.serve if isinstance(self.policy.serve, list) else []

    @cached_property
    def main(self) -> int | None:
        """The version that the settings give most traffic, if they name one."""
        heaviest = max(sorted(self.weights), key=self.weights.__getitem__, default=None)
        return heaviest if self.weights else max(self.listed, default=None)

    @cached_property
    def candidates(self) -> list[int]:
        """The versions in the folder that `serve` may choose from, newest first."""
        allowed = self.sources.versions.keys() & (self.listed or self.sources.versions)
        return sorted(allowed - {self.policy.shadow}, reverse=True)

    @cached_property
    def current(self) -> dict[int, Known]:
        """By version, the revision that is in the folder, if it has been taken up."""
        on_disk = {each.revision for each in self.sources.versions.values()}
        return {each.version: each for each in self.known if each.revision in on_disk}

    @cached_property
    def admitted(self) -> dict[int, Known]:
        """By version, the revision that would answer: a fit one, then the folder's, then the newest."""
        ranked = sorted(self.known, key=lambda each: (_is_fit(each), each is self.current.get(each.version)))
        return {each.version: each for each in ranked if each.admitted}

    @cached_property
    def eligible(self) -> set[int]:
        """The versions that could take traffic now."""
        return {version for version, each in self.admitted.items() if _is_fit(each)}

    @cached_property
    def unusable(self) -> set[int]:
        """The versions that can't be expected to take traffic."""
        broken = {version for version, source in self.sources.versions.items() if source.problem}
        return (broken | self.where(lambda each: each.failed or each.fitness == "unfit")) - self.eligible

    @cached_property
    def stopped(self) -> set[int]:
        return self.where(lambda each: each.rejected) - self.admitted.keys()

    def where(self, holds: Callable[[Known], bool]) -> set[int]:
        return {version for version, each in self.current.items() if holds(each)}


def _is_fit(known: Known) -> bool:
    return known.fitness in ("fit", "no_worse")


@dataclass(frozen=True)
class Decision:
    load: list[Source]
    retire: list[str]
    routes: dict[int, str]
    """The revision that answers for each version."""
    traffic: dict[int, float]
    unserved: dict[int, float]
    version_labels: dict[str, int]
    shadow: int | None
    missing: list[int]
    """Versions that the settings name and the folder lacks."""


def served(tag: Tag) -> list[int]:
    """Returns the versions that `serve` asks for. Unusable ones stay, so that their reasons show."""
    if not _count(tag):
        return tag.candidates
    # Unlike failed ones, unfit versions take memory, so only the newest of them stays.
    unfit = tag.where(lambda each: each.fitness == "unfit") - tag.eligible - {*tag.candidates[:1]}
    return [version for version in _latest(tag) if version not in unfit]


def _latest(tag: Tag) -> list[int]:
    """Returns the newest versions, down to the last usable one that `latest N` asks for."""
    count = _count(tag)
    usable = [version for version in tag.candidates if version not in tag.unusable][:count]
    return [version for version in tag.candidates if count and (len(usable) < count or version >= usable[-1])]


def _count(tag: Tag) -> int:
    serve = str(tag.policy.serve)
    return int(serve.removeprefix("latest") or 1) if serve.startswith("latest") else 0


def baseline(tag: Tag, version: int) -> int | None:
    """Returns the version that `max_drop` compares this one with, or None if this is the tag's first.

    It is never a newer one, so versions with no verdicts are judged oldest first.
    """
    if _faces_main(tag, version):
        return tag.main
    scored = set(tag.sources.scores(tag.holdout))
    passed = scored | {each.version for each in tag.sources.verdicts if each.passed}
    earlier = tag.admitted.get(version)
    if version in scored or (earlier and earlier.answers_photos):  # its earlier files
        return version
    older = {each for each in (*tag.sources.versions, *tag.admitted) if each < version}
    given_up = tag.where(lambda each: each.given_up) - tag.admitted.keys()
    given_up -= scored | (passed - tag.stopped)  # damage to a good version must not lower the bar
    deleted = set() if version in passed else {each for each in passed - older if each < version}
    # With no working version left, it is compared with a broken or deleted one, which may be impossible.
    return max(older - given_up or older - tag.stopped or deleted or older, default=None)


def _faces_main(tag: Tag, version: int) -> bool:
    return tag.main is not None and tag.main < version and tag.main not in tag.stopped


def predecessors(tag: Tag, version: int, misfits: bool) -> set[int]:
    """Returns the versions that would have this one's traffic if it did not."""
    in_force = tag.split.keys() & tag.eligible
    if version not in tag.weights and any(each > version for each in in_force & {*tag.candidates}):
        return set()  # it is too old to get any
    if tag.weights:
        return in_force | {each for each in tag.weights if each < version or each == tag.main}
    older = [] if tag.listed else [each for each in tag.candidates if each < version]
    return in_force | {*(older if misfits else older[:_MOST_PREDECESSORS])}


def named(tag: Tag) -> set[int]:
    """Returns the versions that the settings ask for, whether or not they are in the folder."""
    policy, shadow = tag.policy, () if tag.policy.shadow is None else (tag.policy.shadow,)
    return {*served(tag), *tag.listed, *policy.labels.values(), *policy.traffic, *shadow}


def in_use(tag: Tag) -> set[int]:
    """Returns the versions that callers rely on, unlike a new one that is only waiting to be promoted."""
    chosen = () if tag.policy.serve == "latest" else served(tag)
    return {*tag.split, *tag.weights, *tag.labels.values(), *tag.pinned, *chosen}


def wanted(tag: Tag) -> set[int]:
    """Returns the versions to load: the named ones, and the baselines of those that await a verdict."""
    return {*named(tag), *tag.pinned, *_baselines(tag)} & tag.sources.versions.keys()


def _baselines(tag: Tag) -> set[int]:
    asked, found = {*named(tag), *tag.pinned}, set[int]()
    for version in sorted(tag.where(lambda each: each.needs_baseline), reverse=True):
        if version not in asked | found or _faces_main(tag, version):
            continue
        if (before := baseline(tag, version)) is not None:
            # Those in between stay too, or we would forget why they were passed over.
            found |= {each for each in tag.sources.versions if before <= each < version}
    return found


def inspected(tag: Tag) -> set[int]:
    """Returns the versions that are only prepared, to see whether they do better than a wanted one."""
    loaded = wanted(tag)
    doubted = loaded & tag.where(lambda each: each.fitness != "fit")
    others = {
        each for version in doubted for each in predecessors(tag, version, tag.current[version].misfits)
    }
    return ({*others, *_latest(tag)} & tag.sources.versions.keys()) - loaded


def split(tag: Tag) -> dict[int, float]:
    """Returns the weights for requests that name no version. Those of a version that can't answer fail."""
    in_force = dict(tag.split) if tag.split.keys() <= tag.eligible else {}
    if not (weights := tag.weights):
        usable = [each for each in served(tag) if each not in tag.unusable]
        if usable and usable[0] in tag.eligible:
            return {usable[0]: 1}
        # While the newest loads or is judged, the next best answers, unless that would be a step back.
        # A starting server does not replay the whole history, so there only the newest's baseline may.
        baselines = _baselines(tag) & (
            tag.eligible if in_force else {baseline(tag, each) for each in usable[:1]}
        )
        stand_in = max({*usable, *baselines} & {*tag.candidates} & tag.eligible, default=None)
        return {stand_in: 1} if stand_in is not None and stand_in > max(in_force, default=-1) else in_force
    ready = {each: weights[each] for each in weights if each in tag.eligible and each in tag.sources.versions}
    lacking, oldest = sum(weights[each] for each in weights.keys() - ready), min(weights)
    if lacking and ready.get(oldest, 0) > sum(weights.values()) / 2:
        # The established version answers for its canaries, just as it did before they were named.
        return ready | {oldest: ready[oldest] + lacking}
    return in_force if lacking and in_force else weights


def version_labels(tag: Tag) -> dict[str, int]:
    """Returns each label's version. A label moves only once its new version is admitted."""
    takers = {version for version, each in tag.admitted.items() if each.takes_labels}
    return {
        label: tag.labels[label]
        if version not in takers and tag.labels.get(label) in tag.admitted
        else version
        for label, version in tag.policy.labels.items()
    }


def decide(tag: Tag) -> Decision:
    """Decides what a tag loads, retires and routes. What answers stays until its replacement is admitted."""
    loaded, weights, labels = wanted(tag), split(tag), version_labels(tag)
    traffic = {version: weight for version, weight in weights.items() if version in tag.eligible}
    routed = {*loaded, *traffic, *labels.values(), *tag.pinned}
    if {*served(tag)} - tag.admitted.keys() - tag.unusable:
        routed |= {*sorted(tag.admitted.keys() - {tag.policy.shadow}, reverse=True)[: _count(tag)]}
    routes = {version: each.revision for version, each in tag.admitted.items() if version in routed}
    sources = [tag.sources.versions[each] for each in sorted(loaded | inspected(tag), reverse=True)]
    keep = {*routes.values(), *(each.revision for each in sources)}
    return Decision(
        load=[each for each in sources if each.version not in tag.current],
        retire=[each.revision for each in tag.known if each.revision not in keep],
        routes=routes,
        traffic=traffic,
        unserved={version: weight for version, weight in weights.items() if version not in traffic},
        version_labels=labels,
        shadow=tag.policy.shadow if tag.policy.shadow in routes.keys() - traffic else None,
        missing=sorted(named(tag) - tag.sources.versions.keys()),
    )
