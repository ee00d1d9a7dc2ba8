"""Carries out the policy's decisions: prepare, place, deploy, publish, drain, delete."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import psutil

from deployments.contract.errors import LoadError, cause_of
from deployments.contract.source import TagSources
from deployments.contract.table import RouterReport, Table
from deployments.machine.devices import Device
from deployments.prepare.launch import code_version
from deployments.supervisor.apps import AppStatus, ServeApps
from deployments.supervisor.eviction import IDLE_SECONDS, make_way
from deployments.supervisor.leases import free_card
from deployments.supervisor.placement import Hardware, Placement, demand, has_room_for, plan
from deployments.supervisor.policy import Decision, decide
from deployments.supervisor.preparer import Preparer
from deployments.supervisor.revisions import Draining, Records, Revision, app_name
from deployments.supervisor.staging import CopyError
from deployments.supervisor.tables import model_entry

logger = logging.getLogger(__name__)

_ROUTER_GONE_SECONDS = 10
_ROUTERS_REPORT_WITHIN_SECONDS = 3
_RETRY_SECONDS = 5
_START_ATTEMPTS = 3
_START_TIMEOUT_SECONDS = 1800  # a cloud may take this long to bring up a node
_SIBLINGS_TIMEOUT_SECONDS = 60
_PLAN_TOGETHER_SECONDS = 180
_SCHEDULING_SECONDS = 30


class Rollout:
    """Only `step` changes the records, apart from leases and what a finished prepare fills in."""

    def __init__(
        self,
        owner: str,
        apps: ServeApps,
        preparer: Preparer,
        nudge: Callable[[], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`nudge` asks for a step soon."""
        self._owner = owner
        self._apps = apps
        self._preparer = preparer
        self._nudge = nudge
        self._clock = clock
        self._saving = asyncio.Lock()
        self._saved = apps.load()
        self.records = Records.load(self._saved, code_version()) if self._saved else Records()
        self._reports: dict[str, tuple[RouterReport, float]] = {}
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._first_tags: set[str] | None = None
        self._began = self._clock()

    @property
    def busy(self) -> bool:
        """Whether something under way is worth checking on often."""
        loading = any(each.state == "loading" for each in self.records.revisions.values())
        return loading or bool(self.records.draining)

    def hear(self, report: RouterReport) -> None:
        now = self._clock()
        self._reports[report.router] = report, now
        for name, idle in report.idle_seconds.items():
            if revision := self.records.revisions.get(name):
                revision.last_used = max(revision.last_used, now - idle)
                if not idle and revision.state == "idle":
                    self._nudge()

    async def lease(self, app: str, pid: int, given: str | None) -> str | None:
        """The card for a replica that is starting; None while there is none. Ray may have `given` it one."""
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
        if not revision.placement.is_ray_s_choice:
            revision.leases = {pid: card for pid, card in revision.leases.items() if psutil.pid_exists(pid)}
        elif revision.state == "ready":  # they are on other nodes, and now report their own cards
            revision.leases = {}

    async def step(self, wanted: dict[str, TagSources] | None, problem: str | None) -> None:
        """`wanted` is None until the folder has been read."""
        records = self.records
        records.wanted = wanted
        await self._observe()
        now = self._clock()
        decisions = self._decide(now)
        self._wake_and_unload(now)
        await self._start_waiting(len(decisions) or 1, now)
        self._preparer.keep_only({each.snapshot for each in records.revisions.values() if each.snapshot})
        await self._publish(decisions, problem)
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
            revision.replicas = sorted(running.get(app, []), key=lambda each: (each["node"], each["pid"]))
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
        if status is None:  # somebody deleted it, or we were stopped before we deployed it
            self._release(revision)
            revision.enter("loading", now)
        elif revision.state == "ready":
            revision.reason = None if revision.replicas else status.reason
        elif status.failed or now - revision.since > _START_TIMEOUT_SECONDS:
            self._release(revision)
            revision.attempts += 1
            unexplained = "Its replica died or never started; see its log in Ray's dashboard."
            again = revision.proven or (status.reason is None and revision.attempts < _START_ATTEMPTS)
            self._fail(revision, status.reason or unexplained, again)
        elif len(revision.replicas) >= (
            1 if now - revision.since > _SIBLINGS_TIMEOUT_SECONDS else revision.placement.min_replicas
        ):
            revision.enter("ready", now)
            revision.proven, revision.last_used, revision.attempts = True, now, 0
        elif "resources" in status.message.lower():
            revision.reason = f"It is waiting for the cluster. {status.message.split('. ')[0]}."

    def _decide(self, now: float) -> dict[str, Decision]:
        records = self.records
        if records.wanted is None:
            return {}
        decisions = {}
        for tag in sorted({*records.wanted, *(each.source.tag for each in records.revisions.values())}):
            known = [each.known for each in records.revisions.values() if each.source.tag == tag]
            before = records.table.models.get(tag)
            decisions[tag] = decide(records.wanted.get(tag), known, before.version_labels if before else {})
            for name in decisions[tag].retire:
                self._release(records.revisions.pop(name))
                if task := self._preparing.pop(name, None):
                    task.cancel()
            for source in decisions[tag].load:
                records.revisions[source.revision] = Revision(source, since=now)
        for name, revision in records.revisions.items():
            if revision.source.problem and revision.state != "failed":
                self._fail(revision, revision.source.problem, again=False)
            elif revision.state == "failed" and revision.retry_at and now >= revision.retry_at:
                revision.retry_at = None
                revision.enter("loading" if revision.snapshot else "preparing", now, revision.reason)
            if revision.state == "preparing" and name not in self._preparing:
                self._preparing[name] = asyncio.create_task(self._prepare(name, revision))
        return decisions

    async def _prepare(self, name: str, revision: Revision) -> None:
        try:
            snapshot = await self._preparer.prepare(revision.source)
            choice = snapshot.choice(Device.cpu())
            revision.snapshot, revision.manifest = snapshot.key, snapshot.manifest
            revision.engine, revision.engine_reason = choice.engine, choice.reason
            revision.enter("loading", self._clock())
        except LoadError as error:
            self._fail(revision, error.message, again=isinstance(error, CopyError))
        except Exception as error:
            logger.exception("Preparing %s failed.", revision.name)
            self._fail(
                revision, f"Preparing it failed: {cause_of(error)}. See the Supervisor's log.", again=True
            )
        del self._preparing[name]
        self._nudge()

    def _fail(self, revision: Revision, reason: str, again: bool) -> None:
        if reason != revision.reason:
            logger.warning("%s failed: %r", revision.name, reason)
        revision.enter("failed", self._clock(), reason)
        self.records.load_failures.setdefault(revision.source.tag, Counter())[revision.source.version] += 1
        revision.retry_at = self._clock() + _RETRY_SECONDS * (1 + revision.attempts) if again else None

    def _wake_and_unload(self, now: float) -> None:
        waited_for = {
            name
            for report in self.live_reports(now)
            for name, idle in report.idle_seconds.items()
            if not idle
        }
        for name, revision in self.records.revisions.items():
            if revision.state == "idle" and (name in waited_for or not revision.may_unload):
                if not self._successor_is_loading(revision):
                    revision.enter("loading", now)
            elif revision.state == "ready" and revision.may_unload:
                limit = max(revision.source.settings.replicas.idle_seconds, IDLE_SECONDS)
                if now - revision.last_used > limit:
                    self._unload(revision, now)

    def _successor_is_loading(self, revision: Revision) -> bool:
        return revision.made_way and any(
            other.source.tag == revision.source.tag and other.state == "loading" and not other.proven
            for other in self.records.revisions.values()
        )

    async def _start_waiting(self, tags: int, now: float) -> None:
        records = self.records
        if not records.waiting:
            return
        hardware = await asyncio.to_thread(self._apps.hardware)

        def demand_of(revision: Revision) -> Placement:
            assert revision.manifest and revision.engine
            return demand(revision.source, revision.manifest, revision.engine, hardware, tags)

        # The models found at start are planned together, as `tagserve plan` does it.
        preparing = any(each.state == "preparing" for each in records.revisions.values())
        early = preparing and not records.table.started and now - self._began < _PLAN_TOGETHER_SECONDS
        # An old version that has stopped first must find its room again if the new one fails.
        lent = any(map(self._successor_is_loading, records.revisions.values()))
        serving = {each.source.tag for each in records.revisions.values() if each.proven}
        demands = {}
        for revision in (each for each in records.waiting if each.source.tag in serving or not lent):
            try:
                if not ((wanted := demand_of(revision)).share and early):
                    demands[revision] = wanted
            except LoadError as error:
                self._fail(revision, error.message, again=True)
        outcomes = plan(list(demands.values()), hardware, tags, [each.holding for each in records.loaded])
        planned = dict(zip(demands, outcomes, strict=True))
        for revision in sorted(planned, key=lambda each: -demands[each].share):
            if isinstance(placement := planned[revision], Placement):
                if not self._may_start(placement, hardware, now):
                    revision.reason = "It is waiting for other replicas to start or stop."
                    continue
                revision.placement, revision.made_way = placement, False
                revision.app = app_name(self._owner, revision.source, os.urandom(8).hex())
                revision.enter("loading", now)
                await self._save()  # first, so that no restart can leave an app that nobody owns
                await asyncio.to_thread(self._apps.deploy, revision, hardware)
        for revision, refusal in planned.items():
            if isinstance(refusal, LoadError):
                replaced = self._replaced_by(revision)
                gone = make_way(revision, records.loaded, replaced, demand_of, hardware, now)
                if gone is None:
                    self._fail(revision, refusal.message, again=True)
                    continue
                revision.reason = f"It is waiting for room. {refusal.message}"
                for other in gone:
                    self._unload(other, now)
                    other.made_way = other in replaced

    def _may_start(self, placement: Placement, hardware: Hardware, now: float) -> bool:
        records = self.records
        # Somebody else's Ray packs in order of arrival, so there the largest shares go first, one at a time.
        if placement.share and not hardware.embedded and len(hardware.cards) > 1:
            unscheduled = (
                each
                for each in records.loaded
                if each.holding.cards and len(each.leases) < each.holding.min_replicas
            )
            if any(
                each.state == "loading" and now - each.since < _SCHEDULING_SECONDS for each in unscheduled
            ):
                return False
        return has_room_for(
            placement, hardware, [*records.leaving, *(each.holding for each in records.loaded)]
        )

    def _replaced_by(self, newcomer: Revision) -> list[Revision]:
        """What the policy will retire once the newcomer is proven."""
        tag, records = newcomer.source.tag, self.records
        known = [
            replace(each.known, proven=True) if each is newcomer else each.known
            for each in records.revisions.values()
            if each.source.tag == tag
        ]
        retired = decide((records.wanted or {}).get(tag), known, {}).retire
        return [records.revisions[name] for name in retired if records.revisions[name].state == "ready"]

    def _unload(self, revision: Revision, now: float) -> None:
        self._release(revision)
        revision.enter("idle" if revision.proven else "loading", now)

    def _release(self, revision: Revision) -> None:
        if revision.app:
            self.records.draining[revision.app] = Draining(
                tag=revision.source.tag,
                version=revision.source.version,
                placement=revision.holding,
                table_number=self.records.table.number + 1 if revision.state == "ready" else 0,
            )
        revision.app, revision.placement, revision.replicas, revision.leases = None, None, [], {}

    async def _publish(self, decisions: dict[str, Decision], problem: str | None) -> None:
        records, before = self.records, self.records.table
        wanted = records.wanted or {}
        models = {tag: model_entry(tag, each, records) for tag, each in decisions.items() if tag in wanted}
        if self._first_tags is None and records.wanted is not None:
            self._first_tags = set(wanted)
        under_way = any(
            each.state in ("preparing", "loading") and each.source.tag in (self._first_tags or ())
            for each in records.revisions.values()
        ) or any(each.load for each in decisions.values())
        started = before.started or (self._first_tags is not None and not under_way)
        table = Table(before.number, models, started, problem, tuple(sorted(records.control.unloaded)))
        if table != before:
            records.table = replace(table, number=before.number + 1)
            await self._save()

    async def _delete_drained(self, now: float) -> None:
        """An app goes once every router has stopped using it."""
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
