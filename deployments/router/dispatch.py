"""The one path from a request to its result, whatever protocol it came by."""

import asyncio
import time
from collections.abc import Callable

from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions
from deployments.contract.request import Answer, Request, Result
from deployments.contract.table import Route, RouterReport, Table
from deployments.router.items import assemble, find_signature, split
from deployments.router.lane import Lane, Retired, Send
from deployments.router.resolve import Resolver


class Dispatcher:
    def __init__(self, options: ServerOptions, send: Send, want_model: Callable[[], None]) -> None:
        """`want_model` is called when a request starts to wait for an unloaded model."""
        self.resolver = Resolver()
        self._options = options
        self._send = send
        self._want_model = want_model
        self._lanes: dict[str, Lane] = {}

    @property
    def table(self) -> Table:
        return self.resolver.table

    def update(self, table: Table) -> None:
        routes = _routes(table)
        for name, route in routes.items():
            if name not in self._lanes:
                limits = self._options.max_queue_rows, self._options.max_queue_mb * 2**20
                self._lanes[name] = Lane(route, self._send, *limits)
        for name, lane in self._lanes.items():
            lane.update(routes.get(name))
        self.resolver.update(table)

    def report(self, router: str) -> RouterReport:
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
        )

    async def dispatch(self, request: Request) -> Result:
        """Raises `TagserveError` for a request that fails as a whole."""
        if request.top_k < 1:
            raise TagserveError("bad_request", f"top_k is {request.top_k}, but must be 1 or more.")
        timeout = self._options.timeout if request.timeout is None else request.timeout
        if not 0 < timeout < 1e9:
            raise TagserveError("bad_request", f"timeout is {timeout}, but must be above 0 seconds.")
        deadline = time.monotonic() + timeout
        try:
            async with asyncio.timeout(timeout):
                while (result := await self._attempt(request, deadline)) is None:
                    pass
                return result
        except TimeoutError:
            raise TagserveError(
                "deadline_exceeded",
                f"{request.tag} did not answer within {timeout:g} s. Allow a longer timeout, "
                "send less at once, or give the model more replicas.",
            ) from None

    async def _attempt(self, request: Request, deadline: float) -> Result | None:
        """None if the version was retired first. One version answers all of a request."""
        start = time.monotonic()
        version, route = self.resolver.resolve(request.tag, request.version, request.version_label)
        name, endpoint = find_signature(route.manifest, request)
        lane = self._lanes[route.revision]
        if lane.full:
            raise TagserveError(
                "overloaded",
                f"{request.tag} has {lane.rows} rows waiting, which fills its queue "
                "(--max-queue-rows, --max-queue-mb). Try again shortly.",
            )
        asleep = route.app is None and not lane.rows
        tickets = lane.submit(split(request, name, endpoint, route), deadline)
        if asleep:
            self._want_model()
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
        total = time.monotonic() - start
        decode = max((answer.decode_seconds for answer in answers), default=0)
        engine = max((answer.engine_seconds for answer in answers), default=0)
        return Result(
            tag=request.tag,
            version=version,
            signature=name,
            predictions=assemble(request, endpoint, outcomes),
            warnings=endpoint.warnings if request.tensors is None else (),
            seconds={"queue": max(0, total - decode - engine), "decode": decode, "engine": engine},
            batch_rows=max((answer.batch_rows for answer in answers), default=0),
        )


def _routes(table: Table) -> dict[str, Route]:
    return {route.revision: route for entry in table.models.values() for route in entry.routes.values()}
