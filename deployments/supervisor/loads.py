"""Gives waiting revisions a place and starts them, and unloads those that are idle or in the way."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from deployments.contract.errors import LoadError
from deployments.contract.table import RouterReport
from deployments.placement.hardware import Hardware
from deployments.placement.plan import Placement, card_loads, demand, halvings_for, has_room_for, plan
from deployments.sources.policy import decide
from deployments.supervisor.apps import ServeApps
from deployments.supervisor.eviction import IDLE_SECONDS, make_way, may_move
from deployments.supervisor.lifecycle import LOADED, Event
from deployments.supervisor.load_order import asked_for, held_back, is_urgent
from deployments.supervisor.revisions import Records, Revision, app_name
from deployments.supervisor.trials import begin_trial, due_for_trial

_PLAN_TOGETHER_SECONDS = 180
_SCHEDULING_SECONDS = 30
_CALM_SECONDS = 10


class Loads:
    def __init__(
        self, records: Records, owner: str, apps: ServeApps, save: Callable[[], Awaitable[None]], began: float
    ) -> None:
        self._records, self._owner, self._apps, self._save, self._began = records, owner, apps, save, began

    def wake_and_unload(self, reports: list[RouterReport], now: float) -> None:
        records = self._records
        waited_for = {name for report in reports for name, idle in report.idle_seconds.items() if not idle}
        for name, revision in records.revisions.items():
            if revision.state == "displaced" and not any(
                each.state in ("queued", *LOADED) and not each.admitted
                for each in records.of(revision.source.tag)
            ):
                records.apply(revision, "successor_ended")
            if revision.state == "idle" and (name in waited_for or not revision.may_unload):
                records.apply(revision, "requested")
            elif revision.state == "ready" and revision.may_unload:
                limit = max(revision.source.settings.replicas.idle_seconds, IDLE_SECONDS)
                if now - revision.last_used > limit:
                    records.apply(revision, "unused")

    async def hardware(self) -> Hardware:
        """Returns the hardware, with what other programs hold: all that is in use beyond our shares."""
        records, hardware = self._records, await asyncio.to_thread(self._apps.hardware)
        ours = card_loads(records.holdings, hardware)
        records.note_stirring()  # a replica may ask for its card before the next round
        # While a replica starts or ends, its share and its memory don't match.
        is_calm = records.now - records.cards_stirred_at > _CALM_SECONDS
        for card, used in (await asyncio.to_thread(self._apps.shares_in_use)).items():
            known = min(used, records.foreign.get(card, used))
            records.foreign[card] = max(0, round(used - ours[card], 2)) if is_calm else known
        return replace(hardware, foreign=dict(records.foreign))

    async def start_waiting(self, tags: int, reports: list[RouterReport], now: float) -> None:
        records = self._records
        if not records.waiting:
            return
        hardware = await self.hardware()
        halvings = self._halvings(hardware, tags)

        def demand_of(revision: Revision) -> Placement:
            return _demand(revision, hardware, tags).halved(halvings)

        # The models found at start are planned together, as `tagserve plan` does it.
        preparing = any(each.state == "preparing" for each in records.revisions.values())
        early = preparing and not records.table.started and now - self._began < _PLAN_TOGETHER_SECONDS
        # An old version that has stopped first must find its room again if the new one fails.
        lent = any(each.state == "displaced" for each in records.revisions.values())
        serving = {each.source.tag for each in records.revisions.values() if each.admitted}
        waiting = [each for each in records.waiting if each.source.tag in serving or not lent]
        asked = asked_for(reports)
        for revision in held_back(waiting, records.loaded, asked, hardware.cores, now):
            waiting.remove(revision)
            # The others claim room only from their turn on, or a request would wait for them all.
            revision.since = revision.since if is_urgent(revision, asked) else now
            revision.reason = "It is waiting for its turn to load, behind other models."
        demands = {}
        for revision in waiting:
            try:
                if not ((wanted := demand_of(revision)).share and early):
                    demands[revision] = wanted
            except LoadError as error:
                records.fail(revision, error.message, again=True, backs_off=False)
        outcomes = plan(list(demands.values()), hardware, tags, [each.holding for each in records.loaded])
        planned = dict(zip(demands, outcomes, strict=True))
        for revision in sorted(planned, key=lambda each: -demands[each].share):
            if isinstance(placement := planned[revision], Placement):
                if not self._may_start(placement, hardware, now):
                    revision.reason = "It is waiting for other replicas to start or stop."
                    continue
                await self._start(revision, placement, hardware)
        for revision, refusal in planned.items():
            if isinstance(refusal, LoadError):
                replaced = self._replaced_by(revision)
                gone = make_way(revision, records.loaded, replaced, demand_of, hardware, now)
                if gone is None:
                    records.fail(revision, refusal.message, again=True, backs_off=False)
                    continue
                revision.reason = f"It is waiting for room. {refusal.message}"
                for other in gone:
                    unloaded: Event = "unused" if other.state == "ready" else "moved"
                    records.apply(other, "displaced" if other in replaced else unloaded)

    async def start_trial(self, tags: int) -> None:
        """Tries a card for a revision that has fallen back, in room that no other model has to give up."""
        records = self._records
        if not (revision := due_for_trial(records)):
            return
        hardware, trial = await self.hardware(), begin_trial(revision, records)
        try:
            wanted = _demand(trial, hardware, tags)
            if sum(each.awaits_trial for each in records.revisions.values()) > 1:  # the others need the rest
                wanted = replace(wanted, may_get_more=False)
            halvings = max(
                self._halvings(hardware, tags), halvings_for([wanted], [], hardware, records.holdings)
            )
            (placement,) = plan([wanted.halved(halvings)], hardware, tags, records.holdings)
            if isinstance(placement, LoadError):
                raise placement
        except LoadError as error:
            trial.reason = error.message
            return
        if placement.share and self._may_start(placement, hardware, records.now):
            await self._start(trial, placement, hardware)

    async def _start(self, revision: Revision, placement: Placement, hardware: Hardware) -> None:
        self._records.apply(revision, "placed")
        revision.placement = placement
        revision.app = app_name(self._owner, revision.source, os.urandom(8).hex())
        await self._save()  # first, so that no restart can leave an app that nobody owns
        await asyncio.to_thread(self._apps.deploy, revision, hardware)

    def _halvings(self, hardware: Hardware, tags: int) -> int:
        """Returns how often batches are halved, for the models that will be left once all have loaded."""
        if not hardware.cards:
            return 0
        records = self._records
        wanted = [each for each in records.revisions.values() if each.state in ("queued", "idle", *LOADED)]
        wanted.sort(key=lambda each: (not each.placement, each.name))
        leaving = {old for each in wanted if not each.admitted for old in self._replaced_by(each)}
        staying: list[Placement] = []
        optional: list[Placement] = []
        fixed: list[Placement] = []
        for each in (each for each in wanted if each not in leaving):
            with suppress(LoadError):  # it fails when its turn comes
                if each.placement and not (each.may_unload or each.awaits_trial or may_move(each, hardware)):
                    fixed.append(each.holding)
                else:
                    as_meant = replace(each, fallback=None) if each.awaits_trial else each
                    (optional if each.may_unload else staying).append(_demand(as_meant, hardware, tags))
        return halvings_for(staying, optional, hardware, fixed)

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
                each.state == "starting" and now - each.since < _SCHEDULING_SECONDS for each in unscheduled
            ):
                return False
        return has_room_for(placement, hardware, records.holdings)

    def _replaced_by(self, newcomer: Revision) -> list[Revision]:
        """Returns what will lose its route once the newcomer is admitted."""
        tag, own = self._records.view(newcomer.source.tag), self._records.of(newcomer.source.tag)
        new = replace(newcomer.known(tag.sources), admitted=True, needs_baseline=False)
        known = [new if each.revision == new.revision else each for each in tag.known]
        routed = decide(replace(tag, known=known)).routes.values()
        return [each for each in own if each.state == "ready" and each.source.revision not in routed]


def _demand(revision: Revision, hardware: Hardware, tags: int) -> Placement:
    assert revision.manifest
    usable = replace(hardware, cards=()) if revision.fallback else hardware
    return demand(revision.source, revision.manifest, revision.engine[0], usable, tags, revision.peak)


def free_card(revision: Revision, records: Records, hardware: Hardware) -> str | None:
    """Picks a replica's card: one that the placement reserves, or one with room if no model is waiting."""
    assert revision.placement
    held = Counter(revision.leases.values())
    if reserved := Counter(revision.placement.cards) - held:
        return next(iter(reserved))
    loads = card_loads(records.holdings, hardware)
    fitting = [card for card, load in loads.items() if round(load + revision.placement.share, 4) <= 1]
    return None if records.waiting else min(fitting, key=lambda card: (held[card], loads[card]), default=None)
