"""The one path from a request to its result, whatever protocol it came by."""

import asyncio
import time
from collections.abc import Callable

from deployments.captures.capturer import Capturer
from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.options import ServerOptions
from deployments.contract.request import (
    Item,
    ItemResult,
    Outcome,
    Pinned,
    Request,
    Result,
    Retired,
)
from deployments.contract.states import ON_ITS_WAY
from deployments.contract.table import Metrics, Route, RouterReport, Table
from deployments.dispatch.admission import QueueBytes, Receipt
from deployments.dispatch.budget import Budget
from deployments.dispatch.cpu_slots import CpuSlots
from deployments.dispatch.deadlines import Deadlines
from deployments.dispatch.items import answered_images, assemble, find_signature, split, summed, work_to_split
from deployments.dispatch.lane import Lane, Send
from deployments.dispatch.node_limits import sharing
from deployments.dispatch.offload import offload_if_large
from deployments.dispatch.reply_memory import ReplyMemory
from deployments.dispatch.resolve import Resolver, find_model
from deployments.dispatch.shadows import Shadows
from deployments.dispatch.tickets import Ticket
from deployments.monitoring import trace
from deployments.monitoring.metrics import MetricsRecorder, labels_of

Read = Callable[[Manifest], None]
"""Completes a request whose message can only be read once its model's signatures are known."""

_TABLE_ARRIVES_SECONDS = 0.02


class Dispatcher:
    def __init__(
        self,
        options: ServerOptions,
        send: Send,
        want_model: Callable[[], None],
        recorder: MetricsRecorder | None = None,
    ) -> None:
        """Takes `want_model`, which it calls when a request starts to wait for an unloaded model."""
        self.resolver = Resolver()
        self.limits = options.limits
        self._options = options
        self._send = send
        self._want_model = want_model
        self._bytes = QueueBytes(self.limits, options.max_queue_mb * 2**20, sharing(options))
        self._cpu_slots, self._deadlines = CpuSlots(), Deadlines()
        # Two, because a request holds the memory of its reply while its images wait for theirs.
        self._for_inputs, self._for_replies = Budget(options), Budget(options)
        self._lanes: dict[str, Lane] = {}
        self._asked_for: set[str] = set()
        self._recorder = recorder or MetricsRecorder()
        self.capturer = Capturer(self._recorder)
        self._shadows = Shadows(self._dispatch_copy, self._recorder, self.capturer)

    @property
    def table(self) -> Table:
        return self.resolver.table

    def update(self, table: Table) -> None:
        routes = _routes(table)
        limits = self._options.max_queue_rows, self._bytes.sharing
        for tag, entry in table.models.items():
            for route in (each for each in entry.routes.values() if each.revision not in self._lanes):
                self._lanes[route.revision] = Lane(
                    tag, route, self._send, self._cpu_slots, self._for_inputs, *limits
                )
        for name, lane in self._lanes.items():
            lane.update(routes.get(name))
        self.resolver.update(table)
        self._recorder.follow(table)
        self.capturer.follow(table)
        self._asked_for &= {
            tag
            for tag, entry in table.models.items()
            if any(each.state in ON_ITS_WAY for each in entry.versions)
        }

    def report(self, router: str, metrics: Metrics) -> RouterReport:
        routes = _routes(self.table)
        self._lanes = {
            name: lane
            for name, lane in self._lanes.items()
            if name in routes or lane.rows or lane.apps_in_use
        }
        return RouterReport(
            router=router,
            table_number=self.table.number,
            apps_in_use=frozenset(app for lane in self._lanes.values() for app in lane.apps_in_use),
            idle_seconds={name: lane.idle_seconds for name, lane in self._lanes.items()},
            asked_for=frozenset(self._asked_for),
            metrics=metrics,
        )

    def queue_depths(self) -> Metrics:
        return {
            ("queue_depth", labels_of(tag, version)): [self._lanes[route.revision].depth]
            for tag, entry in self.table.models.items()
            for version, route in entry.routes.items()
        }

    def receive(self, tag: str) -> Receipt:
        """Opens a request's receipt. Call it before the body is read, so that a refusal costs little."""
        entry, traced = find_model(self.table, tag), trace.current()
        traced.tag = tag
        lanes = [self._lanes[route.revision] for at, route in entry.routes.items() if at != entry.shadow]
        if lanes and all(lane.full for lane in lanes):
            traced.version = max(entry.traffic, default=None)
            raise lanes[0].refusal()
        receipt = Receipt(self._bytes, tag)
        receipt.check_room()
        return receipt

    async def dispatch(
        self, request: Request, receipt: Receipt | None = None, read: Read | None = None, work: float = 0
    ) -> Result:
        """Answers a request, or raises `TagserveError` if it fails as a whole. `work` is `read`'s cost."""
        if receipt is None:  # it had no body to count
            with Receipt(self._bytes, request.tag) as receipt:
                return await self.dispatch(request, receipt, read, work)
        if request.top_k < 1:
            raise TagserveError("bad_request", f"top_k is {request.top_k}, but must be 1 or more.")
        timeout = self._options.timeout if request.timeout is None else request.timeout
        if not 0 < timeout < 1e9:
            raise TagserveError("bad_request", f"timeout is {timeout}, but must be above 0 seconds.")
        deadline = time.monotonic() + timeout
        memory, traced = ReplyMemory(self._for_replies, request), trace.current()
        traced.release()
        try:
            while (result := await self._attempt(request, receipt, read, work, deadline, memory)) is None:
                if time.monotonic() > deadline:
                    raise TimeoutError
        except BaseException as error:
            lacked_memory = memory.is_waiting
            memory.release()
            if isinstance(error, TimeoutError):
                raise _too_late(request.tag, timeout, lacked_memory) from None
            raise
        traced.result, traced.claim = result, memory.claim
        return result

    async def _attempt(
        self,
        request: Request,
        receipt: Receipt,
        read: Read | None,
        work: float,
        deadline: float,
        memory: ReplyMemory,
    ) -> Result | None:
        """Has one version answer the whole request. Returns None if it must start again."""
        traced = trace.current()
        version, route = self._resolve(request, traced)
        lane = self._lanes[route.revision]
        if lane.full:  # `admit` would refuse it too, but only after the work of reading it
            raise lane.refusal()
        if request.tag in self.capturer.settings and request.is_live:
            request.may_be_kept = True
        work += work_to_split(request)
        name, endpoint, items = await offload_if_large(work, self._items, request, read, route)
        start = time.monotonic()
        receipt.raise_to(size := sum([item.size for item in items]))
        tickets = lane.admit(items, deadline)
        try:
            if granted := memory.reserve(endpoint, items):
                await self._deadlines.wait(granted, deadline)
            quarantined = await lane.quarantine.find(items)
            if lane.retired:
                return None
            if route.manifest.steps:
                self._pin(request, route, items, traced.id)
            if lane.route.app is None and not lane.rows:
                self._want_model()
            lane.enqueue(tickets, quarantined)
            if (outcomes := await self._collect(lane, tickets, memory)) is None:
                return None
        finally:
            lane.withdraw(tickets)

        rows, total = summed(items, outcomes)
        result = Result(
            tag=request.tag,
            version=version,
            signature=name,
            endpoint=endpoint,
            predictions=assemble(request, endpoint, outcomes),
            from_images=request.tensors is None,
            rows=rows,
            seconds={
                "read": max(0, start - traced.start),
                "queue": max(0, time.monotonic() - start - total.decode_seconds - total.engine_seconds),
                "decode": total.decode_seconds,
                "engine": total.engine_seconds,
            },
            batch_rows=total.batch_rows,
            size=memory.size,
            versions=dict(total.versions or {}),
            steps=total.steps,
            best=total.best,
            rechecked=total.rechecked,
            out_of_memory=total.out_of_memory,
            # A pipeline's answers depend on its models too, so its own digest would prove nothing.
            digest="" if route.manifest.steps else route.manifest.digest,
            revision=route.revision,
            is_live=request.is_live,
        )
        if request.may_be_kept:
            result.answered = answered_images(endpoint, items, outcomes)
            if result.is_live:
                self.capturer.offer(result, traced.id)
        self._offer_to_shadow(request, result, size)
        return result

    async def _collect(self, lane: Lane, tickets: list[Ticket], memory: ReplyMemory) -> list[Outcome] | None:
        """Waits for each outcome. Returns None if the version was retired or the reply found no memory."""
        outcomes: list[Outcome] = []
        for ticket in tickets:
            outcome = await self._deadlines.wait(ticket.future, ticket.deadline)
            if isinstance(outcome, Retired):
                if not lane.retired:  # a pipeline has a table that has yet to reach us
                    await asyncio.sleep(_TABLE_ARRIVES_SECONDS)
                return None
            # To run a model with state again would change that state twice.
            if isinstance(outcome, ItemResult) and not (memory.add(outcome) or lane.route.manifest.stateful):
                return None
            outcomes.append(outcome)
        return outcomes

    def _resolve(self, request: Request, traced: trace.Trace) -> tuple[int, Route]:
        traced.tag = request.tag if request.tag in self.table.models else None
        try:
            version, route = self.resolver.resolve(request.tag, request.version, request.version_label)
        except TagserveError as error:
            if traced.tag and error.code == "not_ready":
                self._asked_for.add(traced.tag)
            raise
        traced.version = version
        return version, route

    def _pin(self, request: Request, route: Route, items: list[Item], request_id: str) -> None:
        """Gives a pipeline's items a version of each model. Only a router can replace one that has gone."""
        for tag, chosen in request.versions.items():
            self.resolver.resolve(tag, chosen)  # which raises if it has
        versions = self.resolver.pin(route, dict(request.versions))
        for item in items:
            item.pinned = Pinned(versions, self.table.number, request_id, request.is_live)

    def _offer_to_shadow(self, request: Request, result: Result, size: int) -> None:
        entry = self.table.models.get(request.tag)
        if (
            entry
            and entry.shadow is not None
            and entry.shadow != result.version
            and result.is_live
            and result.rows
        ):
            revision = entry.routes[entry.shadow].revision
            others_wait = any(lane.rows for name, lane in self._lanes.items() if name != revision)
            self._shadows.offer(request, result, size, entry.shadow, revision, others_wait)

    async def _dispatch_copy(self, copy: Request) -> Result:
        """Sends a shadow's copy. Its bytes are counted apart, so that it never fills the callers' queue."""
        with Receipt(self._bytes, f"{copy.tag}/shadow") as receipt:
            return await self.dispatch(copy, receipt)

    def _items(self, request: Request, read: Read | None, route: Route) -> tuple[str, Endpoint, list[Item]]:
        if read:
            read(route.manifest)
        self.limits.check_images(len(request.images))
        if request.tensors:
            self.limits.check_tensors(
                (name, each.shape, each.dtype) for name, each in request.tensors.items()
            )
        name, endpoint = find_signature(route.manifest, request)
        return name, endpoint, split(request, name, endpoint, route)


def _too_late(tag: str, timeout: float, lacked_memory: bool) -> TagserveError:
    cure = "give the model more replicas"
    if lacked_memory:
        cure = "raise --request-memory-mb, since it was waiting for memory for its reply"
    message = f"{tag} did not answer within {timeout:g} s. Allow a longer timeout"
    return TagserveError("deadline_exceeded", f"{message}, send less at once, or {cure}.")


def _routes(table: Table) -> dict[str, Route]:
    return {route.revision: route for entry in table.models.values() for route in entry.routes.values()}
