"""A version's accuracy in use, from the labelled part of the random sample."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, get_args

from deployments.captures.records import Capture, Labeller, as_label

_Z_95 = 1.96
_LEAST_COVERED = 0.9

Sampled = tuple[Capture, str | None]
"""An image, and the answer that it got."""


def live_accuracy(captures: Iterable[Capture]) -> dict[tuple[int, str], dict[str, Any]]:
    """Returns the figures by version and digest. A pipeline has no digest, so its revision stands in.

    Callers' labels get a figure of their own, since callers may report only the mistakes.
    """
    samples: dict[tuple[int, str], dict[str, Sampled]] = defaultdict(dict)
    for capture in captures:
        for each in capture.sightings:
            if "sample" in each.reasons and not capture.is_discarded:
                answer = each.served
                samples[answer.version, answer.digest or answer.revision][capture.id] = capture, answer.label
    return {
        key: {"sampled": len(sample)} | {by: _estimate(sample.values(), by) for by in get_args(Labeller)}
        for key, sample in samples.items()
        if any(answer is not None for _, answer in sample.values())  # boxes can't be judged by a label
    }


def _estimate(sample: Iterable[Sampled], by: Labeller) -> dict[str, Any] | None:
    """Weighs hard and easy images by their parts of the sample, since people label the hard ones first."""
    strata: dict[bool, list[bool | None]] = {True: [], False: []}
    for capture, answer in sample:
        is_hard = any(each.reasons != ("sample",) for each in capture.sightings)
        label = capture.label if capture.label and capture.label.by == by else None
        strata[is_hard].append((answer is not None and label.label == as_label(answer)) if label else None)
    judged = [(len(each), [right for right in each if right is not None]) for each in strata.values()]
    covered = sum(size for size, rights in judged if rights)
    part = covered / sum(size for size, _ in judged)
    if part < _LEAST_COVERED:
        return None
    weighed = [(size / covered, rights) for size, rights in judged if rights]
    accuracy = min(1, sum(weight * sum(rights) / len(rights) for weight, rights in weighed))
    low, high = _wilson(accuracy, 1 / sum(weight**2 / len(rights) for weight, rights in weighed))
    return {
        "accuracy": accuracy,
        "interval": [part * low, part * high + 1 - part],  # those left out may be all wrong, or all right
        "photos": sum(len(rights) for _, rights in weighed),
    }


def _wilson(accuracy: float, count: float) -> tuple[float, float]:
    spread = _Z_95**2 / count
    reach = math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4)
    low, high = ((accuracy + spread / 2 + side * reach) / (1 + spread) for side in (-1, 1))
    return max(0, low), min(1, high)
