"""Spreads replicas over a node's cards. Ray alone would pack them onto the fullest one."""

import fcntl
import json
import os
from pathlib import Path
from typing import IO, Any

from deployments.contract.cards import choose_card
from deployments.contract.errors import LoadError


def lease_card(folder: Path, cards: tuple[str, ...], app: str, share: float) -> tuple[str, IO[str]]:
    """The card, and a file that holds the lease until it is closed or this process ends."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        loads, siblings = [0.0] * len(cards), [0] * len(cards)
        for path in folder.glob("*.lease"):
            if other := _live_lease(path):
                loads[other["card"]] += other["share"]
                siblings[other["card"]] += other["app"] == app
        card = choose_card(loads, siblings, share, spread=True)
        if card is None:
            taken = ", ".join(f"{load:.2f}" for load in loads)
            raise LoadError(f"No card has {share} free: their shares add up to {taken}.")
        lease = (folder / f"{os.getpid()}-{card}-{os.urandom(4).hex()}.lease").open("w")
        fcntl.flock(lease, fcntl.LOCK_EX)
        json.dump({"card": card, "share": share, "app": app}, lease)
        lease.flush()
    return cards[card], lease


def _live_lease(path: Path) -> dict[str, Any] | None:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return dict(json.load(file))
    path.unlink()
    return None
