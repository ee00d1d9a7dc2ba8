"""Tries a version in the pipelines that use its tag, before it has any traffic. No state, no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from deployments.contract.errors import NotYet
from deployments.contract.manifest import Manifest
from deployments.contract.settings import Step
from deployments.contract.source import Source
from deployments.contract.table import ModelEntry, Table
from deployments.pipeline.wiring import try_wiring

Prepared = tuple[Source, Manifest | None]
"""A version, with its manifest once it has one."""
Misfits = dict[tuple[str, str, int], str]
"""What does not fit, by a pipeline's tag, its revision and the step."""


def misfits(tried: Prepared, everything: Sequence[Prepared], table: Table) -> Misfits:
    """Returns what would not fit if `tried` had all of its tag's traffic.

    Raises `NotYet` while that depends on a version that is not prepared.
    """
    found: Misfits = {}

    def wired(source: Source, manifest: Manifest | None, path: tuple[str, ...] = ()) -> Manifest:
        if manifest is None:
            raise NotYet(f"It shares a pipeline with {source.tag}, and is waiting for that to be prepared.")
        if not manifest.steps or source.tag in path:
            return manifest

        def answering(step: Step, tag: str) -> list[Manifest]:
            chosen = _answering(step, tag, tried, everything, table)
            return [wired(*each, (*path, source.tag)) for each in chosen]

        manifest, own = try_wiring(manifest, answering)
        found.update({(source.tag, source.revision, number): text for number, text in own.items()})
        return manifest

    reached = {tried[0].tag}  # and then the pipelines that use it, and those that use them
    while users := [
        each for each in everything if each[0].tag not in reached and reached & _used_by(each[0])
    ]:
        reached |= {source.tag for source, _ in users}
        for each in users:
            wired(*each)
    return found


def what_breaks(after: Misfits, before: Misfits, tag: str, old: int) -> str | None:
    """Describes the first misfit that the version `old` does not have, and how to avoid it."""
    for pipeline, revision, step in sorted(after.keys() - before.keys()):
        return (
            f"it would break step {step} of the pipeline {pipeline}. {after[pipeline, revision, step]} "
            "Deploy a model that fits, or keep that pipeline on the old one with "
            f"`{{model: {tag}, version: {old}}}`."
        )
    return None


def label_objection(
    tried: Prepared, labels: Mapping[str, int], everything: Sequence[Prepared], table: Table
) -> str | None:
    """Says why the version labels may not move to `tried`, where `labels` would put them."""
    tag, version = tried[0].tag, tried[0].version
    entry = table.models.get(tag) or ModelEntry()
    for label, old in entry.version_labels.items():
        if labels.get(label) == version != old:
            moved = replace(entry, version_labels=entry.version_labels | {label: version})
            try:
                after = misfits(tried, everything, replace(table, models=table.models | {tag: moved}))
                if breaks := what_breaks(after, misfits(tried, everything, table), tag, old):
                    return f"It does not get the label {label!r}, because {breaks}"
            except NotYet as error:
                return error.message
    return None


def _used_by(source: Source) -> set[str]:
    return {tag for step in source.settings.steps for tag in step.tags}


def _answering(
    step: Step, tag: str, tried: Prepared, everything: Sequence[Prepared], table: Table
) -> list[Prepared]:
    """Returns the versions that would answer a step. Until a tag has traffic, its newest stands in."""
    entry = table.models.get(tag) or ModelEntry()
    named = entry.version_labels.get(step.version_label) if step.version_label else step.version
    if tag == tried[0].tag and named in (None, tried[0].version):
        return [tried]
    own = sorted((each for each in everything if each[0].tag == tag), key=lambda each: each[0].version)
    if named is None and not entry.traffic:
        return own[-1:]
    routed = {
        route.revision
        for at, route in entry.routes.items()
        if at in ([named] if named is not None else entry.traffic)
    }
    return [each for each in own if each[0].revision in routed]
