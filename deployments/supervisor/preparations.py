"""The revisions that are being prepared, and those that wait to be."""

import asyncio
import logging
from collections.abc import Callable

from deployments.contract.errors import LoadError, cause_of, listing
from deployments.machine.devices import Device
from deployments.prepare.pool import Preparer
from deployments.prepare.staging import CopyError
from deployments.snapshots.cache import CacheError
from deployments.supervisor.load_order import prepare_order
from deployments.supervisor.revisions import Fail, Records, Revision

logger = logging.getLogger(__name__)


class Preparations:
    def __init__(
        self,
        records: Records,
        preparer: Preparer,
        fail: Fail,
        nudge: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._records, self._preparer = records, preparer
        self._fail, self._nudge, self._clock = fail, nudge, clock
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, asked: set[str]) -> None:
        revisions, ahead = self._records.revisions, ""
        for revision in prepare_order(revisions.values(), asked):
            name, reason = revision.source.revision, None
            if name in self._tasks:
                continue
            if len(self._tasks) < self._preparer.slots:
                self._tasks[name] = asyncio.create_task(self._prepare(name, revision))
            else:
                # Only the next in line names them, or a long queue would say it all anew at each move.
                ahead = "other models" if ahead else listing(revisions[each].name for each in self._tasks)
                reason = f"It is waiting for its turn to be prepared, behind {ahead}."
            if not revision.attempts:  # else it goes on saying why it failed
                revision.reason = reason

    def cancel(self, name: str) -> None:
        if task := self._tasks.pop(name, None):
            task.cancel()

    async def _prepare(self, name: str, revision: Revision) -> None:
        try:
            snapshot = await self._preparer.prepare(revision.source)
            choice = snapshot.choice(Device.cpu())
            revision.snapshot, revision.manifest = snapshot.key, snapshot.manifest
            revision.engine, revision.engine_reason = choice.engine, choice.reason
            revision.enter("loading", self._clock())
            revision.attempts = 0
        except LoadError as error:
            self._fail(revision, error.message, again=isinstance(error, CopyError | CacheError))
        except Exception as error:
            logger.exception("Preparing %s failed.", revision.name, extra=revision.log_fields)
            self._fail(
                revision, f"Preparing it failed: {cause_of(error)}. See the Supervisor's log.", again=True
            )
        if revision.state == "failed":
            revision.attempts += 1
        del self._tasks[name]
        self._nudge()
