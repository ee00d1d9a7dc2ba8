"""The queue in front of one model version: it bounds the rows that wait, groups them, and retries.

Items that wait together leave in one handle call. There is no timer, so a lone one leaves at once.
"""

import asyncio
import contextvars
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine

from deployments.contract.errors import TagserveError
from deployments.contract.request import Item, ItemResult, MemoryRequest, Outcome, Retired
from deployments.contract.table import CALLS_PER_PIPELINE_REPLICA, Route
from deployments.dispatch.budget import Budget
from deployments.dispatch.cpu_slots import CpuSlots
from deployments.dispatch.crashes import MOST_DEATHS, Quarantine, Suspects, quarantine_error
from deployments.dispatch.tickets import Call, Replicas, Ticket

logger = logging.getLogger(__name__)

Send = Callable[[str, list[Item], int], Coroutine[None, None, list[Outcome | MemoryRequest]]]
"""Calls an app with a group and the lane's backlog in rows."""

# One group runs, one is being decoded, and one is on its way.
_GROUPS_PER_REPLICA = 3
_GROUP_BYTES = 16 * 2**20
# Of the budget, what a replica may use for one model's ordinary items without asking.
_ALLOWANCE = 1 / 8
_PAUSE_SECONDS = 0.1
_ABANDONED_SECONDS = 60


class ReplicaDied(Exception):
    """The replica took the group, and went away before it answered."""


class AppUnavailable(Exception):
    """The group reached no replica."""


class Lane:
    def __init__(
        self,
        tag: str,
        route: Route,
        send: Send,
        cpu_slots: CpuSlots,
        budget: Budget,
        max_rows: int,
        sharing: str,
    ) -> None:
        self._tag = tag
        self._budget = budget
        self.route = route
        self.depth = 0
        """The rows of all its open tickets."""
        self.rows = 0
        """Those that are work for the replicas, because their reply has its memory."""
        self._send = send
        self._cpu_slots = cpu_slots
        self._best_row_seconds: float | None = None
        self._patience: asyncio.TimerHandle | None = None
        self._max_rows, self._sharing = max_rows, sharing
        self._queue: deque[Ticket] = deque()
        self._suspects = Suspects()
        self.quarantine = Quarantine()
        self._calls: set[Call] = set()
        self.retired = False
        self._pump_due = False
        self._paused_until = 0.0
        self._last_used = -math.inf

    @property
    def apps_in_use(self) -> set[str]:
        sending = {self.route.app} if self.route.app and (self.rows or not self.retired) else set()
        return sending | {call.app for call in self._calls}

    @property
    def idle_seconds(self) -> float:
        return 0 if self.rows else max(1e-6, time.monotonic() - self._last_used)

    @property
    def full(self) -> bool:
        """Says whether it refuses requests. The last one in may overshoot, so that any allowed size fits."""
        return self.depth >= self._max_rows and not self.retired

    def refusal(self) -> TagserveError:
        message = f"{self._tag} has {self.depth} rows waiting, which fills its queue (--max-queue-rows)."
        return TagserveError("overloaded", f"{message} Try again shortly.{self._sharing}")

    def admit(self, items: list[Item], deadline: float) -> list[Ticket]:
        """Gives each item a ticket, which counts as waiting until it has an outcome or is withdrawn."""
        if self.full:
            raise self.refusal()
        loop = asyncio.get_running_loop()
        tickets = [Ticket(item, loop.create_future(), deadline) for item in items]
        for item in items:
            item.allowance = self._budget.limit * _ALLOWANCE
            self.depth += item.rows
        return tickets

    def enqueue(self, tickets: list[Ticket], quarantined: Collection[int]) -> None:
        """Queues the tickets for a replica, but refuses those whose indices are in `quarantined`."""
        for index, ticket in enumerate(tickets):
            ticket.state = "enqueued"
            self.rows += ticket.item.rows
            if index in quarantined:
                self._settle(ticket, quarantine_error())
            else:
                self._queue.append(ticket)
        self._pump_soon()

    def withdraw(self, tickets: list[Ticket]) -> None:
        """Drops the tickets that have no outcome yet, because their caller has gone."""
        if not (open_tickets := [ticket for ticket in tickets if not ticket.settled]):
            return
        for ticket in open_tickets:
            self._settle(ticket, None)
        for call in {ticket.call for ticket in open_tickets if ticket.call}:
            if not all(ticket.settled for ticket in call.tickets):
                continue
            if any(ticket.claim for ticket in call.tickets):
                # Its memory is in use until the replica has finished, but it may never reach a replica.
                asyncio.get_running_loop().call_later(_ABANDONED_SECONDS, call.task.cancel)
            else:
                call.task.cancel()
        if any(ticket.call is None for ticket in open_tickets):  # their payloads must go now
            self._queue = deque(ticket for ticket in self._queue if not ticket.settled)
            for ticket in open_tickets:
                self._suspects.held.pop(ticket, None)

    def update(self, route: Route | None) -> None:
        """Follows a new route, or retires with None. What is already queued still goes to the app."""
        self.retired = route is None
        self.route = route or self.route
        self._pump_soon()

    def _settle(self, ticket: Ticket, outcome: Outcome | Retired | None) -> None:
        if ticket.settled:
            return
        self.depth -= ticket.item.rows
        if ticket.state == "enqueued":
            self.rows -= ticket.item.rows
        ticket.state = "settled"
        self._last_used = time.monotonic()
        if ticket.claim and not ticket.call:
            ticket.claim.release()
        if outcome is None or ticket.future.done():
            ticket.future.cancel()
        else:
            ticket.future.set_result(outcome)

    def _pump_soon(self, delay: float = 0) -> None:
        """Sends after the loop's current round, so that requests which came together leave together."""
        loop = asyncio.get_running_loop()
        if delay:
            loop.call_later(delay, self._pump_soon)
        elif not self._pump_due:
            self._pump_due = True
            loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_due = False
        if self._patience:
            self._patience.cancel()
        self._patience = None
        self._send_what_may_leave()
        if not (self._calls or self._patience):
            self._cpu_slots.leave(self._pump_soon)

    def _send_what_may_leave(self) -> None:
        route, now = self.route, time.monotonic()
        if route.problem or (self.retired and not route.app):
            error = TagserveError("load_failed", f"{self._tag} can't be loaded. {route.problem}")
            while self._queue or self._suspects.held:  # one ticket's memory may let another into the queue
                waiting = self._queue.pop() if self._queue else self._suspects.held.popitem()[0]
                self._settle(waiting, Retired() if self.retired else error)
        if not route.app or now < self._paused_until:
            return
        may_retry = self._suspects.held and not any(call.tickets[0].deaths for call in self._calls)
        if may_retry and (suspect := self._suspects.take_next(route.replicas, now)):  # one at a time
            self._start(route.app, [suspect], now)
        if self._queue and route.cpu:
            cost, deadline = self._best_row_seconds or 0, self._queue[-1].deadline
            if wait := self._cpu_slots.wait_for(self._pump_soon, route.cpu, cost, now, deadline):
                self._patience = asyncio.get_running_loop().call_later(wait, self._pump_soon)
                return
        # In a crowd, the other models keep the cores busy between our calls.
        one_call = route.manifest.stateful or self._cpu_slots.is_crowded(self._pump_soon)
        replicas = max(1, len(route.replicas))
        each = CALLS_PER_PIPELINE_REPLICA if route.manifest.steps else _GROUPS_PER_REPLICA
        most_calls = 1 if one_call else each * replicas
        # Equal groups keep every call busy, and spread one large request over the replicas.
        most_rows = min(route.max_batch, math.ceil(self.rows / most_calls))
        while self._queue and (len(self._calls) < most_calls or self._is_awaited(replicas)):
            group = [self._queue.popleft()]
            rows, size = group[0].item.rows, _weight(group[0].item)
            while self._queue and rows + self._queue[0].item.rows <= most_rows and size < _GROUP_BYTES:
                if self._queue[0].item.granted > self._queue[0].item.allowance:
                    break  # or light items would wait for it
                group.append(self._queue.popleft())
                rows, size = rows + group[-1].item.rows, size + _weight(group[-1].item)
            self._start(route.app, group, now)

    def _is_awaited(self, replicas: int) -> bool:
        """Says whether a replica waits to fill its batch with rows that we would otherwise hold back."""
        if not self.route.waits_to_fill or self.route.manifest.stateful:
            return False
        sent = sum(ticket.item.rows for call in self._calls for ticket in call.tickets)
        return sent < self.route.max_batch * replicas

    def _start(self, app: str, group: list[Ticket], now: float) -> None:
        for ticket in group:
            ticket.item.seconds_left = ticket.deadline - now
        sending = self._send(app, [ticket.item for ticket in group], self.rows)
        # In a context of its own, or Serve would cancel the group along with one caller's request.
        task = asyncio.create_task(sending, context=contextvars.Context())
        self._calls.add(call := Call(app, group, self.route.replicas, task))
        for ticket in group:
            ticket.call = call
        call.task.add_done_callback(lambda _: self._finish(call))

    def _finish(self, call: Call) -> None:
        self._calls.remove(call)
        if not self._calls:
            self._cpu_slots.leave(self._pump_soon)
        for ticket in call.tickets:
            ticket.call = None
            if ticket.claim and ticket.settled:
                ticket.claim.release()
        open_tickets = [ticket for ticket in call.tickets if not ticket.settled]
        error = AppUnavailable() if call.task.cancelled() else call.task.exception()
        if error is None:
            for ticket, outcome in zip(call.tickets, call.task.result(), strict=True):
                if isinstance(outcome, MemoryRequest):
                    self._wait_for_memory(ticket, outcome)
                else:
                    self._settle(ticket, outcome)
            if isinstance(last := call.task.result()[-1], ItemResult):
                seconds = last.engine_seconds / max(1, last.batch_rows)
                self._best_row_seconds = min(seconds, self._best_row_seconds or seconds)
        elif isinstance(error, ReplicaDied):
            for ticket in open_tickets:
                self._suspect(ticket, call.replicas)
        elif not isinstance(error, AppUnavailable):
            logger.error("A call to %s failed.", call.app, exc_info=error, extra={"model": self._tag})
            message = "The model's replica failed on this request. Its log says why."
            for ticket in open_tickets:
                self._settle(ticket, TagserveError("internal", message))
        elif self.retired:
            for ticket in open_tickets:
                self._settle(ticket, Retired())
        elif open_tickets:
            self._queue.extendleft(reversed(open_tickets))
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            self._pump_soon(_PAUSE_SECONDS * 1.1)
        self._pump_soon()

    def _wait_for_memory(self, ticket: Ticket, needs: MemoryRequest) -> None:
        def send_again() -> None:
            self._queue.append(ticket)
            self._pump_soon()

        if ticket.claim:
            ticket.claim.release()
        if needs.least > self._budget.limit:
            self._settle(ticket, self._budget.refusal(needs.what, needs.least, "Send a smaller one"))
        if not ticket.settled:
            ticket.claim = self._budget.claim(self._tag, needs.size, send_again)
            ticket.item.granted = ticket.claim.size

    def _suspect(self, ticket: Ticket, before: Replicas) -> None:
        ticket.deaths += 1
        if self.route.manifest.stateful:
            message = "The model's replica died. It has state, so the request was not repeated."
            self._settle(ticket, TagserveError("unavailable", message))
        elif ticket.deaths >= MOST_DEATHS:
            added = self.quarantine.add(ticket.item)
            added.add_done_callback(lambda _: self._settle(ticket, quarantine_error()))
        elif self.retired:
            self._settle(ticket, Retired())
        else:
            self._pump_soon(self._suspects.hold(ticket, before, time.monotonic()) * 1.01)


def _weight(item: Item) -> float:
    """Weighs an item for a group. Its reply is unpacked on our event loop, and its neighbours wait for it."""
    return item.size + item.reply_size / 8 + item.granted / 16
