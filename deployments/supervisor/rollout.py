"""The control loop's round: observe, review, decide, place, publish, drain."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

import psutil

from deployments.contract.errors import LoadError
from deployments.contract.replica import CardError
from deployments.contract.source import TagSources
from deployments.contract.states import ON_ITS_WAY
from deployments.contract.table import RouterReport, Table
from deployments.prepare.pool import Preparer
from deployments.snapshots.cache import CacheError
from deployments.sources.policy import Decision, Tag, decide
from deployments.sources.verdicts import Verdicts
from deployments.supervisor.apps import AppStatus, ServeApps
from deployments.supervisor.gate import Gate
from deployments.supervisor.lifecycle import SHOWN
from deployments.supervisor.load_order import asked_for
from deployments.supervisor.loads import Loads, free_card
from deployments.supervisor.preparations import Preparations
from deployments.supervisor.review import review
from deployments.supervisor.revisions import ATTEMPTS, Records, Revision
from deployments.supervisor.scoring import GATE, Scorer
from deployments.supervisor.tables import model_entry
from deployments.supervisor.trials import settle_trials

logger = logging.getLogger(__name__)

_ROUTER_GONE_SECONDS = 10
_ROUTERS_REPORT_WITHIN_SECONDS = 3
_START_TIMEOUT_SECONDS = 1800  # a cloud may take this long to bring up a node
_ALL_REPLICAS_SECONDS = 60


class Rollout:
    """Brings the apps in line with the folder. Only `reconcile` moves a revision from state to state."""

    def __init__(
        self,
        owner: str,
        apps: ServeApps,
        preparer: Preparer,
        verdicts: Verdicts,
        scorer: Scorer,
        nudge: Callable[[], None],
        failure_level: int,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Recovers the records. `nudge` asks for a round of `reconcile` soon."""
        self._apps, self._preparer, self._verdicts, self._scorer = apps, preparer, verdicts, scorer
        self._nudge, self._clock, self._failure_level = nudge, clock, failure_level
        self._saving = asyncio.Lock()
        self._saved = apps.load()
        self.records = Records.load(self._saved, apps.made_by) if self._saved else Records()
        self._reports: dict[str, tuple[RouterReport, float]] = {}
        self._logged: dict[Revision, str | None] = {}
        self._first_tags: set[str] | None = None
        self._began = self._clock()
        self._preparations = Preparations(self.records, preparer, nudge)
        self._loads = Loads(self.records, owner, apps, self._save, self._began)
        self._gate = Gate(self.records, verdicts, scorer)

    @property
    def busy(self) -> bool:
        """Says whether something is under way that is worth checking on often."""
        loading = any(each.state in ("queued", "starting") for each in self.records.revisions.values())
        return loading or bool(self.records.draining or self.records.trials)

    def record_report(self, report: RouterReport) -> None:
        now = self._clock()
        self._reports[report.router] = report, now
        for name, idle in report.idle_seconds.items():
            if revision := self.records.revisions.get(name):
                revision.last_used = max(revision.last_used, now - idle)
                if not idle and revision.state == "idle":
                    self._nudge()

    async def lease(self, app: str, pid: int, given: str | None) -> str | None:
        """Returns a starting replica's card, or None while there is none. Ray may have `given` it one."""
        hardware = None if given else await self._loads.hardware()
        revision = next((each for each in self.records.loaded if each.app == app), None)
        if revision is None:
            raise LoadError("This version has been retired.")
        self._forget_ended_replicas(revision)
        offered = free_card(revision, self.records, hardware) if hardware else given
        if card := revision.leases.get(pid) or offered:
            revision.leases[pid] = card
            await self._save()
            self._nudge()
        return card

    def _forget_ended_replicas(self, revision: Revision) -> None:
        assert revision.placement
        if not revision.placement.ray_picks_cards:
            revision.leases = {pid: card for pid, card in revision.leases.items() if psutil.pid_exists(pid)}
        elif revision.state == "ready":  # they are on other nodes, and now report their own cards
            revision.leases = {}

    async def reconcile(self, wanted: dict[str, TagSources] | None, problem: str | None) -> None:
        """Runs one round of the control loop. `wanted` is None until the folder has been read."""
        records, now = self.records, self._clock()
        records.wanted, records.now, before = wanted, now, records.table
        records.note_stirring()
        await self._observe()
        self._preparations.collect()
        for tag in {each.source.tag for each in records.revisions.values()} - {*(wanted or ())}:
            records.retire(each.source.revision for each in records.of(tag))
        settle_trials(records)
        review(records, self._gate)
        decisions = self._decide()
        self._preparations.start(asked_for(self.live_reports(now)))
        self._loads.wake_and_unload(self.live_reports(now), now)
        tags = len(wanted or ()) or 1
        await self._loads.start_waiting(tags, self.live_reports(now), now)
        await self._loads.start_trial(tags)
        self._preparer.keep_only({each.snapshot for each in records.revisions.values() if each.snapshot})
        await self._publish(decisions, problem)
        self._log_failures()
        if report := await self._scorer.end_round(records.table):
            self.record_report(report)
        else:
            self._reports.pop(GATE, None)
        await self._delete_drained(now)
        if records.table is not before:  # pipelines and fitness follow the table
            self._nudge()

    async def delete_everything(self) -> None:
        for app in self.records.apps:
            await asyncio.to_thread(self._apps.delete, app)
        while set(self.records.apps) & (await asyncio.to_thread(self._apps.statuses)).keys():
            await asyncio.sleep(0.1)
        await asyncio.to_thread(self._apps.save, None)

    async def _observe(self) -> None:
        """Brings the records up to date with what Serve is running."""
        records = self.records
        deployed = {each.app: each for each in records.loaded if each.app}
        running = await asyncio.to_thread(self._apps.replicas)
        for app, revision in deployed.items():
            before = {each["pid"] for each in revision.replicas}
            revision.replicas = sorted(running.get(app, []), key=lambda each: (each["node"], each["pid"]))
            for ended in sorted(before - {each["pid"] for each in revision.replicas}):
                too_few = len(revision.replicas) < revision.holding.min_replicas
                level = logging.WARNING if too_few else logging.INFO
                logger.log(level, "The replica with pid %d has ended.", ended, extra=revision.log_fields)
            self._forget_ended_replicas(revision)
            for first in revision.replicas[:1]:
                revision.engine = first["engine"], first["engine_reason"]
                revision.peak = first.get("peak") or revision.peak
        if not (self.busy or any(each.lacks_replicas or each.reason for each in deployed.values())):
            return
        statuses = await asyncio.to_thread(self._apps.statuses)
        for app, revision in deployed.items():
            self._follow(revision, statuses.get(app))
        for app in records.draining.keys() - statuses:
            del records.draining[app]

    def _follow(self, revision: Revision, status: AppStatus | None) -> None:
        assert revision.placement
        records, waited = self.records, self.records.now - revision.since
        enough = 1 if waited > _ALL_REPLICAS_SECONDS else revision.placement.min_replicas
        if status is None:  # somebody deleted it, or we were stopped before we deployed it
            records.apply(revision, "moved")
        elif status.reason and CardError.explains(status.reason) and _has_given_up(revision, status):
            revision.fall_back(status.reason, records.now)
            records.apply(revision, "moved", status.reason)
        elif revision.state == "ready" or (revision.state == "evaluating" and revision.replicas):
            revision.reason = status.reason if revision.lacks_replicas else None
        elif status.failed or waited > _START_TIMEOUT_SECONDS:
            revision.failed_starts += 1
            reason = status.reason or "Its replica died or never started; see its log in Ray's dashboard."
            may_pass = CacheError.explains(reason) if status.reason else revision.failed_starts < ATTEMPTS
            records.fail(revision, reason, again=revision.admitted or may_pass)
        elif len(revision.replicas) >= enough:
            records.apply(revision, "started")
        elif "resources" in status.message.lower():
            revision.reason = f"It is waiting for the cluster. {status.message.split('. ')[0]}."

    def _decide(self) -> dict[str, tuple[Tag, Decision]]:
        """Takes up the revisions that the policy asks for, and retires those that it has done with."""
        records, decisions = self.records, {}
        for tag in sorted(records.wanted or ()):
            while (decision := decide(view := records.view(tag))).load:
                for source in decision.load:
                    records.revisions[source.revision] = revision = Revision(source)
                    if source.problem:
                        records.fail(revision, source.problem, again=False)
            records.retire(decision.retire)
            decisions[tag] = view, decision
        records.prune()
        return decisions

    def _log_failures(self) -> None:
        """Logs each failure once, however often it is retried."""
        unready = (each for each in self.records.revisions.values() if each.state != "ready")
        self._logged = {each: self._logged.get(each) for each in unready}
        for each, said in self._logged.items():
            if SHOWN[each.state] == "failed" and (reason := each.reason) != said:
                logger.log(self._failure_level, "%s failed: %r", each.name, reason, extra=each.log_fields)
                self._logged[each] = reason

    async def _publish(self, decisions: dict[str, tuple[Tag, Decision]], problem: str | None) -> None:
        records, before = self.records, self.records.table
        models = {
            tag: model_entry(tag, view, decision, records, self._verdicts.unstored(view.sources))
            for tag, (view, decision) in decisions.items()
        }
        if self._first_tags is None and records.wanted is not None:
            self._first_tags = set(models)
        first = (each for tag in models.keys() & (self._first_tags or ()) for each in models[tag].versions)
        # A failure in this round may make the policy want an older version.
        under_way = not before.started and (
            any(each.state in ON_ITS_WAY for each in first)
            or any(decide(records.view(tag)).load for tag in models)
        )
        started = self._first_tags is not None and not under_way
        table = Table(before.number, models, started, problem, tuple(sorted(records.control.unloaded)))
        if table != before:
            records.table = replace(table, number=before.number + 1)
            await self._save()

    async def _delete_drained(self, now: float) -> None:
        """Deletes each app that every router has stopped using."""
        if now - self._began < _ROUTERS_REPORT_WITHIN_SECONDS and self._saved:
            return
        reports = self.live_reports(now)
        for app, draining in self.records.draining.items():
            used = any(
                app in report.apps_in_use or report.table_number < draining.table_number for report in reports
            )
            if not used and not draining.deleted:
                await asyncio.to_thread(self._apps.delete, app)
                draining.deleted = True

    def live_reports(self, now: float) -> list[RouterReport]:
        self._reports = {
            router: heard for router, heard in self._reports.items() if now - heard[1] < _ROUTER_GONE_SECONDS
        }
        return [report for report, _ in self._reports.values()]

    async def _save(self) -> None:
        async with self._saving:  # so that an older state never overwrites a newer
            await asyncio.to_thread(self._apps.save, self.records.dump(self._apps.made_by))


def _has_given_up(revision: Revision, status: AppStatus) -> bool:
    """Whether no replica runs, or is about to. Serve never gives up on an app that once had one."""
    return not revision.replicas and (status.failed or revision.state != "starting")
