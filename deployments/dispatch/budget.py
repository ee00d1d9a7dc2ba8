"""The memory that large inputs or replies may take, and the queue for it."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions
from deployments.dispatch.node_limits import request_memory_mb, sharing

# What each model may always use, whatever the others hold or wait for.
_OWN_PART = 1 / 32


@dataclass(slots=True, eq=False)
class Claim:
    budget: "Budget"
    tag: str
    size: float
    when_granted: Callable[[], object] | None
    """None once it is granted."""

    def shrink_to(self, size: float) -> None:
        self.budget.resize(self, min(self.size, size))

    def release(self) -> None:
        """Gives the memory back, or ends the wait for it. Calling it again does nothing."""
        self.budget.resize(self, 0)


class Budget:
    """Grants memory to models in rotation, and to each model's claims in order."""

    def __init__(self, options: ServerOptions) -> None:
        self.limit = request_memory_mb(options) * 2**20
        self._sharing = sharing(options)
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[Claim]] = {}

    def claim(self, tag: str, size: float, when_granted: Callable[[], object]) -> Claim:
        """Asks for memory. `when_granted` may be called before this returns."""
        if size <= self.limit * _OWN_PART:  # a line of their own, or one large claim would stop them all
            tag += "/small"
        claim = Claim(self, tag, min(size, self.limit), when_granted)
        self._waiting.setdefault(tag, deque()).append(claim)
        self._grant()
        return claim

    def resize(self, claim: Claim, size: float) -> bool:
        """Changes a claim if there is room, and says whether there was. Growing passes those who wait."""
        if claim.when_granted:
            self._waiting[claim.tag].remove(claim)
            claim.size, claim.when_granted = 0, None
        more = int(size) - int(claim.size)
        if more > 0 and not (self._is_own(claim.tag, more) or self._has_room(claim.tag, more)):
            return False
        self._held += Counter()  # which drops the models that hold nothing
        self._held[claim.tag] += more
        claim.size = size
        self._grant()
        return True

    def refusal(self, what: str, size: float, cure: str) -> TagserveError:
        return TagserveError(
            "too_large",
            f"{what} would take about {size / 2**20:,.0f} MB of memory, over the limit of "
            f"{self.limit / 2**20:,.0f} MB. {cure}, or raise --request-memory-mb.{self._sharing}",
        )

    def _grant(self) -> None:
        is_first = True
        for tag, queue in list(self._waiting.items()):
            while queue and (
                self._is_own(tag, queue[0].size) or (is_first and self._has_room(tag, queue[0].size))
            ):
                claim = queue.popleft()
                self._held[tag] += int(claim.size)
                self._waiting[tag] = self._waiting.pop(tag)  # to the back of the line
                notify, claim.when_granted = claim.when_granted, None
                assert notify
                notify()
            if queue:
                is_first = False
            else:
                del self._waiting[tag]

    def _is_own(self, tag: str, more: float) -> bool:
        return self._held[tag] + more <= self.limit * _OWN_PART

    def _has_room(self, tag: str, more: float) -> bool:
        shared = (held for each, held in self._held.items() if each == tag or not self._is_own(each, 0))
        return sum(shared) + more <= self.limit
