"""The revisions that are being prepared, and those that wait to be."""

import asyncio
import logging
from collections.abc import Callable

from deployments.contract.errors import LoadError, cause_of, listing
from deployments.contract.question import with_questions
from deployments.machine.devices import Device
from deployments.prepare.pool import Preparer
from deployments.prepare.staging import CopyError
from deployments.snapshots.cache import CacheError
from deployments.snapshots.snapshot import Snapshot
from deployments.supervisor.load_order import prepare_order
from deployments.supervisor.revisions import Records, Revision

logger = logging.getLogger(__name__)


class Preparations:
    def __init__(self, records: Records, preparer: Preparer, nudge: Callable[[], None]) -> None:
        self._records, self._preparer, self._nudge = records, preparer, nudge
        self._tasks: dict[Revision, asyncio.Task[Snapshot]] = {}

    def collect(self) -> None:
        """Takes in what has been prepared, and retries the failures that are due."""
        records = self._records
        for revision in records.revisions.values():
            if revision in self._tasks and self._tasks[revision].done():
                self._finish(revision, self._tasks.pop(revision))
            elif revision.retry_at and records.now >= revision.retry_at:
                records.apply(revision, "retried", revision.reason)
                if revision.snapshot:
                    records.apply(revision, "prepared")

    def start(self, asked: set[str]) -> None:
        revisions, ahead = self._records.revisions.values(), ""
        for revision in self._tasks.keys() - set(revisions):
            self._tasks.pop(revision).cancel()
        for revision in (each for each in prepare_order(revisions, asked) if each not in self._tasks):
            reason = None
            if len(self._tasks) < self._preparer.slots:
                self._tasks[revision] = asyncio.create_task(self._preparer.prepare(revision.source))
                self._tasks[revision].add_done_callback(lambda _: self._nudge())
            else:
                # Only the next in line names them, or a long queue would say it all anew at each move.
                ahead = "other models" if ahead else listing(each.name for each in self._tasks)
                reason = f"It is waiting for its turn to be prepared, behind {ahead}."
            if not revision.attempts:  # else it goes on saying why it failed
                revision.reason = reason

    def _finish(self, revision: Revision, task: asyncio.Task[Snapshot]) -> None:
        try:
            snapshot = task.result()
            choice = snapshot.choice(Device.cpu())
            manifest = with_questions(snapshot.manifest, revision.source)
        except LoadError as error:
            self._records.fail(revision, error.message, again=isinstance(error, CopyError | CacheError))
        except Exception as error:
            logger.exception("Preparing %s failed.", revision.name, extra=revision.log_fields)
            reason = f"Preparing it failed: {cause_of(error)}. See the Supervisor's log."
            self._records.fail(revision, reason, again=True)
        else:
            revision.snapshot, revision.manifest, revision.attempts = snapshot.key, manifest, 0
            revision.engine, revision.peak = (choice.engine, choice.reason), snapshot.peak()
            self._records.apply(revision, "prepared")
