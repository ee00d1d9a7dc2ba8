"""How much of a card a model needs, with its whole batch and with smaller ones. No state, no I/O."""

import math
from typing import NamedTuple

from deployments.contract.manifest import Manifest, Peak
from deployments.contract.settings import BatchSettings
from deployments.engines.base import batch_sizes
from deployments.machine.cards import CUDA_CONTEXT_BYTES
from deployments.placement.hardware import MB, Hardware

HALVINGS = range(6)
"""How often the default batch can be halved."""

# cuDNN tries its algorithms in scratch memory, and passes over those that need more than there is.
_WORKSPACE_BYTES, _LEAST_WORKSPACE_BYTES = 512 * MB, 128 * MB
# TensorFlow copies weights as it optimises.
_WEIGHT_COPIES = 2
# For the gaps that an allocator leaves.
_MARGIN_ON_A_PEAK = 1.25


class Size(NamedTuple):
    batch: int
    share: float


def sizes(
    batch: BatchSettings, manifest: Manifest, peak: Peak | None, hardware: Hardware, memory_bytes: int
) -> tuple[Size, ...]:
    """Returns a size for each of `HALVINGS`. If the user has set the batch, only scratch shrinks."""
    signature, card_bytes = manifest.default.signature, hardware.card_bytes
    row = _MARGIN_ON_A_PEAK * peak.row_bytes if peak else manifest.activation_bytes
    # A joined Ray fills a node by shares alone, so they must also keep it within its memory.
    least = memory_bytes / hardware.memory_per_card

    def share_for(rows: int, halvings: int) -> float:
        rows = rows if signature.batchable else signature.fixed_rows or 1
        # Batches shrink when memory runs out, so a large one may not claim more than a fair part.
        running = min(rows * row, max(row, card_bytes // 4))
        scratch = max(_LEAST_WORKSPACE_BYTES, _WORKSPACE_BYTES >> halvings)
        # A peak has its weights and scratch in it.
        held = max(_WEIGHT_COPIES * manifest.weight_bytes + scratch, peak.fixed_bytes if peak else 0)
        needed = (CUDA_CONTEXT_BYTES + held + running) / card_bytes
        return min(1.0, math.ceil(100 * max(least, needed)) / 100)

    def size(halvings: int) -> Size:
        share = share_for(batch.max_size if batch.is_set else max(1, batch.max_size >> halvings), halvings)
        fitting = (rows for rows in batch_sizes(batch.max_size) if share_for(rows, halvings) <= share)
        return Size(max(fitting), share)

    return tuple(map(size, HALVINGS))
