"""Matches labels with the numbers that a model gives its classes."""

import re
from dataclasses import dataclass
from typing import Literal

Labels = dict[int, str]

_BACKGROUND = re.compile(r"(?i)_*(background|bg)_*|\?\?\?")
# These may also name a real class, so they count only where the model has no class 0 to name.
_PLACEHOLDER = re.compile(r"(?i)_*(unlabell?ed|n/a|none|nothing|void|ignore|unused|dummy)_*")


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

    @property
    def named(self) -> int | None:
        """How many of them need a label."""
        return self.count and self.count - (self.zero == "background")


def is_background(label: str) -> bool:
    return bool(_BACKGROUND.fullmatch(label))


def renumbered(labels: Labels, classes: Classes) -> Labels:
    """Gives labels the model's own numbers, where one of them counts from 0 and the other from 1."""
    first, last = labels.get(0), max(labels, default=0)
    is_class = first is not None and not is_background(first)
    is_surely_class = is_class and not _PLACEHOLDER.fullmatch(first or "")
    if classes.zero == "background":
        is_one_low = (is_class and classes.count == last + 2) if classes.count else is_surely_class
        return {number + 1: label for number, label in labels.items()} if is_one_low else labels
    if not is_surely_class and classes.count == last:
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
        span = "from 0" if first and classes.zero == "class" else f"up to {classes.highest}"
        return f"{has}, but the model gives class numbers {span}. {advice}"
    count = classes.named
    hint = " Some models have a background class first." if len(labels) + 1 == classes.count == count else ""
    return f"{has}, but the model has {count} classes. {advice}{hint}"
