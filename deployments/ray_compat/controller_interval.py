"""Slows Serve's controller while nothing is changing. Only for a Ray that is ours alone."""

import math
from collections.abc import Callable

from deployments.contract.table import Table

QUICK_SECONDS = 0.1
_WAKEFUL_SECONDS = 0.3
_SLOW_SECONDS = 1.0
_IDLE_SECONDS = 2.0
_STAY_QUICK_SECONDS = 5
_REPEAT_SECONDS = 60  # for a controller that has restarted


class ControllerInterval:
    def __init__(self, set_pause: Callable[[float], None]) -> None:
        self._set_pause = set_pause
        self._number = -1
        self._pause: float | None = None
        self._changed = self._told = -math.inf

    def follow(self, table: Table, under_way: bool, idle: bool, now: float) -> None:
        """Sets the controller's pause to suit the activity. `idle` means that no router has requests."""
        if under_way or table.number != self._number:
            self._number, self._changed = table.number, now
        # A request for an unloaded model waits for the controller's next round.
        unloaded = any(
            route.app is None for entry in table.models.values() for route in entry.routes.values()
        )
        calm = _WAKEFUL_SECONDS if unloaded else _IDLE_SECONDS if idle else _SLOW_SECONDS
        pause = QUICK_SECONDS if now - self._changed < _STAY_QUICK_SECONDS else calm
        if pause != self._pause or now - self._told > _REPEAT_SECONDS:
            self._set_pause(pause)
            self._pause, self._told = pause, now
