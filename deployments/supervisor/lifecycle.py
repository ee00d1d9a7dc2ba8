"""The states of a revision, and the only moves between them."""

from typing import Literal

from deployments.contract import states

State = Literal[
    "preparing", "blocked", "stuck", "queued", "starting", "evaluating",
    "ready", "idle", "displaced", "failed", "rejected",
]  # fmt: skip
Event = Literal[
    "prepared", "waits", "lacks", "unblocked", "placed", "started", "cleared", "refused", "reopened",
    "unused", "requested", "displaced", "successor_ended", "moved", "failed", "retried",
]  # fmt: skip

LOADED: tuple[State, ...] = ("starting", "evaluating", "ready")
UNDER_REVIEW: tuple[State, ...] = ("blocked", "stuck", "queued", *LOADED, "idle", "displaced")

TRANSITIONS: dict[Event, tuple[tuple[State, ...], State]] = {
    "prepared": (("preparing",), "blocked"),
    "waits": (UNDER_REVIEW, "blocked"),
    "lacks": (UNDER_REVIEW, "stuck"),
    "unblocked": (("blocked", "stuck"), "queued"),
    "placed": (("queued",), "starting"),
    "started": (("starting",), "evaluating"),
    "cleared": (("evaluating",), "ready"),
    "refused": ((*UNDER_REVIEW, "failed", "rejected"), "rejected"),
    "reopened": ((*UNDER_REVIEW, "failed", "rejected"), "blocked"),
    "unused": (("ready",), "idle"),
    "requested": (("idle",), "queued"),
    "displaced": (("ready",), "displaced"),
    "successor_ended": (("displaced",), "idle"),
    "moved": (LOADED, "queued"),
    "failed": (("preparing", "blocked", "stuck", "queued", "starting", "evaluating"), "failed"),
    "retried": (("failed",), "preparing"),
}

SHOWN: dict[State, states.State] = {
    "preparing": "preparing",
    **dict.fromkeys(("blocked", "queued", "starting", "evaluating"), "loading"),
    "ready": "ready",
    **dict.fromkeys(("idle", "displaced"), "idle"),
    **dict.fromkeys(("stuck", "failed", "rejected"), "failed"),
}


class Life:
    """Where a revision stands. Only `move` changes that."""

    _state: State = "preparing"
    _admitted = False
    since = 0.0

    @property
    def state(self) -> State:
        return self._state

    @property
    def admitted(self) -> bool:
        """Whether it has been ready, so that it keeps its route while it is unloaded or loads again."""
        return self._admitted

    def move(self, event: Event, now: float) -> None:
        sources, target = TRANSITIONS[event]
        if self._state not in sources:
            raise RuntimeError(f"The event {event!r} can't happen to a revision that is {self._state}.")
        if target != self._state:
            self._state, self.since = target, now
        self._admitted = event == "cleared" or (self._admitted and event not in ("refused", "reopened"))
