"""Tells each replica on our own Ray which card is its own. No I/O."""

from collections import Counter

from deployments.placement.hardware import Hardware
from deployments.placement.plan import card_loads
from deployments.supervisor.revisions import Records, Revision


def free_card(revision: Revision, records: Records, hardware: Hardware) -> str | None:
    """Picks a card that the placement reserves, or else one with room if no other model is waiting."""
    assert revision.placement
    held = Counter(revision.leases.values())
    if reserved := Counter(revision.placement.cards) - held:
        return next(iter(reserved))
    loads = card_loads([*records.leaving, *(each.holding for each in records.loaded)], hardware)
    fitting = [card for card, load in loads.items() if round(load + revision.placement.share, 4) <= 1]
    return None if records.waiting else min(fitting, key=lambda card: (held[card], loads[card]), default=None)
