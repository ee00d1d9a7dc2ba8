"""This machine as hardware to place models on."""

import os

from deployments.contract.options import ServerOptions
from deployments.machine import hardware
from deployments.supervisor.placement import MB, Hardware

# Ray, the routers and the prepare process need the rest.
_MEMORY_FOR_MODELS = 0.75


def this_machine(options: ServerOptions, cards: int | None = None) -> Hardware:
    """Needs no Ray. The options may describe cards that are not there."""
    if cards is None:
        cards = count_cards() if options.gpus is None else options.gpus
    sizes = [hardware.card_memory(card) for card in card_names(cards)]
    usual = _MEMORY_FOR_MODELS * hardware.usable_memory()
    return Hardware(
        cores=hardware.usable_cores(),
        cards=cards,
        card_bytes=options.gpu_memory or min(filter(None, sizes), default=Hardware.card_bytes),
        cards_per_node=cards,
        memory_bytes=options.memory_mb * MB if options.memory_mb else usual,
    )


def card_names(count: int) -> tuple[str, ...]:
    """What CUDA calls the first cards that this process may use."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    return tuple(visible[:count] if len(visible) >= count else map(str, range(count)))


def count_cards() -> int:
    """NVIDIA's only: Ray would also count an Apple GPU, which TensorFlow does not use."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    else:
        names = [str(number) for number in range(64)]
    return next((at for at, name in enumerate(names) if not hardware.card_memory(name)), len(names))
