"""Picks the replica for each group. Serve loads this by value, so it imports nothing of ours."""

import asyncio
from collections import Counter
from typing import Any

from ray.serve.request_router import FIFOMixin, RequestRouter


class LeastBusy(FIFOMixin, RequestRouter):
    """Serve's own choice, the better of two at random, can leave a card idle through a whole request."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
        self._open: dict[object, Any] = {}
        """The replica of each call that is under way."""
        self._turn = 0

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        # Equals take turns, since a burst is routed before any of it counts as open.
        self._turn = (self._turn + 1) % max(1, len(candidate_replicas))
        in_turn = candidate_replicas[self._turn :] + candidate_replicas[: self._turn]
        busy = Counter(self._open.values())
        return [[each] for each in sorted(in_turn, key=lambda each: busy[each.replica_id])]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        self._open[key := object()] = replica_id
        loop = asyncio.get_running_loop()
        result.add_done_callback(lambda _: loop.call_soon_threadsafe(self._open.pop, key, None))
