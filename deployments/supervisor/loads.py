"""Gives waiting revisions a place and starts them, and unloads those that are idle or in the way."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace

from deployments.contract.errors import LoadError
from deployments.contract.table import RouterReport
from deployments.placement.hardware import Hardware
from deployments.placement.plan import Placement, demand, has_room_for, plan
from deployments.sources.policy import decide
from deployments.supervisor.apps import ServeApps
from deployments.supervisor.eviction import IDLE_SECONDS, make_way
from deployments.supervisor.load_order import asked_for, held_back, is_urgent
from deployments.supervisor.revisions import Fail, Records, Revision, app_name

_PLAN_TOGETHER_SECONDS = 180
_SCHEDULING_SECONDS = 30


class Loads:
    def __init__(
        self,
        records: Records,
        owner: str,
        apps: ServeApps,
        fail: Fail,
        save: Callable[[], Awaitable[None]],
        began: float,
    ) -> None:
        self._records, self._owner, self._apps = records, owner, apps
        self._fail, self._save, self._began = fail, save, began

    def wake_and_unload(self, reports: list[RouterReport], now: float) -> None:
        waited_for = {name for report in reports for name, idle in report.idle_seconds.items() if not idle}
        for name, revision in self._records.revisions.items():
            if revision.state == "idle" and (name in waited_for or not revision.may_unload):
                if not self._successor_is_loading(revision):
                    revision.enter("loading", now)
            elif revision.state == "ready" and revision.may_unload:
                limit = max(revision.source.settings.replicas.idle_seconds, IDLE_SECONDS)
                if now - revision.last_used > limit:
                    self._unload(revision, now)

    def _successor_is_loading(self, revision: Revision) -> bool:
        return revision.made_way and any(
            other.source.tag == revision.source.tag
            and other.state == "loading"
            and not (other.admitted or other.gate == "shut")
            for other in self._records.revisions.values()
        )

    async def start_waiting(self, tags: int, reports: list[RouterReport], now: float) -> None:
        records = self._records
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
        serving = {each.source.tag for each in records.revisions.values() if each.admitted}
        waiting = [each for each in records.waiting if each.source.tag in serving or not lent]
        asked = asked_for(reports)
        for revision in held_back(waiting, records.loaded, asked, hardware.cores, now):
            waiting.remove(revision)
            # The others claim room only from their turn on, or a request would wait for them all.
            since = revision.since if is_urgent(revision, asked) else now
            revision.enter("loading", since, "It is waiting for its turn to load, behind other models.")
        demands = {}
        for revision in waiting:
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
        records = self._records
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
        """Returns what the policy will retire once the newcomer is admitted."""
        tag, records = newcomer.source.tag, self._records
        known = [
            replace(each.known, admitted=True) if each is newcomer else each.known
            for each in records.revisions.values()
            if each.source.tag == tag
        ]
        retired = decide((records.wanted or {}).get(tag), known, {}).retire
        return [records.revisions[name] for name in retired if records.revisions[name].state == "ready"]

    def _unload(self, revision: Revision, now: float) -> None:
        self._records.release(revision)
        revision.enter("idle" if revision.admitted else "loading", now)
