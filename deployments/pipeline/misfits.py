"""Tries a version in the pipelines that use its tag, before it has any traffic. No state, no I/O."""

from collections.abc import Sequence

from deployments.contract.errors import NotYet
from deployments.contract.manifest import Manifest
from deployments.contract.settings import Step
from deployments.contract.source import Source
from deployments.contract.table import ModelEntry, Table
from deployments.pipeline.wiring import try_wiring

Prepared = tuple[Source, Manifest | None]
"""A version, with its manifest once it has one."""


def misfits(tried: Prepared, everything: Sequence[Prepared], table: Table) -> dict[tuple[str, int], str]:
    """Returns what would not fit if `tried` had all of its tag's traffic, by pipeline and step.

    Raises `NotYet` while that depends on a version that is not prepared.
    """
    found: dict[tuple[str, int], str] = {}

    def wired(source: Source, manifest: Manifest | None, path: tuple[str, ...] = ()) -> Manifest:
        if manifest is None:
            raise NotYet(f"It shares a pipeline with {source.tag}, and is waiting for that to be prepared.")
        if not manifest.steps or source.tag in path:
            return manifest

        def answering(step: Step, tag: str) -> list[Manifest]:
            chosen = _answering(step, tag, tried, everything, table)
            return [wired(*each, (*path, source.tag)) for each in chosen]

        manifest, own = try_wiring(manifest, answering)
        found.update({(source.tag, number): text for number, text in own.items()})
        return manifest

    reached = {tried[0].tag}  # and then the pipelines that use it, and those that use them
    while users := [
        each for each in everything if each[0].tag not in reached and reached & _used_by(each[0])
    ]:
        reached |= {source.tag for source, _ in users}
        for each in users:
            wired(*each)
    return found


def _used_by(source: Source) -> set[str]:
    return {tag for step in source.settings.steps for tag in step.tags}


def _answering(
    step: Step, tag: str, tried: Prepared, everything: Sequence[Prepared], table: Table
) -> list[Prepared]:
    """Returns the versions that would answer a step. Until a tag has traffic, its newest stands in."""
    entry = table.models.get(tag) or ModelEntry()
    named = entry.version_labels.get(step.version_label) if step.version_label else step.version
    if tag == tried[0].tag and (named is None or (named == tried[0].version and named in entry.routes)):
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
