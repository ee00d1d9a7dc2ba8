"""Carries out the policy's decisions: prepare, place, deploy, publish, drain, delete."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import psutil

from deployments.contract.errors import LoadError
from deployments.contract.source import TagSources
from deployments.contract.states import ON_ITS_WAY
from deployments.contract.table import ModelEntry, RouterReport, Table
from deployments.pipeline.wiring import NotYet, steps_by_tag, wire
from deployments.prepare.launch import code_version
from deployments.prepare.pool import Preparer
from deployments.snapshots.cache import CacheError
from deployments.sources.policy import Decision, decide
from deployments.supervisor.apps import AppStatus, ServeApps
from deployments.supervisor.gate import GATE, Gate
from deployments.supervisor.leases import free_card
from deployments.supervisor.load_order import asked_for
from deployments.supervisor.loads import Loads
from deployments.supervisor.preparations import Preparations
from deployments.supervisor.revisions import Records, Revision
from deployments.supervisor.tables import model_entry

logger = logging.getLogger(__name__)

_ROUTER_GONE_SECONDS = 10
_ROUTERS_REPORT_WITHIN_SECONDS = 3
_RETRY_SECONDS = 5
_LONGEST_RETRY_SECONDS = 60
_START_ATTEMPTS = 3
_START_TIMEOUT_SECONDS = 1800  # a cloud may take this long to bring up a node
_ALL_REPLICAS_SECONDS = 60


class Rollout:
    """Brings the apps in line with the folder. Reports, leases, prepares and the gate change its records."""

    def __init__(
        self,
        owner: str,
        apps: ServeApps,
        preparer: Preparer,
        nudge: Callable[[], None],
        clock: Callable[[], float] = time.time,
        failure_level: int = logging.WARNING,
    ) -> None:
        """Recovers the records. `nudge` asks for a round of `reconcile` soon."""
        self._apps = apps
        self._preparer = preparer
        self._nudge = nudge
        self._clock, self._failure_level = clock, failure_level
        self._saving = asyncio.Lock()
        self._saved = apps.load()
        self.records = Records.load(self._saved, code_version()) if self._saved else Records()
        self._reports: dict[str, tuple[RouterReport, float]] = {}
        self._first_tags: set[str] | None = None
        self._began = self._clock()
        self._preparations = Preparations(self.records, preparer, self._fail, nudge, clock)
        self._loads = Loads(self.records, owner, apps, self._fail, self._save, self._began)
        self._gate = Gate(self.records, self._fail, nudge)

    @property
    def busy(self) -> bool:
        """Says whether something is under way that is worth checking on often."""
        loading = any(
            each.state == "loading" and not each.is_being_evaluated
            for each in self.records.revisions.values()
        )
        return loading or bool(self.records.draining)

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
        hardware = None if given else await asyncio.to_thread(self._apps.hardware)
        revision = next((each for each in self.records.loaded if each.app == app), None)
        if revision is None:
            raise LoadError("This version has been retired.")
        self._forget_ended_replicas(revision)
        if card := revision.leases.get(pid) or (
            free_card(revision, self.records, hardware) if hardware else given
        ):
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
        records = self.records
        records.wanted = wanted
        await self._observe()
        now = self._clock()
        decisions = self._decide(now)
        self._wire_pipelines(now)
        self._loads.wake_and_unload(self.live_reports(now), now)
        await self._loads.start_waiting(len(decisions) or 1, self.live_reports(now), now)
        self._preparer.keep_only({each.snapshot for each in records.revisions.values() if each.snapshot})
        await self._publish(decisions, problem)
        if report := await self._gate.follow_table():
            self.record_report(report)
        else:
            self._reports.pop(GATE, None)
        await self._delete_drained(now)

    async def delete_everything(self) -> None:
        for app in self.records.apps:
            await asyncio.to_thread(self._apps.delete, app)
        while set(self.records.apps) & (await asyncio.to_thread(self._apps.statuses)).keys():
            await asyncio.sleep(0.1)
        await asyncio.to_thread(self._apps.save, None)

    async def _observe(self) -> None:
        """Brings the records up to date with what Serve is running."""
        records = self.records
        deployed = {each.app: each for each in records.revisions.values() if each.app}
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
                revision.engine, revision.engine_reason = first["engine"], first["engine_reason"]
        if not self.busy and all(each.replicas for each in deployed.values()):
            return
        statuses = await asyncio.to_thread(self._apps.statuses)
        for app, revision in deployed.items():
            self._follow(revision, statuses.get(app), self._clock())
        for app in [app for app in records.draining if app not in statuses]:
            del records.draining[app]

    def _follow(self, revision: Revision, status: AppStatus | None, now: float) -> None:
        assert revision.placement
        records = self.records
        if status is None:  # somebody deleted it, or we were stopped before we deployed it
            records.release(revision)
            revision.enter("loading", now)
        elif revision.state == "ready":
            revision.reason = None if revision.replicas else status.reason
        elif revision.gate != "open" and revision.replicas:
            return
        elif status.failed or now - revision.since > _START_TIMEOUT_SECONDS:
            records.release(revision)
            revision.attempts += 1
            unexplained = "Its replica died or never started; see its log in Ray's dashboard."
            again = revision.admitted or (status.reason is None and revision.attempts < _START_ATTEMPTS)
            self._fail(
                revision, status.reason or unexplained, again or CacheError.explains(status.reason or "")
            )
        elif len(revision.replicas) >= (
            1 if now - revision.since > _ALL_REPLICAS_SECONDS else revision.placement.min_replicas
        ):
            revision.enter("ready", now)
            revision.admitted, revision.last_used, revision.attempts = True, now, 0
        elif "resources" in status.message.lower():
            revision.reason = f"It is waiting for the cluster. {status.message.split('. ')[0]}."

    def _decide(self, now: float) -> dict[str, Decision]:
        records = self.records
        if records.wanted is None:
            return {}
        decisions = {}
        for tag in sorted({*records.wanted, *(each.source.tag for each in records.revisions.values())}):
            known = [each.known for each in records.revisions.values() if each.source.tag == tag]
            before = records.table.models.get(tag) or ModelEntry()
            decisions[tag] = decide(records.wanted.get(tag), known, before.version_labels, before.traffic)
            for name in decisions[tag].retire:
                records.release(records.revisions.pop(name))
                self._preparations.cancel(name)
            for source in decisions[tag].load:
                records.revisions[source.revision] = Revision(source, since=now)
        for revision in records.revisions.values():
            if revision.source.problem and revision.state != "failed":
                self._fail(revision, revision.source.problem, again=False)
            elif revision.state == "failed" and revision.retry_at and now >= revision.retry_at:
                revision.retry_at = None
                revision.enter("loading" if revision.snapshot else "preparing", now, revision.reason)
        self._gate.review(decisions, now)
        records.prune_failures()
        self._preparations.start(asked_for(self.live_reports(now)))
        return decisions

    def _fail(self, revision: Revision, reason: str, again: bool) -> None:
        if reason != revision.reason:
            logger.log(self._failure_level, "%s failed: %r", revision.name, reason, extra=revision.log_fields)
        revision.enter("failed", self._clock(), reason)
        self.records.load_failures.setdefault(revision.source.tag, Counter())[revision.source.version] += 1
        pause = min(_RETRY_SECONDS * (1 + revision.attempts), _LONGEST_RETRY_SECONDS)
        revision.retry_at = self._clock() + pause if again else None

    def _wire_pipelines(self, now: float) -> None:
        """Checks each pipeline against its models, in every round, since those come and go."""
        on_disk = steps_by_tag(self.records.wanted or {})
        for revision in self.records.revisions.values():
            if not (revision.manifest and revision.manifest.steps):
                continue
            try:
                revision.manifest = wire(revision.source.tag, revision.manifest, self.records.table, on_disk)
            except LoadError as error:
                revision.lacks_models = True
                self.records.release(revision)
                if isinstance(error, NotYet):
                    revision.enter("loading", now, error.message)
                elif revision.reason != error.message:
                    self._fail(revision, error.message, again=False)
            else:
                if revision.lacks_models:
                    revision.lacks_models = False
                    revision.enter("loading", now)

    async def _publish(self, decisions: dict[str, Decision], problem: str | None) -> None:
        records, before = self.records, self.records.table
        wanted = records.wanted or {}
        models = {tag: model_entry(tag, each, records) for tag, each in decisions.items() if tag in wanted}
        if self._first_tags is None and records.wanted is not None:
            self._first_tags = set(wanted)
        under_way = any(
            each.state in ON_ITS_WAY and each.source.tag in (self._first_tags or ())
            for each in records.revisions.values()
        ) or any(each.load for each in decisions.values())
        started = before.started or (self._first_tags is not None and not under_way)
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
            await asyncio.to_thread(self._apps.save, self.records.dump(code_version()))
