"""Scores as ranked classes."""

from typing import Any, TypeVar

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout
from deployments.contract.signature import Tensors

Numbers = TypeVar("Numbers", bound=np.ndarray | np.generic)


def activate(values: np.ndarray, activation: str) -> np.ndarray:
    values = values.astype(np.float32, copy=False)
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -values)))
    if activation == "softmax":
        powers = np.exp(values - values.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
    return values


def finite(values: Numbers) -> Numbers:
    """Returns the values if all are finite, or raises: an answer read from NaN would look like any other."""
    if not np.isfinite(values).all():
        message = "The model's output holds NaN or infinity for this input. See it with raw=true."
        raise TagserveError("model_error", message)
    return values


def class_scores(outputs: Tensors, readout: Readout) -> np.ndarray:
    """Returns the score of each class, from one row of a classifier's outputs."""
    scores = activate(outputs[readout.tensor].reshape(-1), readout.activation)
    return in_class_order(scores, outputs[readout.classes], readout.labels) if readout.classes else scores


def in_class_order(scores: np.ndarray, classes: np.ndarray, labels: dict[int, str]) -> np.ndarray:
    """Sorts scores by class number. `classes` has the label or the number of each score's class."""
    numbers = classes.reshape(-1)
    if classes.dtype == object:
        names = [each.decode(errors="replace") for each in numbers]
        known = {label: number for number, label in labels.items()}
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"it names {unknown[0]!r}, which is not in `output.labels`")
        numbers = np.array([known[name] for name in names])
    order = np.argsort(numbers)
    if not np.array_equal(numbers[order], np.arange(len(scores))):
        raise ValueError(f"it does not have each of the classes 0 to {len(scores) - 1} once")
    return np.asarray(scores[order])


def shortest(value: np.floating[Any]) -> float:
    """Returns the float that prints as 0.2, where float32's own conversion prints 0.20000000298."""
    return float(str(value))


def _best_first(scores: np.ndarray, count: int) -> np.ndarray:
    """Ranks at least the best `count` classes, ties in class order. Sorting them all would take longer."""
    cut = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    leaders = np.flatnonzero(scores >= cut)
    return leaders[np.argsort(-scores[leaders], kind="stable")]


def read_classes(scores: np.ndarray, readout: Readout, top_k: int) -> list[dict[str, Any]]:
    if len(finite(scores)) == 1:
        # One sigmoid is the chance of class 1, and the threshold says when that class leads.
        cut = 0.5 if readout.threshold is None else readout.threshold
        order = [1, 0] if scores[0] > cut else [0, 1]
        scores = np.array([1 - scores[0], scores[0]], np.float32)
    else:
        ranked = _best_first(scores, top_k)
        if readout.threshold is not None:
            ranked = ranked[scores[ranked] >= readout.threshold]
        order = ranked[:top_k].tolist()
    labels = readout.labels
    return [
        {"index": index, "label": labels.get(index, str(index)), "score": shortest(scores[index])}
        for index in order[:top_k]
    ]
