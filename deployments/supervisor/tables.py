"""Writes the Supervisor's records as a routing table."""

from deployments.contract.table import Cpu, ModelEntry, Route, VersionStatus
from deployments.contract.verdict import Verdict
from deployments.machine.switches import is_on
from deployments.sources.policy import Decision, Tag, inspected
from deployments.supervisor.lifecycle import SHOWN
from deployments.supervisor.revisions import Records, Revision

_REMEMBERED_VERSIONS = 16
_MISSING = "The settings name version {}, which is not in the folder. Add it, or take it out of `versions`."
_NO_CARD = (
    "`gpu` is set, but the model runs on the CPU: the server has no card, or its engine can't use one. "
    "`tagserve inspect` and `tagserve doctor` tell which."
)
_DELETED = (
    "Its files have left the folder, so it will not outlast a restart. Restore them, or name another version."
)


def model_entry(
    tag: str, view: Tag, decision: Decision, records: Records, unstored: tuple[Verdict, ...]
) -> ModelEntry:
    hidden = inspected(view) - decision.routes.keys()
    own = [each for each in reversed(records.of(tag)) if each.source.version not in hidden]
    statuses = [_status(each, view, decision) for each in own]
    unloading = {each.source.version for each in own if each.admitted and not each.app}
    statuses += [
        VersionStatus(each.version, "draining")
        for each in records.draining.values()
        if each.tag == tag and each.version not in unloading and each.table_number
    ]
    statuses += [
        VersionStatus(version, "missing", _explained(version, _MISSING.format(version), view, decision))
        for version in decision.missing
        if version not in decision.routes
    ]
    before = records.entry(tag)
    ended = {*before.ended, *before.routes} - decision.routes.keys()
    return ModelEntry(
        routes={version: route_to(records.revisions[name]) for version, name in decision.routes.items()},
        traffic=decision.traffic,
        version_labels=decision.version_labels,
        versions=tuple(sorted(statuses, key=lambda status: -status.version)),
        ended=tuple(sorted(ended)[-_REMEMBERED_VERSIONS:]),
        load_failures=dict(records.load_failures.get(tag, {})),
        shadow=decision.shadow,
        unserved=decision.unserved,
        unstored=unstored,
        capture=view.sources.capture,
    )


def route_to(revision: Revision) -> Route:
    assert revision.manifest
    only = revision.replicas[0] if len(revision.replicas) == 1 else {}
    batch = revision.placement.batch if revision.placement else revision.source.settings.batch.max_size
    needs_slot = only.get("cores") and only["device"] == "cpu" and is_on("cpu-slots")
    return Route(
        revision=revision.source.revision,
        app=revision.app if revision.state in ("evaluating", "ready") else None,
        manifest=revision.manifest,
        # A pipeline's images travel alone, so that each one's cancellation reaches its steps.
        max_batch=1 if revision.manifest.steps else batch,
        replicas=frozenset((each["node"], each["pid"]) for each in revision.replicas),
        problem=revision.reason if SHOWN[revision.state] == "failed" else None,
        cpu=Cpu(only["node"], only["cores"]) if needs_slot else None,
        waits_to_fill=revision.source.settings.batch.wait_ms > 0 and not revision.manifest.steps,
    )


def _explained(version: int, reason: str | None, view: Tag, decision: Decision) -> str:
    """Adds to a failure what it means for the `versions` settings."""
    if version == view.policy.shadow and decision.shadow is None:
        return f"It is the shadow, but gets no copies. {reason}"
    older = {each for each in view.candidates if each < version} - view.unusable
    if version in view.weights.keys() - decision.traffic and (
        others := decision.traffic or older or view.eligible
    ):
        line = f"versions: {{traffic: {{{max(others)}: 100}}}}"
        return f"{reason} The settings give it traffic. To do without it, name another, as in `{line}`."
    return reason or ""


def _status(revision: Revision, view: Tag, decision: Decision) -> VersionStatus:
    source, state = revision.source, SHOWN[revision.state]
    on_disk = view.sources.versions.get(source.version)
    current = on_disk if on_disk and on_disk.revision == source.revision else None
    objection = (revision.fitness[1] or revision.label_objection) if revision.admitted else None
    reason = revision.reason or objection
    if state == "failed" or objection:
        reason = _explained(source.version, reason, view, decision)
    warnings = on_disk.warnings if on_disk else (_DELETED,) * (source.version in decision.missing)
    is_on_cpu = revision.placement and not revision.placement.share and not source.settings.steps
    ignores_gpu = source.settings.gpu and is_on_cpu and not revision.fallback
    return VersionStatus(
        version=source.version,
        state=state,
        reason=reason,
        manifest=revision.manifest,
        engine=revision.engine[0] or None,
        engine_reason=revision.engine[1] or None,
        replicas=tuple(revision.replicas),
        app=revision.app,
        admitted=revision.admitted,
        warnings=(*warnings, _NO_CARD) if ignores_gpu else warnings,
        fallback=str(revision.fallback) if revision.fallback else None,
        revision=source.revision,
        settings_file=source.settings_name,
        # Lines move without making a new revision, so the folder has their present places.
        findings=(current or source).hints.findings,
        verdict=revision.verdict,
        objection=objection,
        outdated=not current,
    )
