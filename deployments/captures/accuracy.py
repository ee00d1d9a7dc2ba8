"""A version's accuracy in use, from the labelled part of the random sample."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from deployments.captures.records import Capture, as_label

_Z_95 = 1.96
_LEAST_COVERED = 0.9

Sampled = tuple[Capture, str | None]
"""An image, and the answer that it got."""


def live_accuracy(captures: Iterable[Capture], evicted_until: str) -> dict[tuple[int, str], dict[str, Any]]:
    """Returns the figures by version and digest."""
    samples: dict[tuple[int, str], dict[str, Sampled]] = defaultdict(dict)
    for capture in captures:
        for each in capture.sightings:
            if "sample" in each.reasons and not capture.is_discarded:
                samples[each.served.version, each.served.digest][capture.id] = capture, each.served.label
    return {
        key: {"sampled": len(sample)} | _estimate(sample.values(), evicted_until)
        for key, sample in samples.items()
        if any(answer is not None for _, answer in sample.values())  # boxes can't be judged by a label
    }


def _estimate(sample: Iterable[Sampled], evicted_until: str) -> dict[str, Any]:
    """Scores the images with each set of reasons apart, since mistakes are the likeliest to get a label."""
    sizes: Counter[frozenset[str]] = Counter()
    rights: dict[frozenset[str], list[bool]] = defaultdict(list)
    for capture, answer in sample:
        group = capture.reasons
        sizes[group] += capture.last_seen > evicted_until  # of older images, only the labelled are left
        if capture.label:
            rights[group].append(answer is not None and capture.label.label == as_label(answer))
    covered = sum(sizes[group] for group in rights)
    if (part := covered / max(1, sizes.total())) < _LEAST_COVERED:
        return dict.fromkeys(("accuracy", "interval", "photos"))
    weighed = [(sizes[group] / covered, each) for group, each in rights.items() if sizes[group]]
    accuracy = min(1, sum(weight * sum(each) / len(each) for weight, each in weighed))
    # The weights are only as certain as the number of images that they come from.
    low, high = _wilson(accuracy, min(covered, 1 / sum(weight**2 / len(each) for weight, each in weighed)))
    return {
        "accuracy": accuracy,
        "interval": [part * low, part * high + 1 - part],  # those left out may be all wrong, or all right
        "photos": sum(len(each) for _, each in weighed),
    }


def _wilson(accuracy: float, count: float) -> tuple[float, float]:
    spread = _Z_95**2 / count
    reach = math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4)
    low, high = ((accuracy + spread / 2 + side * reach) / (1 + spread) for side in (-1, 1))
    return max(0, low), min(1, high)
