"""Learns whether a signature answers at random, and whether batching is safe."""

from dataclasses import dataclass, field
from typing import Any

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.signature import Tensors
from deployments.contract.tensors import join_rows
from deployments.engines.compare import difference
from deployments.outputs import row_of
from deployments.prepare.formats.base import ModelFacts
from deployments.prepare.probing.calls import Pair, ProbeCalls, changed

_ROWS = 3


@dataclass
class ProbeResult:
    endpoint: Endpoint
    pairs: list[Pair] = field(default_factory=list)
    random: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def study(calls: ProbeCalls, facts: ModelFacts, endpoint: Endpoint) -> ProbeResult:
    samples = [calls.sample(endpoint, seed) for seed in range(_ROWS)]
    pairs = [calls.run(endpoint, sample) for sample in samples]
    random = any(difference(calls.run(endpoint, samples[0])[1], pairs[0][1]) for _ in range(6))
    recipe, signature = endpoint.recipe, endpoint.signature
    fed = pairs[0][0]
    learned: dict[str, Any] = {
        "ranked": facts.ranks_results,
        "strict_shapes": recipe is not None
        and not (recipe.others or recipe.fillers)
        and all(spec.fits(fed[name].shape) for name, spec in signature.required.items()),
    }
    learned |= _batching(calls, facts, endpoint, samples, pairs)
    if random:
        learned |= {"why_unbatched": "it answers at random", "rowwise": False}
        warning = "The model answers at random: the same input gave two different answers."
        endpoint = changed(endpoint, warnings=(*endpoint.warnings, warning))
    endpoint = changed(endpoint, signature=changed(signature, **learned))
    if recipe and recipe.feed == "pixels" and None in recipe.size:
        pairs += filter(None, [calls.larger(endpoint)])
    return ProbeResult(endpoint, pairs, random)


def _batching(
    calls: ProbeCalls, facts: ModelFacts, endpoint: Endpoint, samples: list[Tensors], pairs: list[Pair]
) -> dict[str, Any]:
    """Compares a batch with its rows alone. A batch that agrees is added to `pairs`."""
    signature = endpoint.signature
    fixed = signature.fixed_rows
    alone = [outputs for _, outputs in pairs]
    one_row = bool(samples[0]) and all(array.shape[:1] == (1,) for array in samples[0].values())
    if not one_row or (endpoint.recipe and not endpoint.recipe.batch_axis):
        return {"why_unbatched": "its input has no batch axis", "fixed_rows": None}
    count = min(fixed or _ROWS, _ROWS)
    try:
        batch = calls.run(endpoint, join_rows(samples[:count]))
    except (TagserveError, ValueError):
        batch, count, fixed = pairs[0], 1, 1
    rowed = [
        name
        for name, array in batch[1].items()
        if array.shape[:1] == (fixed or count,) and alone[0][name].shape[:1] == (fixed or 1,)
    ]
    learned: dict[str, Any] = {"row_outputs": tuple(rowed), "fixed_rows": fixed}
    if others := [name for name in signature.outputs if name not in rowed]:
        return learned | {"why_unbatched": f"its output {others[0]!r} has no batch axis"}
    if facts.result_size_varies:
        return learned | {"why_unbatched": "the size of its outputs depends on the image"}
    rowed_signature = changed(signature, **learned)
    for index in range(count):
        in_batch = row_of(batch[1], rowed_signature, index)
        if how := difference(in_batch, row_of(alone[index], rowed_signature, 0)):
            return learned | {"why_unbatched": f"a batch changes its answers: {how}"}
    pairs.append(batch)
    why = f"its batch size is fixed at {fixed}" if fixed else None
    return learned | {"rowwise": True, "why_unbatched": why}
