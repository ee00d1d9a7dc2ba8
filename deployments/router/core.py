"""What every protocol works with."""

from dataclasses import dataclass
from typing import Any, Protocol

from deployments.contract.access import Access
from deployments.contract.errors import TagserveError
from deployments.contract.model_config import Change
from deployments.contract.options import ServerOptions
from deployments.contract.table import Metrics
from deployments.dispatch.dispatcher import Dispatcher
from deployments.monitoring.monitor import Monitor


class SupervisorCalls(Protocol):
    async def control(self, change: Change) -> None:
        """Returns once this router's table shows the change."""

    async def catch_up(self) -> None:
        """Returns once this router's table shows all that is in the models folder now."""

    async def metrics(self) -> dict[str, Metrics]:
        """Returns every router's metrics, by the router's name."""

    async def captures(self, tag: str, method: str, *arguments: Any) -> Any:
        """Calls that method of the tag's `Curator`."""


@dataclass(frozen=True)
class Core:
    options: ServerOptions
    access: Access
    dispatcher: Dispatcher
    monitor: Monitor
    supervisor: SupervisorCalls
    dashboard: str | None = None

    def check_may_control(self, key: bytes | None) -> None:
        if not self.options.allow_model_control:
            message = "Calls that load and unload models are off. Change the models folder instead"
            raise TagserveError("forbidden", f"{message}, or start the server with --allow-model-control.")
        self.access.check_admin(key)
