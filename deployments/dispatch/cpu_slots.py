"""Lets only some models run at once on a node that has more busy models than cores.

Run all at once, they evict each other from the caches and every request travels alone. While a model waits
for a slot its requests gather into one group. The wait is bounded by the model's own cost, so a quick
model is not held up by slow ones, and none by one that hangs.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from deployments.contract.table import Cpu

Wake = Callable[[], None]
"""Stands for a lane, and tells it that it has a slot."""

# A slot is held for about two rows, which take longer in a crowd than at their best.
_PATIENCE_ROWS = 3
_LONGEST_WAIT_SECONDS = 2.0


@dataclass
class _Node:
    running: set[Wake] = field(default_factory=set)
    waiting: dict[Wake, float] = field(default_factory=dict)
    """In order of arrival, with the time at which each goes ahead regardless."""


class CpuSlots:
    def __init__(self) -> None:
        self._nodes: dict[Cpu, _Node] = defaultdict(_Node)
        self._places: dict[Wake, Cpu] = {}

    def wait_for(self, lane: Wake, cpu: Cpu, row_seconds: float, now: float, deadline: float) -> float:
        """Returns 0 if the lane has a slot, which it keeps until `leave`, or else its longest wait."""
        cpu = self._places.setdefault(lane, cpu)
        node = self._nodes[cpu]
        if lane not in node.running and _is_full(node, cpu):
            patience = _PATIENCE_ROWS * row_seconds * (len(node.waiting) + 1)
            due = now + min(patience, _LONGEST_WAIT_SECONDS, (deadline - now) / 4)
            node.waiting[lane] = due = min(due, node.waiting.get(lane, due))
            if now < due:
                return due - now
        node.waiting.pop(lane, None)
        node.running.add(lane)
        return 0

    def is_crowded(self, lane: Wake) -> bool:
        """Says whether other lanes wait for a slot on this lane's node."""
        return lane in self._places and bool(self._nodes[self._places[lane]].waiting)

    def leave(self, lane: Wake) -> None:
        """Gives up the lane's slot, or its wait for one."""
        if (cpu := self._places.pop(lane, None)) is None:
            return
        node = self._nodes[cpu]
        node.running.discard(lane)
        node.waiting.pop(lane, None)
        if node.waiting and not _is_full(node, cpu):
            del node.waiting[first := next(iter(node.waiting))]
            node.running.add(first)
            first()
        if not node.running:
            del self._nodes[cpu]


def _is_full(node: _Node, cpu: Cpu) -> bool:
    """Allows one slot more than the cores, so that one model works while another's call is on its way."""
    return len(node.running) > cpu.cores
