"""Stops one input from crashing every replica of a model.

Any item that a replica had when it died may be the cause, so each is a suspect and is retried alone. An input
under which several replicas have died is quarantined: it is refused from then on.
"""

import asyncio
import hashlib
import pickle
from collections import deque

from deployments.contract.errors import TagserveError
from deployments.contract.request import Item
from deployments.dispatch.offload import offload_if_large
from deployments.dispatch.tickets import Replicas, Ticket

MOST_DEATHS = 3
_REMEMBERED = 256
_SHORTEST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 0.1, 20


class Suspects:
    def __init__(self) -> None:
        self.held: dict[Ticket, tuple[Replicas, float]] = {}
        """For each, the replicas that ran before the death, and the time at which its hold ends."""

    def hold(self, ticket: Ticket, before: Replicas, now: float) -> float:
        """Holds a ticket back, and returns the most seconds that it will wait."""
        seconds = max(_SHORTEST_HOLD_SECONDS, min(_LONGEST_HOLD_SECONDS, (ticket.deadline - now) / 2))
        self.held[ticket] = before, now + seconds
        return seconds

    def take_next(self, alive: Replicas, now: float) -> Ticket | None:
        """Takes a suspect whose dead replica has been replaced, so that a retry can't crash the last one."""
        for ticket, (before, until) in self.held.items():
            noticed = not before <= alive
            if (noticed and len(alive) >= min(2, len(before))) or now >= until:
                del self.held[ticket]
                return ticket
        return None


class Quarantine:
    def __init__(self) -> None:
        self._digests: deque[tuple[int, bytes]] = deque(maxlen=_REMEMBERED)
        """Each input's size and hash. With the size, hardly any other input needs hashing."""

    def add(self, item: Item) -> asyncio.Future[None]:
        async def add() -> None:
            self._digests.append((item.size, await offload_if_large(item.size, _digest, item)))

        self._adding = asyncio.ensure_future(add())
        return self._adding

    async def find(self, items: list[Item]) -> set[int]:
        """Returns the indices of the items that are quarantined."""
        if not self._digests:
            return set()
        known = set(self._digests)
        sizes = {size for size, _ in known}
        alike = {index: item for index, item in enumerate(items) if item.size in sizes}
        return await offload_if_large(
            sum(item.size for item in alike.values()),
            lambda: {index for index, item in alike.items() if (item.size, _digest(item)) in known},
        )


def quarantine_error() -> TagserveError:
    message = "This input has crashed the model's process each time it ran, so it is refused."
    return TagserveError("model_error", f"{message} The replica's log may say why.")


def _digest(item: Item) -> bytes:
    payload = item.payload if isinstance(item.payload, bytes) else pickle.dumps(item.payload)
    return hashlib.sha256(payload).digest()
