"""Writes the Supervisor's records as a routing table."""

from pathlib import PurePosixPath

from deployments.contract.source import Source
from deployments.contract.table import Cpu, ModelEntry, Route, VersionStatus
from deployments.sources.policy import Decision
from deployments.supervisor.revisions import Records, Revision

_REMEMBERED_VERSIONS = 16
_DELETED = (
    "Its files have left the folder, so it will not outlast a restart. Restore them, or name another version."
)


def model_entry(tag: str, decision: Decision, records: Records) -> ModelEntry:
    own = [each for each in reversed(records.revisions.values()) if each.source.tag == tag]
    on_disk = records.wanted[tag].versions if records.wanted else {}
    warnings = {number: each.warnings for number, each in on_disk.items()} | dict.fromkeys(
        decision.missing, (_DELETED,)
    )
    statuses = [_status(each, warnings.get(each.source.version, each.source.warnings)) for each in own]
    unloading = {each.source.version for each in own if each.admitted and not each.app}
    statuses += [
        VersionStatus(each.version, "draining")
        for each in records.draining.values()
        if each.tag == tag and each.version not in unloading and each.table_number
    ]
    statuses += [
        VersionStatus(version, "missing", f"The settings name version {version}, which is not in the folder.")
        for version in decision.missing
        if version not in decision.routes
    ]
    before = records.table.models.get(tag, ModelEntry())
    ended = {*before.ended, *before.routes} - decision.routes.keys()
    return ModelEntry(
        routes={version: route_to(records.revisions[name]) for version, name in decision.routes.items()},
        traffic=decision.traffic,
        version_labels=decision.version_labels,
        versions=tuple(sorted(statuses, key=lambda status: -status.version)),
        ended=tuple(sorted(ended)[-_REMEMBERED_VERSIONS:]),
        load_failures=dict(records.load_failures.get(tag, {})),
        shadow=decision.shadow,
    )


def route_to(revision: Revision) -> Route:
    assert revision.manifest
    only = revision.replicas[0] if len(revision.replicas) == 1 else {}
    return Route(
        revision=revision.source.revision,
        app=revision.app if revision.state == "ready" else None,
        manifest=revision.manifest,
        # A pipeline's images travel alone, so that each one's cancellation reaches its steps.
        max_batch=1 if revision.manifest.steps else revision.source.settings.batch.max_size,
        replicas=frozenset((each["node"], each["pid"]) for each in revision.replicas),
        problem=revision.reason if revision.state == "failed" else None,
        cpu=Cpu(only["node"], only["cores"]) if only.get("cores") and only["device"] == "cpu" else None,
        waits_to_fill=revision.source.settings.batch.wait_ms > 0 and not revision.manifest.steps,
    )


def _settings_file(source: Source) -> str:
    root, path = PurePosixPath(source.store.rpartition("://")[2]), PurePosixPath(source.settings_file)
    return str(path.relative_to(root)) if root in path.parents else path.name


def _status(revision: Revision, warnings: tuple[str, ...]) -> VersionStatus:
    verdict = revision.verdict
    return VersionStatus(
        version=revision.source.version,
        state=revision.state,
        reason=revision.reason,
        manifest=revision.manifest,
        engine=revision.engine,
        engine_reason=revision.engine_reason,
        replicas=tuple(revision.replicas),
        app=revision.app,
        admitted=revision.admitted,
        warnings=warnings,
        revision=revision.source.revision,
        settings_file=_settings_file(revision.source),
        evaluation=verdict.model_dump(exclude={"settings"}) | {"summary": verdict.summary}
        if verdict
        else None,
    )
