"""This machine as hardware to place models on."""

from collections.abc import Sequence

from deployments.contract.options import ServerOptions
from deployments.machine import hardware
from deployments.machine.cards import card_memory
from deployments.supervisor.placement import MB, Hardware

# Ray, the routers and the prepare process need the rest.
_MEMORY_FOR_MODELS = 0.75


def this_machine(options: ServerOptions, cards: Sequence[str]) -> Hardware:
    """Needs no Ray. The cards need not be there."""
    usual = _MEMORY_FOR_MODELS * hardware.usable_memory()
    return Hardware(
        cores=hardware.usable_cores(),
        cards=tuple(cards),
        card_bytes=options.gpu_memory
        or min(filter(None, map(card_memory, cards)), default=Hardware.card_bytes),
        memory_bytes=options.memory_mb * MB if options.memory_mb else usual,
    )
