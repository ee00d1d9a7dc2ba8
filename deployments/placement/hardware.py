"""The hardware that models are placed on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from deployments.contract.options import ServerOptions
from deployments.machine import hardware
from deployments.machine.cards import card_memory, find_card

MB = 2**20

# Ray, the routers and the prepare process need the rest.
_MEMORY_FOR_MODELS = 0.75


@dataclass(frozen=True)
class Hardware:
    cores: int
    cards: tuple[str, ...] = ()
    """The cards' names. On a joined cluster they are placeholders, since Ray picks the cards."""
    card_bytes: int = 16 * 2**30
    cards_per_node: int = 1
    nodes: int = 1
    memory_bytes: float = math.inf
    """The memory that all models together may use."""
    memory_per_card: float = math.inf
    """On a joined cluster, the part of a node's memory that goes with each of its cards."""
    embedded: bool = True
    foreign: dict[str, float] = field(default_factory=dict)
    """By card, the share that other programs hold."""

    @property
    def is_predictable(self) -> bool:
        """Whether replicas are sure to land where the plan says."""
        return self.embedded or len(self.cards) <= self.cards_per_node


def this_machine(options: ServerOptions, cards: Sequence[str]) -> Hardware:
    """Describes this machine with those cards, which need not be there."""
    usual = _MEMORY_FOR_MODELS * hardware.usable_memory()
    return Hardware(
        cores=hardware.usable_cores(),
        cards=tuple(cards),
        card_bytes=options.gpu_memory
        or min(filter(None, map(card_memory, cards)), default=Hardware.card_bytes),
        memory_bytes=options.memory_mb * MB if options.memory_mb else usual,
    )


def shares_in_use(cards: Sequence[str]) -> dict[str, float]:
    """Returns the share of each card that is held now. Less than 0.01 fits in the contexts' allowance."""
    found = {name: card for name in cards if (card := find_card(name))}
    return {name: 100 * card.used_bytes // card.memory_bytes / 100 for name, card in found.items()}
