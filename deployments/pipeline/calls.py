"""One request's calls to the models, by the same path as any caller's."""

import asyncio
import time
from dataclasses import dataclass, field

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout
from deployments.contract.options import ServerOptions
from deployments.contract.request import Image, Pinned, Request, Result
from deployments.contract.settings import Step
from deployments.dispatch.dispatcher import Dispatcher
from deployments.monitoring.monitor import Monitor
from deployments.monitoring.trace import GONE


class VersionGone(Exception):
    """A version that the router had pinned for the request no longer serves."""


def for_steps(options: ServerOptions) -> ServerOptions:
    """Returns the options for the steps' dispatcher, whose queues have no limit.

    A refusal halfway would waste finished steps. The queues are bounded all the same, by the number of
    calls that a replica takes at once.
    """
    unlimited = dict.fromkeys(("max_queue_rows", "max_queue_mb", "max_images"), 10**9)
    return options.model_copy(update=unlimited | {"routers_per_node": 1})


@dataclass
class StepCalls:
    dispatcher: Dispatcher
    monitor: Monitor
    pipeline: str
    pinned: Pinned
    deadline: float
    ran: dict[str, int] = field(default_factory=dict)
    """The version of each model that has been asked."""

    def kind_of(self, tag: str) -> str:
        return self.readout_of(tag).kind

    def readout_of(self, tag: str) -> Readout:
        entry = self.dispatcher.table.models.get(tag)
        if not (route := entry and entry.routes.get(self.pinned.versions[tag])):
            raise VersionGone
        return route.manifest.default.readout

    async def ask(
        self, step: Step, tag: str, images: list[Image | TagserveError], top_k: int, threshold: float | None
    ) -> Result:
        versions, left = self.pinned.versions, min(max(self.deadline - time.monotonic(), 1e-3), 1e8)
        request = Request(
            tag, images, version=versions[tag], top_k=top_k, raw=bool(step.combine), timeout=left
        )
        request.is_live_step = self.pinned.is_live and step.version is None and step.version_label is None
        request.versions, request.extra_inputs = (
            versions,
            {} if threshold is None else {"threshold": threshold},
        )
        trace = self.monitor.begin(
            "pipeline", f"A step of {self.pipeline}", None, self.pinned.request_id.encode()
        )
        try:
            self.ran[tag] = versions[tag]
            result = await self.dispatcher.dispatch(request)
            self.ran |= result.versions
            return result
        except asyncio.CancelledError:
            trace.outcome = GONE
            raise
        except TagserveError as error:
            trace.outcome = GONE
            for each in versions:
                self.kind_of(each)  # raises `VersionGone` if that is the cause
            raise trace.fail(error) from None
        finally:
            self.monitor.end(trace)
