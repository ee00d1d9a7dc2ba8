"""The one path from a request to its result, whatever protocol it came by."""

import asyncio
import time
from collections.abc import Callable
from itertools import chain, islice

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.options import ServerOptions
from deployments.contract.request import (
    MOST_BEST,
    Item,
    ItemResult,
    Outcome,
    Pinned,
    Request,
    Result,
    Retired,
)
from deployments.contract.table import Metrics, Route, RouterReport, Table
from deployments.dispatch.admission import Intake, Receipt
from deployments.dispatch.budget import Budget
from deployments.dispatch.cpu_slots import CpuSlots
from deployments.dispatch.items import assemble, find_signature, split, work_to_split
from deployments.dispatch.lane import Lane, Send
from deployments.dispatch.node_limits import sharing
from deployments.dispatch.offload import offload_if_large
from deployments.dispatch.reply_memory import ReplyMemory
from deployments.dispatch.resolve import Resolver, find_model
from deployments.dispatch.shadows import Shadows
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
        """`want_model` is called when a request starts to wait for an unloaded model."""
        self.resolver = Resolver()
        self.limits = options.limits
        self._options = options
        self._send = send
        self._want_model = want_model
        self._intake = Intake(self.limits, options.max_queue_mb * 2**20)
        self._scheduler = CpuSlots()
        # Two, because a request holds the memory of its reply while its images wait for theirs.
        self._for_inputs, self._for_replies = Budget(options), Budget(options)
        self._lanes: dict[str, Lane] = {}
        self._shadows = Shadows(self.dispatch, recorder or MetricsRecorder())

    @property
    def table(self) -> Table:
        return self.resolver.table

    def update(self, table: Table) -> None:
        routes = _routes(table)
        limits = self._options.max_queue_rows, self._intake.max_bytes
        for tag, entry in table.models.items():
            for route in (each for each in entry.routes.values() if each.revision not in self._lanes):
                self._lanes[route.revision] = Lane(
                    tag, route, self._send, self._scheduler, self._for_inputs, *limits
                )
        for name, lane in self._lanes.items():
            lane.update(routes.get(name))
        self.resolver.update(table)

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
            metrics=metrics,
        )

    def queue_depths(self) -> Metrics:
        return {
            ("queue_depth", labels_of(tag, version)): [self._lanes[route.revision].depth]
            for tag, entry in self.table.models.items()
            for version, route in entry.routes.items()
        }

    def receive(self, tag: str) -> Receipt:
        """Call it before a body is read, so that a refusal costs next to nothing."""
        entry = find_model(self.table, tag)
        trace.current().tag = tag
        lanes = [self._lanes[route.revision] for at, route in entry.routes.items() if at != entry.shadow]
        if lanes and all(lane.full for lane in lanes):
            trace.current().version = max(entry.traffic, default=None)
            raise self._overloaded(tag, lanes[0])
        return Receipt(self._intake, tag)

    async def dispatch(self, request: Request, read: Read | None = None, size: float = 0) -> Result:
        """Raises `TagserveError` for a request that fails as a whole. `size` is the work in `read`."""
        if request.top_k < 1:
            raise TagserveError("bad_request", f"top_k is {request.top_k}, but must be 1 or more.")
        timeout = self._options.timeout if request.timeout is None else request.timeout
        if not 0 < timeout < 1e9:
            raise TagserveError("bad_request", f"timeout is {timeout}, but must be above 0 seconds.")
        deadline = time.monotonic() + timeout
        memory, traced = ReplyMemory(self._for_replies, request), trace.current()
        traced.release()
        try:
            async with asyncio.timeout(timeout):
                while (result := await self._attempt(request, read, size, deadline, memory)) is None:
                    pass
            traced.claim, memory.claim = memory.claim, None
            return result
        except TimeoutError:
            cure = "give the model more replicas"
            if not memory.granted.is_set():
                cure = "raise --request-memory-mb, since it was waiting for memory for its reply"
            message = f"{request.tag} did not answer within {timeout:g} s. Allow a longer timeout"
            raise TagserveError("deadline_exceeded", f"{message}, send less at once, or {cure}.") from None
        finally:
            memory.release()

    async def _attempt(
        self, request: Request, read: Read | None, size: float, deadline: float, memory: ReplyMemory
    ) -> Result | None:
        """None if it must start again, as when its version was retired. One version answers all of it."""
        traced = trace.current()
        traced.tag = request.tag if request.tag in self.table.models else None
        version, route = self.resolver.resolve(request.tag, request.version, request.version_label)
        traced.version, lane = version, self._lanes[route.revision]
        if lane.full:
            raise self._overloaded(request.tag, lane)
        name, endpoint, items = await offload_if_large(
            size + work_to_split(request), self._items, request, read, route
        )
        start, row_size = time.monotonic(), memory.expected(endpoint)
        for item in items:
            item.reply_size = row_size * item.rows
        if not memory.reserve(sum(item.reply_size for item in items)):
            with lane.expecting(items):
                await memory.granted.wait()
        killers = await lane.killers.among(items)
        if lane.retired:
            return None
        if lane.full:
            raise self._overloaded(request.tag, lane)

        if lane.route.app is None and not lane.rows:
            self._want_model()
        versions = self._pin(request, route, items, traced.id) if route.manifest.steps else {}
        tickets = lane.submit(items, deadline, killers)
        outcomes: list[Outcome] = []
        try:
            for ticket in tickets:
                outcome = await ticket.future
                if isinstance(outcome, Retired):
                    if not lane.retired:  # a pipeline has a table that has yet to reach us
                        await asyncio.sleep(_TABLE_ARRIVES_SECONDS)
                    return None
                # To run a model with state again would change that state twice.
                if isinstance(outcome, ItemResult) and not (memory.add(outcome) or route.manifest.stateful):
                    return None
                outcomes.append(outcome)
        finally:
            lane.withdraw(tickets)

        answers = [outcome for outcome in outcomes if isinstance(outcome, ItemResult)]
        decode = max((answer.decode_seconds for answer in answers), default=0)
        engine = max((answer.engine_seconds for answer in answers), default=0)
        queue = max(0, time.monotonic() - start - decode - engine)
        traced.result = Result(
            tag=request.tag,
            version=version,
            signature=name,
            endpoint=endpoint,
            predictions=assemble(request, endpoint, outcomes),
            from_images=request.tensors is None,
            rows=sum(
                item.rows for item, each in zip(items, outcomes, strict=True) if isinstance(each, ItemResult)
            ),
            seconds={
                "read": max(0, start - traced.start),
                "queue": queue,
                "decode": decode,
                "engine": engine,
            },
            batch_rows=max((answer.batch_rows for answer in answers), default=0),
            size=memory.size,
            versions=versions,
            best=list(islice(chain.from_iterable(answer.best for answer in answers), MOST_BEST)),
            rechecked=sum(answer.rechecked for answer in answers),
            digest=route.manifest.digest,
        )
        self._offer_to_shadow(request, traced.result, items)
        return traced.result

    def _pin(self, request: Request, route: Route, items: list[Item], request_id: str) -> dict[str, int]:
        """Gives a pipeline's items a version of each model. Only a router can replace one that has gone."""
        for tag, chosen in request.versions.items():
            self.resolver.resolve(tag, chosen)  # which raises if it has
        versions = self.resolver.pin(route, dict(request.versions))
        for item in items:
            item.pinned = Pinned(versions, self.table.number, request_id)
        return versions

    def _offer_to_shadow(self, request: Request, result: Result, items: list[Item]) -> None:
        entry = self.table.models.get(request.tag)
        if entry and entry.shadow is not None and result.version in entry.traffic and result.rows:
            own = self._lanes[entry.routes[entry.shadow].revision]
            others_wait = any(lane.rows for lane in self._lanes.values() if lane is not own)
            self._shadows.offer(request, result, sum(item.size for item in items), entry.shadow, others_wait)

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

    def _overloaded(self, tag: str, lane: Lane) -> TagserveError:
        return TagserveError(
            "overloaded",
            f"{tag} has {lane.depth} rows waiting, which fills its queue (--max-queue-rows, --max-queue-mb). "
            f"Try again shortly.{sharing(self._options)}",
        )


def _routes(table: Table) -> dict[str, Route]:
    return {route.revision: route for entry in table.models.values() for route in entry.routes.values()}
