"""Decides what each model gets of the hardware. No state, no I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.contract.cards import choose_card
from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Manifest
from deployments.contract.settings import Settings
from deployments.engines import engines_for, find_engine
from deployments.machine.hardware import CUDA_CONTEXT_BYTES

MB = 2**20

# cuDNN tries its algorithms in scratch memory, and TensorFlow copies weights as it optimises.
_WORKSPACE_BYTES = 512 * MB
_WEIGHT_COPIES_ON_CARD = 2
_WEIGHT_COPIES_IN_MEMORY = 4
# Ray puts two replicas on one card whenever they fit, which two of these never do.
_OVER_HALF = 0.51


@dataclass(frozen=True)
class Hardware:
    cores: int
    cards: int = 0
    card_bytes: int = 16 * 2**30
    cards_per_node: int = 1
    nodes: int = 1
    memory_bytes: float = math.inf
    """What models may use in all."""
    embedded: bool = True


@dataclass(frozen=True)
class Placement:
    name: str
    engine: str
    """On a card, the one that is expected: only a replica can select it there."""
    min_replicas: int
    max_replicas: int
    memory_bytes: int
    """Per replica."""
    share: float = 0
    """Of a card's memory, per replica."""
    num_gpus: float = 0
    """What a replica asks of Ray: more than its share, where that makes Ray spread them."""
    cards: tuple[int, ...] = ()
    per_node: int | None = None


class DoesNotFit(LoadError):
    """The model would fit if others made way."""


def needed_share(manifest: Manifest, settings: Settings, card_bytes: int) -> float:
    signature = manifest.default.signature
    rows = settings.batch.max_size if signature.batchable else signature.fixed_rows or 1
    fixed = CUDA_CONTEXT_BYTES + _WORKSPACE_BYTES + _WEIGHT_COPIES_ON_CARD * manifest.weight_bytes
    # Batches shrink when memory runs out, so a large one may not claim more than a fair part.
    batch = min(rows * manifest.activation_bytes, max(manifest.activation_bytes, card_bytes // 4))
    return min(1.0, math.ceil(100 * (fixed + batch) / card_bytes) / 100)


def place(
    name: str,
    manifest: Manifest,
    settings: Settings,
    cpu_engine: str,
    hardware: Hardware,
    tags: int,
    others: Sequence[Placement],
) -> Placement:
    """`tags` is the number of those that share the hardware."""
    on_card = engines_for(manifest, settings, on_gpu=True) if hardware.cards and settings.gpu != 0 else []
    share = (settings.gpu or needed_share(manifest, settings, hardware.card_bytes)) if on_card else 0
    least, most = _replica_range(manifest, settings, hardware, share, tags)
    engine = on_card[0] if on_card else find_engine(cpu_engine)
    memory = engine.process_bytes + _WEIGHT_COPIES_IN_MEMORY * manifest.weight_bytes
    _check_memory(name, least * memory, hardware, others)
    if not share:
        # One replica uses all of a node's cores, so a further one should get a node of its own.
        per_node = None if hardware.embedded else math.ceil(least / hardware.nodes)
        return Placement(name, engine.name, least, most, memory, per_node=per_node)

    if share * hardware.card_bytes < (floor := CUDA_CONTEXT_BYTES + manifest.weight_bytes):
        raise LoadError(
            f"gpu: {share} is {share * hardware.card_bytes / MB:.0f} MB of the card, less than the "
            f"model's weights and its CUDA context ({floor / MB:.0f} MB). Raise it, or remove it."
        )
    loads = [0.0] * hardware.cards
    for other in others:
        for card in other.cards:
            loads[card % hardware.cards] += other.num_gpus
    packs = not hardware.embedded and hardware.cards_per_node > 1 and most > 1
    # Beside an old version that holds just over half of each card, just under half spreads too.
    for asked in (_OVER_HALF, round(1 - _OVER_HALF, 2), share) if packs else (share,):
        cards = _assign(loads, asked, least, spread=not packs) if asked >= share else None
        if cards and (asked == share or len(set(cards)) == len(cards)):
            return Placement(name, engine.name, least, most, memory, share, asked, cards)
    held = listing(f"{each.name} {len(each.cards)} x {each.num_gpus}" for each in others if each.cards)
    problem = DoesNotFit if _assign([0.0] * hardware.cards, share, least, spread=True) else LoadError
    raise problem(
        f"{name} needs {least} x {share} of a GPU, and the {hardware.cards} here "
        f"{'has' if hardware.cards == 1 else 'have'} {', '.join(f'{load:.2f}' for load in loads)} "
        f"taken (by: {held}); in all {sum(loads) + least * share:.2f}. Lower `gpu` or "
        "`replicas.min`, set `replicas.min: 0` for rarely used models, or `gpu: 0` for small ones."
    )


def _replica_range(
    manifest: Manifest, settings: Settings, hardware: Hardware, share: float, tags: int
) -> tuple[int, int]:
    if manifest.stateful:
        return 1, 1
    asked = settings.replicas
    if share:
        # Cards that are ours alone start out busy; a cluster's are taken as load demands.
        least = max(1, hardware.cards // tags) if hardware.embedded else 1
        # Growth stays within the tag's part of the cards, less one share for a rollout.
        fair = math.floor(hardware.cards / tags / share) - 1 if hardware.embedded else hardware.cards // tags
        most = min(hardware.cards, max(least, fair))
    else:
        least, most = 1, hardware.nodes
    if asked.min is not None:
        least = max(1, asked.min)
    return min(least, asked.max or least), asked.max or max(least, most)


def _assign(loads: list[float], share: float, count: int, spread: bool) -> tuple[int, ...] | None:
    loads, siblings, cards = list(loads), [0] * len(loads), []
    for _ in range(count):
        card = choose_card(loads, siblings, share, spread)
        if card is None:
            return None
        loads[card] += share
        siblings[card] += 1
        cards.append(card)
    return tuple(cards)


def _check_memory(name: str, needed: int, hardware: Hardware, others: Sequence[Placement]) -> None:
    used = sum(other.min_replicas * other.memory_bytes for other in others)
    if used + needed > hardware.memory_bytes:
        problem = DoesNotFit if needed <= hardware.memory_bytes else LoadError
        raise problem(
            f"{name} needs about {needed / MB:.0f} MB of memory, and other models hold "
            f"{used / MB:.0f} of the {hardware.memory_bytes / MB:.0f} allowed. Set `replicas.min: 0` "
            "for rarely used models, or raise --memory-mb."
        )
