"""Whether two predictions for one image say the same."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from deployments.contract.images import from_base64
from deployments.contract.request import Prediction
from deployments.evaluation.truth import plain

_LEAST_OVERLAP = 0.5
_SAME_PIXELS = 0.99
# As a fraction of the largest value.
_CLOSE = 0.05


def agree(one: Prediction, two: Prediction) -> bool:
    for key, are_same in _BY_KIND.items():
        if key in one and key in two:
            with suppress(LookupError, TypeError, ValueError, OSError, AttributeError):  # a hook's own keys
                return are_same(one[key], two[key]) and _same_later_answers(one, two)
    return _close(one, two)


def _same_later_answers(one: Prediction, two: Prediction) -> bool:
    """Whether two predictions of a pipeline agree on each model's answer that both hold."""
    ours, theirs = one.get("models", {}), two.get("models", {})
    return all(agree(ours[tag], theirs[tag]) for tag in ours.keys() & theirs.keys())


def _same_class(ours: list[Prediction], theirs: list[Prediction]) -> bool:
    one, two = (each[0]["label"] if each else "" for each in (ours, theirs))
    # `A` and `a` are two classes where one version has both.
    return one == two or (plain(one) == plain(two) and len(one) > 1)


def _same_boxes(ours: list[Prediction], theirs: list[Prediction]) -> bool:
    left = list(theirs)
    for box in ours:
        alike = (at for at, other in enumerate(left) if other.get("label") == box.get("label"))
        at = max(alike, key=lambda at: _overlap(box, left[at]), default=None)
        if at is None or _overlap(box, other := left.pop(at)) < _LEAST_OVERLAP:
            return False
        if not (
            _same_class(box.get("classes", []), other.get("classes", [])) and _same_later_answers(box, other)
        ):
            return False
    return not left


def _overlap(one: Prediction, two: Prediction) -> float:
    """Returns the intersection over union of two boxes."""
    width, height = (
        max(0, min(one[b], two[b]) - max(one[a], two[a])) for a, b in (("x1", "x2"), ("y1", "y2"))
    )
    either = sum((box["x2"] - box["x1"]) * (box["y2"] - box["y1"]) for box in (one, two)) - width * height
    return float(width * height / either) if either > 0 else 1.0


def _pixels(png: str) -> np.ndarray:
    return np.asarray(from_base64(png))


def _close(one: Any, two: Any) -> bool:
    if isinstance(one, dict) and isinstance(two, dict):
        if len(one) == len(two) == 1:  # each export may give a lone output another name
            return _close(*one.values(), *two.values())
        return one.keys() == two.keys() and all(_close(one[key], two[key]) for key in one)
    with suppress(ValueError):  # lists that make no array
        ours, theirs = np.asarray(one), np.asarray(two)
        if ours.shape != theirs.shape or "f" not in (ours.dtype.kind, theirs.dtype.kind):
            return bool(np.array_equal(ours, theirs))
        with suppress(TypeError):
            peak = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            return bool(np.allclose(ours, theirs, rtol=0, atol=_CLOSE * peak, equal_nan=True))
    return repr(one) == repr(two)


_BY_KIND: dict[str, Callable[[Any, Any], bool]] = {
    "classes": _same_class,
    "text": lambda one, two: bool(one == two),
    "boxes": _same_boxes,
    "mask": lambda one, two: bool(np.mean(_pixels(one) == _pixels(two)) >= _SAME_PIXELS),
    "image": lambda one, two: _close(_pixels(one).astype(np.float32), _pixels(two).astype(np.float32)),
}
