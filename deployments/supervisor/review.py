"""Checks in every round what each prepared revision depends on: its models, its pipelines and its gate."""

from collections.abc import Mapping, Sequence

from deployments.contract.errors import LoadError, NotYet
from deployments.contract.settings import Step
from deployments.pipeline.misfits import Prepared, label_objection, misfits, what_breaks
from deployments.pipeline.wiring import pinned_versions, steps_by_tag, wire
from deployments.sources.policy import Fitness, Tag, inspected, predecessors
from deployments.supervisor.gate import Gate, ScoreError
from deployments.supervisor.lifecycle import UNDER_REVIEW
from deployments.supervisor.revisions import Records, Revision

_NO_PHOTOS = (
    "It takes no traffic, because it can't answer a photo alone, and {old} can. {question}"
    "If no caller sends photos, set `versions: {{serve: [{new}]}}`."
)


def review(records: Records, gate: Gate) -> None:
    on_disk = steps_by_tag(records.wanted or {})
    taken_up = (each.source.settings.steps for each in records.revisions.values())
    records.pins = pinned_versions([*on_disk.values(), *taken_up])
    revisions = (each for each in records.revisions.values() if each.state not in ("failed", "rejected"))
    alive = [(each.source, each.manifest) for each in revisions]
    for tag, sources in (records.wanted or {}).items():
        gate.enforce(tag, sources)
        # Oldest first, because a revision's baseline follows from how the older ones stand.
        for revision in sorted(records.of(tag), key=lambda each: each.source.version):
            try:
                if revision.state in UNDER_REVIEW:
                    _check(revision, records, gate, on_disk, alive)
            except ScoreError as error:
                records.fail(revision, error.message, again=True)
            except LoadError as error:
                records.apply(revision, "waits" if isinstance(error, NotYet) else "lacks", error.message)


def _check(
    revision: Revision,
    records: Records,
    gate: Gate,
    on_disk: Mapping[str, Sequence[Step]],
    alive: list[Prepared],
) -> None:
    assert revision.manifest
    source, tag = revision.source, records.view(revision.source.tag)
    if revision.manifest.steps:
        revision.manifest = wire(source.tag, revision.manifest, records.table, on_disk)
    revision.fitness = fitness, reason = _fitness(revision, tag, records, alive)
    revision.label_objection = label_objection(
        (source, revision.manifest), tag.policy.labels, alive, records.table
    )
    is_routed = revision.admitted and source.version in records.entry(source.tag).routes
    if not is_routed and (fitness == "undecided" or source.version in inspected(tag)):
        raise NotYet(reason or "It is prepared only to be compared.")
    if tag.sources.gate and not revision.verdict:
        gate.judge(revision, tag)
    if revision.state in ("blocked", "stuck"):
        records.apply(revision, "unblocked")
    elif revision.state == "evaluating" and (revision.verdict or not tag.sources.gate):
        records.apply(revision, "cleared")


def _fitness(
    revision: Revision, tag: Tag, records: Records, alive: list[Prepared]
) -> tuple[Fitness, str | None]:
    """Compares a revision with the versions that would have its traffic. One that has traffic keeps it."""
    source, manifest, entry = revision.source, revision.manifest, records.entry(revision.source.tag)
    in_force = sorted(entry.routes[version].revision for version in entry.traffic)
    if not manifest or source.revision in in_force or not predecessors(tag, source.version, False):
        return "fit", None
    lacks_photos = not manifest.answers_photos and source.version not in tag.listed
    try:
        revision.misfits = bool(own := misfits((source, manifest), alive, records.table))
        if not (own or lacks_photos):
            return "fit", None
        versions = predecessors(tag, source.version, revision.misfits) & tag.sources.versions.keys()
        known = [tag.current.get(each) for each in sorted(versions, reverse=True)]
        names = [*in_force, *(each.revision for each in known if each and not each.given_up)]
        others = [records.revisions[name] for name in names if name in records.revisions]
        for old, theirs in ((each.source, each.manifest) for each in others if each.manifest):
            if lacks_photos and old.version <= source.version and theirs.answers_photos:
                question = f"{manifest.default.question} " if manifest.default.question else ""
                able = "its earlier revision" if old.version == source.version else f"version {old.version}"
                return "unfit", _NO_PHOTOS.format(old=able, new=source.version, question=question)
            if breaks := what_breaks(own, misfits((old, theirs), alive, records.table), old.tag, old.version):
                return "unfit", f"It takes no traffic, because {breaks}"
    except NotYet as error:
        return "undecided", error.message
    if None in known or not all(each.manifest for each in others):
        return "undecided", "It is waiting to be compared with the versions before it."
    return "no_worse", None
