"""Matches labels with the numbers that a model gives its classes."""

import re
from dataclasses import dataclass
from typing import Literal

Labels = dict[int, str]

_BACKGROUND = re.compile(r"(?i)_*(background|bg|unlabell?ed|n/a)_*|\?\?\?")


@dataclass(frozen=True)
class Classes:
    """What is known of a model's class numbers."""

    count: int | None = None
    """How many there are, a background's included."""
    highest: int = 0
    """The highest that the probes gave."""
    zero: Literal["class", "background", "either"] = "class"
    """What the number 0 stands for. The Object Detection API's SavedModels never give it."""
    has_gaps: bool = False
    """Whether a number may go unnamed, as ten of COCO's ninety do."""


def is_background(label: str) -> bool:
    return bool(_BACKGROUND.fullmatch(label))


def renumbered(labels: Labels, classes: Classes) -> Labels:
    """Gives labels the model's own numbers, where one of them counts from 0 and the other from 1."""
    if not labels:
        return labels
    starts_at_0, last = 0 in labels and not is_background(labels[0]), max(labels)
    if starts_at_0 and classes.zero == "background" and classes.count in (None, last + 2):
        return {number + 1: label for number, label in labels.items()}
    if not starts_at_0 and classes.zero != "background" and classes.count == last:
        return {number - 1: label for number, label in labels.items() if number}
    return labels


def why_unfit(labels: Labels, classes: Classes) -> str | None:
    """Returns why the labels don't name the model's classes, as the rest of a sentence about them."""
    if not labels:
        return None
    first, last = min(labels), max(labels)
    is_whole = (first == 0 or classes.zero != "class") and (classes.has_gaps or len(labels) == last + 1)
    if is_whole and (last + 1 == classes.count if classes.count else last >= classes.highest):
        return None
    has = f"has {len(labels)} labels (from {labels[first]!r} to {labels[last]!r})"
    has += f", numbered {first} to {last}" if len(labels) != last + 1 - (classes.zero == "background") else ""
    advice = "Give one per class, in the model's order."
    if classes.count is None:
        return f"{has}, but the model gives class numbers up to {classes.highest}. {advice}"
    count = classes.count - (classes.zero == "background")
    hint = " Some models have a background class first." if len(labels) + 1 == classes.count == count else ""
    return f"{has}, but the model has {count} classes. {advice}{hint}"
