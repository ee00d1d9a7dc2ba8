"""Does the gate's slow work in the background: it watches the photos, and scores revisions on them."""

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import replace

from deployments.contract.options import ServerOptions
from deployments.contract.settings import EvaluationSettings
from deployments.contract.table import ModelEntry, RouterReport, Table
from deployments.dispatch.dispatcher import Dispatcher
from deployments.dispatch.links import ModelLinks
from deployments.evaluation.asking import ScoredVersion, ask_through
from deployments.evaluation.holdout import Holdout, Score, score
from deployments.pipeline.calls import for_steps
from deployments.supervisor.revisions import Revision
from deployments.supervisor.tables import route_to

GATE = "gate"


class Scorer:
    """Reaches replicas as a router does. Work is dropped at the end of a round that did not ask for it."""

    def __init__(self, options: ServerOptions, nudge: Callable[[], None]) -> None:
        self._nudge = nudge
        self._links = ModelLinks(GATE)
        self._dispatcher = Dispatcher(for_steps(options), self._links.send, nudge)
        self._routed = asyncio.Event()
        self._holdouts: dict[tuple[str, str | None], Holdout] = {}
        self._scores: dict[tuple[Revision, str | None], asyncio.Task[Score]] = {}
        self._asked: set[object] = set()

    def holdout(self, gate: EvaluationSettings, now: float) -> Holdout:
        self._asked.add(key := (gate.photos, gate.labels))
        holdout = self._holdouts.setdefault(key, Holdout(gate, self._nudge))
        holdout.watch(now)
        return holdout

    def score(self, revision: Revision, holdout: Holdout) -> Score | None:
        """Returns its score, or None for now. Raises what scoring raised."""
        self._asked.add(key := (revision, holdout.digest))
        if key not in self._scores:
            self._routed.clear()
            task = asyncio.create_task(self._score(revision, holdout), context=contextvars.Context())
            task.add_done_callback(lambda _: self._nudge())
            self._scores[key] = task
        return self._scores[key].result() if self._scores[key].done() else None

    async def look_again(self) -> None:
        await asyncio.gather(*(each.look() for each in self._holdouts.values()))

    async def end_round(self, table: Table) -> RouterReport | None:
        """Returns the gate's report, for as long as it uses any app."""
        asked, self._asked = self._asked, set()
        self._holdouts = {key: each for key, each in self._holdouts.items() if key in asked}
        for key in self._scores.keys() - asked:
            self._scores.pop(key).cancel()
        scored = (each for (each, _), task in self._scores.items() if not task.done())
        own = {_tag(each): ModelEntry({each.source.version: route_to(each)}) for each in scored}
        self._dispatcher.update(replace(table, models=table.models | own if own else {}))
        self._routed.set()
        report = self._dispatcher.report(GATE, {})
        await self._links.keep_only(report.apps_in_use)
        return report if own or report.apps_in_use else None

    async def _score(self, revision: Revision, holdout: Holdout) -> Score:
        await self._routed.wait()
        found = await self._measure(revision, holdout.gate)
        await holdout.look()  # if the photos changed meanwhile, nobody will ask for this score
        return found

    async def _measure(self, revision: Revision, gate: EvaluationSettings) -> Score:
        assert revision.manifest
        readout, version = revision.manifest.default.readout, revision.source.version
        ask = ask_through(self._dispatcher.dispatch, _tag(revision), version)
        return await score(ScoredVersion(version, readout.kind, bool(readout.labels), ask), gate)


def _tag(revision: Revision) -> str:
    """Names a revision in the gate's table, where two revisions of one version may stand."""
    return f"{revision.name} ({revision.source.revision[:6]})"
