"""What a lane knows of each item and each call."""

import asyncio
from dataclasses import dataclass

from deployments.contract.request import Item, MemoryRequest, Outcome, Retired
from deployments.dispatch.budget import Claim

Replicas = frozenset[tuple[str, int]]


@dataclass(slots=True, eq=False)
class Ticket:
    """An item in a lane. It waits for memory, in the queue or among the suspects, or it is in a call."""

    item: Item
    future: asyncio.Future[Outcome | Retired]
    deadline: float
    settled: bool = False
    """It has its outcome, or its caller has gone. Its call may still be running."""
    deaths: int = 0
    """How many replicas have died while they had it."""
    call: "Call | None" = None
    claim: Claim | None = None


@dataclass(slots=True, eq=False)
class Call:
    """A group that has been sent to a replica."""

    app: str
    tickets: list[Ticket]
    replicas: Replicas
    """Those that were running when it left."""
    task: asyncio.Task[list[Outcome | MemoryRequest]]
