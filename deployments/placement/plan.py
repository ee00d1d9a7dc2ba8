"""Decides what each model gets of the hardware, for `tagserve plan` and the server. No state, no I/O."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Manifest, Peak
from deployments.contract.source import Source
from deployments.engines import engines_for, find_engine
from deployments.machine.cards import CUDA_CONTEXT_BYTES
from deployments.placement.hardware import MB, Hardware
from deployments.placement.packing import pack
from deployments.placement.shares import HALVINGS, Size, sizes

_WEIGHT_COPIES_IN_MEMORY = 4
# TensorFlow's allocator keeps its books on a share in the machine's memory.
_MEMORY_PER_CARD_BYTE = 0.03
_PIPELINE_BYTES = 250 * MB
# Unclaimed memory is divided as if this many more models were on the card.
_LATER_MODELS = 2


@dataclass(frozen=True)
class Placement:
    """A version's replicas, memory and cards. Until it has `cards`, it is only a demand for them."""

    tag: str
    name: str
    engine: str
    """The engine's name. On a card it is only expected, since only a replica can select it there."""
    min_replicas: int
    max_replicas: int
    memory_bytes: int
    """The memory of each replica."""
    batch: int = 1
    share: float = 0
    """The part of a card's memory that each replica gets."""
    sizes: tuple[Size, ...] = ()
    """What it could do with on a crowded card."""
    may_get_more: bool = False
    """Whether spare memory may be added, because the share is our estimate of the least that it needs."""
    per_node: int | None = None
    cards: tuple[str, ...] = ()
    may_change_card: bool = False
    """Whether a replica may move to another card, if Ray puts it on one that its model already uses."""

    @property
    def ray_picks_cards(self) -> bool:
        """Whether Ray picks the cards, as on a joined cluster. `cards` are then only what we expect."""
        return self.per_node is not None

    def halved(self, halvings: int) -> "Placement":
        if not self.sizes:
            return self
        return replace(self, batch=self.sizes[halvings].batch, share=self.sizes[halvings].share)


class DoesNotFit(LoadError):
    """The model would fit if others made way."""


def demand(
    source: Source,
    manifest: Manifest,
    cpu_engine: str,
    hardware: Hardware,
    tags: int,
    peak: Peak | None = None,
) -> Placement:
    """Returns what a version needs, with no cards yet. `tags` is how many tags share the hardware."""
    settings, name = source.settings, f"{source.tag} v{source.version}"
    if manifest.steps:
        least, most = _replica_range(source, hardware, 0, tags)
        return Placement(source.tag, name, cpu_engine, least, most, _PIPELINE_BYTES)
    on_card = engines_for(manifest, settings, on_gpu=True) if hardware.cards and settings.gpu != 0 else []
    if on_card and settings.precision == "int8":
        raise LoadError("`precision: int8` is for CPUs. On a card use `precision: fast`, or set `gpu: 0`.")
    if settings.rechecks:  # its quick forms have weights of their own
        manifest = manifest.model_copy(update={"weight_bytes": 2 * manifest.weight_bytes})
    engine = on_card[0] if on_card else find_engine(cpu_engine)
    memory = engine.card_process_bytes if on_card else engine.process_bytes
    memory += _WEIGHT_COPIES_IN_MEMORY * manifest.weight_bytes
    needs = sizes(settings.batch, manifest, peak, hardware, memory) if on_card and not settings.gpu else ()
    share = (settings.gpu or needs[0].share) if on_card else 0
    if share and share * hardware.card_bytes < (floor := CUDA_CONTEXT_BYTES + manifest.weight_bytes):
        raise LoadError(
            f"A share of {share} is {share * hardware.card_bytes / MB:.0f} MB of the card, less than the "
            f"model's weights and its CUDA context ({floor / MB:.0f} MB). Raise `gpu`, or set it to 0."
        )
    least, most = (1, 1) if manifest.stateful else _replica_range(source, hardware, share, tags)
    # A further replica helps only on a card of its own, or on a CPU with a node of its own.
    each, places = (hardware.cards_per_node, len(hardware.cards)) if share else (1, hardware.nodes)
    return Placement(
        tag=source.tag,
        name=name,
        engine=engine.name,
        min_replicas=least,
        max_replicas=most,
        memory_bytes=memory + int(_MEMORY_PER_CARD_BYTE * share * hardware.card_bytes),
        batch=settings.batch.max_size,
        share=share,
        sizes=needs,
        # A model with state is never restarted, so it could not give spare memory back.
        may_get_more=bool(share) and hardware.embedded and not (settings.gpu or manifest.stateful),
        per_node=None if hardware.embedded else each * math.ceil(least / places),
    )


def halvings_for(
    staying: Sequence[Placement],
    optional: Sequence[Placement],
    hardware: Hardware,
    fixed: Sequence[Placement] = (),
) -> int:
    """Returns the fewest halvings of every batch that let as many models as possible onto the cards.

    The `optional` ones may be unloaded, so only the largest of them must have room beside the others.
    """
    demands = [*staying, *sorted(optional, key=lambda each: each.share)[-1:]]
    refused = []
    for halvings in HALVINGS if any(each.sizes for each in demands) else [0]:
        outcomes = plan([each.halved(halvings) for each in demands], hardware, 1, fixed)
        refused.append(sum(isinstance(each, LoadError) for each in outcomes))
        if not refused[-1]:
            break
    return refused.index(min(refused))


def plan(
    demands: Sequence[Placement], hardware: Hardware, tags: int, fixed: Sequence[Placement] = ()
) -> list[Placement | LoadError]:
    """Places the demands together, around what is `fixed`. If not all fit, the earlier ones win."""
    admitted: list[Placement] = []
    placed = lay_out(demands, hardware, fixed)
    refusals: dict[int, LoadError] = {}
    for at, each in enumerate(demands) if placed is None else ():
        if (together := lay_out([*admitted, each], hardware, fixed)) is None:
            refusals[at] = _refusal(each, hardware, [*fixed, *(placed or ())])
        else:
            admitted, placed = [*admitted, each], together
    outcomes = iter(_with_spare_memory(placed or [], hardware, tags, fixed))
    return [refusals.get(at) or next(outcomes) for at in range(len(demands))]


def lay_out(
    demands: Sequence[Placement], hardware: Hardware, fixed: Sequence[Placement]
) -> list[Placement] | None:
    """Gives all of the demands their cards, whatever order they come in; None if they don't all fit."""
    if _memory([*fixed, *demands]) > hardware.memory_bytes:
        return None
    order = sorted(range(len(demands)), key=lambda at: (-demands[at].share, demands[at].name))

    def packed(copies: int) -> list[tuple[str, ...]] | None:
        """Packs the demands, with `copies` of the share for each replica after the first."""
        wanted = [(demands[at].share, 1 + copies * (demands[at].min_replicas - 1)) for at in order]
        as_ray_does = not hardware.embedded and hardware.cards_per_node > 1
        return pack(wanted, card_loads(fixed, hardware), as_ray_does)

    if (found := packed(1)) is None:
        return None
    cards = dict(zip(order, found, strict=True))
    leaves = not hardware.embedded and hardware.cards_per_node > 1 and packed(2) is not None
    return [replace(each, cards=cards[at], may_change_card=leaves) for at, each in enumerate(demands)]


def has_room_for(placement: Placement, hardware: Hardware, others: Sequence[Placement]) -> bool:
    loads = card_loads([*others, placement], hardware)
    on_cards = all(loads.get(card, max(loads.values())) <= 1 for card in placement.cards)
    return on_cards and _memory([*others, placement]) <= hardware.memory_bytes


def card_loads(placements: Sequence[Placement], hardware: Hardware) -> dict[str, float]:
    """Adds up the shares on each card, with those of other programs."""
    taken = dict(hardware.foreign)
    for each in placements:
        for card in each.cards:
            taken[card] = taken.get(card, 0) + each.share
    # On a joined cluster a card is known by its own name only once a replica has landed on it.
    unused = [card for card in hardware.cards if card not in taken][
        : max(0, len(hardware.cards) - len(taken))
    ]
    loads = {card: 0.0 for card in hardware.cards if card in taken or card in unused} | taken
    while len(loads) > max(1, len(hardware.cards)):
        least, second, *_ = sorted(loads, key=loads.__getitem__)
        loads[second] += loads.pop(least)
    return {card: round(load, 4) for card, load in loads.items()}


def gpus_to_ask_of_ray(placement: Placement, hardware: Hardware) -> float:
    """Returns a replica's `num_gpus`: its share, or less on our own Ray, so that Ray never overrules us.

    Ray packs by order of arrival, and so refuses some sets that fit. But while all replicas together ask for
    no more than n / (2n - 1) of n cards, one of its cards always has room for the next.
    """
    if not (placement.share and hardware.embedded):
        return placement.share
    cards = len(hardware.cards)
    part = cards / (2 * cards - 1) * placement.min_replicas / placement.max_replicas
    return max(1, math.floor(round(placement.share * part * 10_000, 6))) / 10_000


def _replica_range(source: Source, hardware: Hardware, share: float, tags: int) -> tuple[int, int]:
    asked, cards = source.settings.replicas, len(hardware.cards)
    least, most = 1, hardware.nodes
    if share:
        # Cards that are ours alone start out busy; a cluster's are taken as load demands.
        least = max(1, cards // tags) if hardware.embedded else 1
        # Growth stays within the tag's part of the cards, less one share for a rollout.
        most = min(cards, max(cards // tags, math.floor(cards / tags / share) - 1))
    if asked.min is not None:
        least = max(1, asked.min)
    return min(least, asked.max or least), asked.max or max(least, most)


def _with_spare_memory(
    placed: list[Placement], hardware: Hardware, tags: int, fixed: Sequence[Placement]
) -> list[Placement]:
    """Adds a fair part of what nobody has claimed, after setting aside enough for a rollout."""
    # An old version is about to give its share back.
    staying = [*(each for each in fixed if all(each.tag != new.tag for new in placed)), *placed]
    lasting, present = card_loads(staying, hardware), card_loads([*fixed, *placed], hardware)
    takers = Counter(card for each in placed if each.may_get_more for card in each.cards)

    def spare(card: str) -> float:
        rollout = max(each.share for each in staying if card in each.cards)
        among = max(takers[card], tags / len(hardware.cards)) + _LATER_MODELS
        fair = min((1 - lasting[card] - rollout) / among, (1 - present[card]) / takers[card])
        return max(0, math.floor(round(100 * fair, 6)) / 100)

    return [
        replace(each, share=round(each.share + min(map(spare, each.cards)), 4)) if each.may_get_more else each
        for each in placed
    ]


def _memory(placements: Sequence[Placement]) -> int:
    return sum(each.min_replicas * each.memory_bytes for each in placements)


def _refusal(refused: Placement, hardware: Hardware, others: Sequence[Placement]) -> LoadError:
    problem = LoadError if lay_out([refused], hardware, []) is None else DoesNotFit
    if _memory([*others, refused]) > hardware.memory_bytes:
        return problem(
            f"{refused.name} needs about {_memory([refused]) / MB:.0f} MB of memory, and other models hold "
            f"{_memory(others) / MB:.0f} of the {hardware.memory_bytes / MB:.0f} allowed. "
            "Set `replicas: {min: 0}` for rarely used models, or raise --memory-mb."
        )
    loads, count = card_loads(others, hardware).values(), refused.min_replicas
    holders = [f"other programs {share} of GPU {card}" for card, share in hardware.foreign.items() if share]
    held = listing(
        holders + [f"{each.name} {len(each.cards)} x {each.share}" for each in others if each.cards]
    )
    return problem(
        f"{refused.name} needs {count} x {refused.share} of a GPU, and the {len(loads)} here "
        f"{'has' if len(loads) == 1 else 'have'} {', '.join(f'{load:.2f}' for load in loads)} "
        f"taken (by: {held}); in all {sum(loads) + count * refused.share:.2f}. Lower `gpu` or "
        "`replicas.min`, set `replicas: {min: 0}` for rarely used models, or `gpu: 0` for small ones."
    )
