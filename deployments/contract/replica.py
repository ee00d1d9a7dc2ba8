"""What the Supervisor tells a model replica, and how a replica says why it can't start."""

import base64
import re
from dataclasses import dataclass

from deployments.contract.errors import LoadError
from deployments.contract.options import Launcher, LogOptions

CARD_NEVER_SUITS = "To keep it on the CPU, set `gpu: 0`."
"""The end of a `CardError` whose cause will not pass."""

_NO_CARD = "It can't run on GPU"
_MARK = re.compile(r"tagserve-reason:([\w=-]+):")


@dataclass(frozen=True)
class ReplicaSpec:
    owner: str
    """The app whose Supervisor has the snapshot."""
    tag: str
    version: int
    logs: LogOptions
    launcher: Launcher | None
    snapshot: str
    max_batch: int
    wait_seconds: float
    max_pixels: float
    hang_seconds: float
    threads: int | None
    share: float
    card_bytes: int
    embedded: bool
    """Whether Ray is embedded. If so, the Supervisor picks the replica's card; otherwise Ray does."""
    may_change_card: bool


class CardError(LoadError):
    """A model can't use its card, though the CPU might serve it."""

    @classmethod
    def because(cls, card: str | None, cause: object) -> "CardError":
        return cls(f"{_NO_CARD} {card}. {cause}")

    @staticmethod
    def explains(reason: str) -> bool:
        """Whether a failure that came from a replica as text is one of these."""
        return reason.startswith(_NO_CARD)


def mark_reason(reason: str) -> str:
    """Adds a marked copy of the reason, which `marked_reason` can cut whole from Serve's traceback."""
    return f"{reason}\ntagserve-reason:{base64.urlsafe_b64encode(reason.encode()).decode()}:"


def marked_reason(message: str) -> str | None:
    found = _MARK.search(message)
    return base64.urlsafe_b64decode(found[1]).decode() if found else None
