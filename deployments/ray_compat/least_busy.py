"""Picks the replica for each group. Serve loads this by value, so it imports nothing of ours."""

from collections import Counter
from typing import Any

from ray.serve.request_router import RequestRouter


class LeastBusy(RequestRouter):
    """Sends each call to the replica that has the fewest.

    Serve's own choice, the better of two at random, can leave a card idle through a whole request.
    So can its FIFOMixin: after a lull Serve probes each replica, and with that mixin the first to
    answer take the groups that were meant for the rest. Without it Serve tells calls apart by their
    request id, so each must be made in a context of its own, as a lane's are.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._meant_for: dict[object, Any] = {}
        """The replica chosen for each call not yet sent. A whole burst is routed before any call is sent."""
        self._sent: Counter[Any] = Counter()
        self._first = 0

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        self._first = (self._first + 1) % max(1, len(candidate_replicas))
        rotated = candidate_replicas[self._first :] + candidate_replicas[: self._first]
        busy = self._sent + Counter(self._meant_for.values())
        ranked = sorted(rotated, key=lambda each: busy[each.replica_id])
        if pending_request and ranked:
            pending_request.routing_context.should_backoff = True
            if pending_request.future not in self._meant_for:
                pending_request.future.add_done_callback(self._meant_for.pop)
            self._meant_for[pending_request.future] = ranked[0].replica_id
        return [[each] for each in ranked]

    def on_send_request(self, replica_id: Any) -> None:
        super().on_send_request(replica_id)
        self._sent[replica_id] += 1

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        # Subtracting a Counter forgets a replica at zero, so those that are gone leave nothing behind.
        self._sent -= Counter([replica_id])
