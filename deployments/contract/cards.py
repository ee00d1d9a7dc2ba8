"""Which card a replica goes to. The plan and the replicas that follow it use this one rule."""

from collections.abc import Sequence


def choose_card(loads: Sequence[float], siblings: Sequence[int], share: float, spread: bool) -> int | None:
    """Spreading avoids a model's other replicas, then load. Ray packs: the fullest that fits."""
    fitting = [card for card, load in enumerate(loads) if round(load + share, 4) <= 1]
    if spread:
        return min(fitting, key=lambda card: (siblings[card], loads[card]), default=None)
    return max(fitting, key=lambda card: loads[card], default=None)
