"""Keeps a new version from traffic until it has passed its `evaluation`."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions
from deployments.contract.table import ModelEntry, RouterReport
from deployments.dispatch.dispatcher import Dispatcher
from deployments.dispatch.links import ModelLinks
from deployments.evaluation.asking import ScoredVersion, ask_through
from deployments.pipeline.calls import for_steps
from deployments.snapshots.cache import Cache
from deployments.sources.policy import Decision
from deployments.supervisor.evaluation import evaluate
from deployments.supervisor.revisions import Fail, Records, Revision
from deployments.supervisor.tables import route_to
from deployments.supervisor.verdicts import Verdict, Verdicts

logger = logging.getLogger(__name__)

GATE = "gate"


@dataclass
class _Evaluation:
    baseline: Revision | None
    task: asyncio.Task[Verdict]


class Gate:
    """Evaluates new versions. It reaches their replicas as a router does, with a table of its own."""

    def __init__(self, records: Records, fail: Fail, nudge: Callable[[], None]) -> None:
        self._records, self._fail, self._nudge = records, fail, nudge
        self._verdicts = Verdicts(Cache().folder / "verdicts")
        self._links = ModelLinks(GATE)
        self._dispatcher = Dispatcher(for_steps(ServerOptions(models=".")), self._links.send, nudge)
        self._evaluations: dict[Revision, _Evaluation] = {}

    def review(self, decisions: dict[str, Decision], now: float) -> None:
        due = set()
        for revision in self._records.revisions.values():
            self._follow_settings(revision, now)
            decision = decisions[revision.source.tag]
            revision.needs_baseline = self._needs_baseline(revision, decision)
            if revision.gate != "open" and revision.verdict is None and self._is_due(revision):
                due.add(revision)
                self._follow_evaluation(revision, self._baseline(revision, decision), now)
            if revision.gate != "open" and revision.verdict and revision.state != "failed":
                self._stop(revision, revision.verdict.summary, again=False)
        for revision in self._evaluations.keys() - due:
            self._evaluations.pop(revision).task.cancel()

    async def follow_table(self) -> RouterReport | None:
        """Updates the gate's own table, and returns its report while it uses any app."""
        taking_part = {
            each for new, running in self._evaluations.items() for each in (new, running.baseline) if each
        }
        own = {}
        for each in taking_part:
            route = replace(route_to(each), app=each.app) if each.is_being_evaluated else route_to(each)
            own[_tag(each)] = ModelEntry({each.source.version: route})
        table = self._records.table
        self._dispatcher.update(replace(table, models=table.models | own if own else {}))
        report = self._dispatcher.report(GATE, {})
        await self._links.keep_only(report.apps_in_use)
        return report if own or report.apps_in_use else None

    def _follow_settings(self, revision: Revision, now: float) -> None:
        sources = (self._records.wanted or {}).get(revision.source.tag)
        source = sources.versions.get(revision.source.version) if sources else None
        if not source or source.revision != revision.source.revision:
            return
        if (settings := source.settings.evaluation) == revision.evaluation:
            return
        if revision.gate != "open" and revision.state == "failed":
            revision.retry_at = now
        if running := self._evaluations.pop(revision, None):
            running.task.cancel()
        verdict = self._verdicts.find(source, settings) if settings else None
        if settings and revision.admitted and not (verdict and verdict.passed):
            self._verdicts.remember(source, verdict := Verdict(settings=settings, passed=True))
        revision.evaluation, revision.verdict = settings, verdict
        revision.gate = "open" if settings is None or (verdict and verdict.passed) else "shut"

    def _others(self, revision: Revision) -> list[Revision]:
        tag = revision.source.tag
        return [
            each
            for each in self._records.revisions.values()
            if each.source.tag == tag and each is not revision
        ]

    def _needs_baseline(self, revision: Revision, decision: Decision) -> bool:
        """Says whether an older version must load, back to the last that passed or else the previous one."""
        settings, version = revision.evaluation, revision.source.version
        if revision.gate == "open" or revision.verdict or decision.traffic:
            return False
        if settings is None or settings.max_drop is None or self._pinned_others(revision):
            return False
        if not any(each.needs_baseline and each.source.version > version for each in self._others(revision)):
            return True
        on_disk = (self._records.wanted or {})[revision.source.tag].versions
        verdicts = (
            self._verdicts.find(each, settings) for each in on_disk.values() if each.version < version
        )
        return any(each and each.passed for each in verdicts)

    def _pinned_others(self, revision: Revision) -> list[Revision]:
        """Returns the versions that the settings give traffic to, unless this is one of them."""
        policy = (self._records.wanted or {})[revision.source.tag].policy
        weights = policy.traffic if policy and not policy.traffic.get(revision.source.version) else {}
        return [
            each
            for each in self._others(revision)
            if weights.get(each.source.version) and not each.known.failed
        ]

    def _is_due(self, revision: Revision) -> bool:
        """Says whether to evaluate it now: not while a version that may become its baseline is loading."""
        if revision.state != "loading" or revision.lacks_models:
            return False
        version = revision.source.version
        awaited = [
            each
            for each in self._pinned_others(revision)
            if not each.needs_baseline or each.source.version < version
        ]
        if revision.needs_baseline:
            awaited += [each for each in self._others(revision) if each.source.version < version]
        return all(each.admitted or each.known.failed for each in awaited)

    def _baseline(self, revision: Revision, decision: Decision) -> Revision | None:
        """Returns the version with most traffic, unless it has failed."""
        candidates = decision.traffic or dict.fromkeys(decision.routes.keys() - {decision.shadow}, 1.0)
        version = max(candidates, key=lambda each: (candidates[each], each), default=None)
        if version is None:
            return None
        baseline = self._records.revisions[decision.routes[version]]
        return None if baseline.state == "failed" else baseline

    def _follow_evaluation(self, revision: Revision, baseline: Revision | None, now: float) -> None:
        running = self._evaluations.get(revision)
        if running is None or running.baseline is not baseline:
            if running:
                running.task.cancel()
            self._records.release(revision)
            revision.gate = "shut"
            task = asyncio.create_task(self._judge(revision, baseline), context=contextvars.Context())
            task.add_done_callback(lambda _: self._nudge())
            self._evaluations[revision] = running = _Evaluation(baseline, task)
        if not running.task.done():
            revision.reason = revision.reason or "It is being evaluated."
            return
        del self._evaluations[revision]
        if error := running.task.exception():
            if not isinstance(error, TagserveError):
                logger.error(
                    "Evaluating %s failed.", revision.name, exc_info=error, extra=revision.log_fields
                )
            cause = error if isinstance(error, TagserveError) else "See the Supervisor's log."
            revision.attempts += 1
            self._stop(revision, f"It can't be evaluated. {cause}", again=True)
            return
        revision.verdict = verdict = running.task.result()
        self._verdicts.remember(revision.source, verdict)
        if verdict.passed:
            logger.info("%s: %s", revision.name, verdict.summary, extra=revision.log_fields)
            revision.gate, revision.needs_baseline = "open", False
            revision.enter("loading", now)

    async def _judge(self, revision: Revision, baseline: Revision | None) -> Verdict:
        def scored(each: Revision) -> ScoredVersion:
            assert each.manifest
            ask = ask_through(self._dispatcher.dispatch, _tag(each), each.source.version)
            readout = each.manifest.default.readout
            return ScoredVersion(each.source.version, readout.kind, bool(readout.labels), ask)

        def let_load() -> None:
            revision.gate = "evaluating"
            self._nudge()

        while _tag(revision) not in self._dispatcher.table.models or (
            baseline and _tag(baseline) not in self._dispatcher.table.models
        ):
            await asyncio.sleep(0.01)  # until the end of this round
        assert revision.evaluation
        before = scored(baseline) if baseline else None
        return await evaluate(revision.evaluation, scored(revision), before, let_load)

    def _stop(self, revision: Revision, reason: str, again: bool) -> None:
        self._records.release(revision)
        revision.gate, revision.needs_baseline = "shut", False
        self._fail(revision, reason, again)


def _tag(revision: Revision) -> str:
    """Names a revision in the gate's table, where two revisions of one version may stand."""
    return f"{revision.name} ({revision.source.revision[:6]})"
