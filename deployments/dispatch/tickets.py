"""What a lane knows of each item and each call."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from deployments.contract.request import Item, MemoryRequest, Outcome, Retired
from deployments.dispatch.budget import Claim

Replicas = frozenset[tuple[str, int]]


@dataclass(slots=True, eq=False)
class Ticket:
    """An item in a lane."""

    item: Item
    future: asyncio.Future[Outcome | Retired]
    deadline: float
    state: Literal["awaits_reply_memory", "enqueued", "settled"] = "awaits_reply_memory"
    deaths: int = 0
    """How many replicas have died while they had it."""
    call: "Call | None" = None
    claim: Claim | None = None

    @property
    def settled(self) -> bool:
        """Says whether it has its outcome, or its caller has gone. Its call may still be running."""
        return self.state == "settled"


@dataclass(slots=True, eq=False)
class Call:
    """A group that has been sent to a replica."""

    app: str
    tickets: list[Ticket]
    replicas: Replicas
    """Those that were running when it left."""
    task: asyncio.Task[list[Outcome | MemoryRequest]]
