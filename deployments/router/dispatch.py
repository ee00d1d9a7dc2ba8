"""The one path from a request to its result, whatever protocol it came by."""

import asyncio
import time
from collections.abc import Callable

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.options import ServerOptions
from deployments.contract.request import Answer, Item, Request, Result
from deployments.contract.table import Figures, Route, RouterReport, Table
from deployments.router.cpu_scheduler import CpuScheduler
from deployments.router.intake import Intake, Receipt
from deployments.router.items import assemble, find_signature, split, work_to_split
from deployments.router.lane import Lane, Retired, Send
from deployments.router.monitoring import trace
from deployments.router.monitoring.metrics import labels_of
from deployments.router.offload import sized
from deployments.router.resolve import Resolver, find_model

Read = Callable[[Manifest], None]
"""Completes a request whose message can only be read once its model's signatures are known."""


class Dispatcher:
    def __init__(self, options: ServerOptions, send: Send, want_model: Callable[[], None]) -> None:
        """`want_model` is called when a request starts to wait for an unloaded model."""
        self.resolver = Resolver()
        self.limits = options.limits
        self._options = options
        self._send = send
        self._want_model = want_model
        self._intake = Intake(self.limits, options.max_queue_mb * 2**20)
        self._scheduler = CpuScheduler()
        self._lanes: dict[str, Lane] = {}

    @property
    def table(self) -> Table:
        return self.resolver.table

    def update(self, table: Table) -> None:
        routes = _routes(table)
        for name, route in routes.items():
            if name not in self._lanes:
                self._lanes[name] = Lane(
                    route, self._send, self._scheduler, self._options.max_queue_rows, self._intake.max_bytes
                )
        for name, lane in self._lanes.items():
            lane.update(routes.get(name))
        self.resolver.update(table)

    def report(self, router: str, figures: Figures) -> RouterReport:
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
            figures=figures,
        )

    def queue_depths(self) -> Figures:
        return {
            ("queue_depth", labels_of(tag, version)): [self._lanes[route.revision].rows]
            for tag, entry in self.table.models.items()
            for version, route in entry.routes.items()
        }

    def receive(self, tag: str) -> Receipt:
        """Call it before a body is read, so that a refusal costs next to nothing."""
        entry = find_model(self.table, tag)
        trace.current().tag = tag
        lanes = [self._lanes[route.revision] for route in entry.routes.values()]
        if lanes and all(lane.full for lane in lanes):
            trace.current().version = max(entry.traffic, default=None)
            raise _overloaded(tag, lanes[0])
        return Receipt(self._intake, tag)

    async def dispatch(self, request: Request, read: Read | None = None, size: float = 0) -> Result:
        """Raises `TagserveError` for a request that fails as a whole. `size` is the work in `read`."""
        if request.top_k < 1:
            raise TagserveError("bad_request", f"top_k is {request.top_k}, but must be 1 or more.")
        timeout = self._options.timeout if request.timeout is None else request.timeout
        if not 0 < timeout < 1e9:
            raise TagserveError("bad_request", f"timeout is {timeout}, but must be above 0 seconds.")
        deadline = time.monotonic() + timeout
        try:
            async with asyncio.timeout(timeout):
                while (result := await self._attempt(request, read, size, deadline)) is None:
                    pass
                return result
        except TimeoutError:
            raise TagserveError(
                "deadline_exceeded",
                f"{request.tag} did not answer within {timeout:g} s. Allow a longer timeout, "
                "send less at once, or give the model more replicas.",
            ) from None

    async def _attempt(
        self, request: Request, read: Read | None, size: float, deadline: float
    ) -> Result | None:
        """None if the version was retired first. One version answers all of a request."""
        traced = trace.current()
        traced.tag = request.tag if request.tag in self.table.models else None
        version, route = self.resolver.resolve(request.tag, request.version, request.version_label)
        traced.version, lane = version, self._lanes[route.revision]
        if lane.full:
            raise _overloaded(request.tag, lane)
        name, endpoint, items = await sized(size + work_to_split(request), self._items, request, read, route)
        if lane.retired:
            return None
        if lane.full:
            raise _overloaded(request.tag, lane)

        start = time.monotonic()
        if lane.route.app is None and not lane.rows:
            self._want_model()
        tickets = lane.submit(items, deadline)
        outcomes: list[Answer | TagserveError] = []
        try:
            for ticket in tickets:
                outcome = await ticket.future
                if isinstance(outcome, Retired):
                    return None
                outcomes.append(outcome)
        finally:
            lane.withdraw(tickets)

        answers = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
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
                item.rows for item, each in zip(items, outcomes, strict=True) if isinstance(each, Answer)
            ),
            seconds={
                "read": max(0, start - traced.start),
                "queue": queue,
                "decode": decode,
                "engine": engine,
            },
            batch_rows=max((answer.batch_rows for answer in answers), default=0),
        )
        return traced.result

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


def _overloaded(tag: str, lane: Lane) -> TagserveError:
    return TagserveError(
        "overloaded",
        f"{tag} has {lane.rows} rows waiting, which fills its queue (--max-queue-rows, --max-queue-mb). "
        "Try again shortly.",
    )


def _routes(table: Table) -> dict[str, Route]:
    return {route.revision: route for entry in table.models.values() for route in entry.routes.values()}
