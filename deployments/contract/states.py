"""A version's states, kept apart from the table so that the command line need not import that."""

from typing import Literal

State = Literal["preparing", "loading", "ready", "idle", "draining", "failed", "missing"]

ON_ITS_WAY = ("preparing", "loading")
SERVING = ("ready", "idle")
FAILED = ("failed", "missing")
