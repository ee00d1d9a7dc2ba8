"""Scores as ranked classes."""

from typing import Any, TypeVar

import numpy as np
import orjson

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
    """Ranks each row's best `count` classes, ties in class order. Sorting them all would take longer."""
    count = min(count, scores.shape[1])
    rows, classes = np.nonzero(scores >= np.partition(scores, -count)[:, -count, None])
    ranked = classes[np.lexsort((-scores[rows, classes], rows))]
    return np.asarray(ranked[np.searchsorted(rows, np.arange(len(scores)))[:, None] + np.arange(count)])


def read_classes(scores: np.ndarray, readout: Readout, top_k: int) -> list[list[dict[str, Any]]]:
    """Ranks the classes of each row of scores."""
    floor = -np.inf
    if finite(scores).shape[1] == 1:
        # One sigmoid is the chance of class 1, and the threshold says when that class leads.
        cut = 0.5 if readout.threshold is None else readout.threshold
        order = np.where(scores > cut, [1, 0], [0, 1])[:, :top_k]
        scores = np.hstack([1 - scores, scores])
    else:
        order = _best_first(scores, top_k)
        floor = floor if readout.threshold is None else readout.threshold
    best, labels = scores[np.arange(len(scores))[:, None], order], readout.labels
    # As `shortest` does, but for all at once.
    printed = orjson.loads(orjson.dumps(np.ascontiguousarray(best), option=orjson.OPT_SERIALIZE_NUMPY))
    counts = (best >= floor).sum(axis=1).tolist()
    return [
        [
            {"index": index, "label": labels[index] if index in labels else str(index), "score": score}
            for index, score in zip(indices[:count], row, strict=False)
        ]
        for indices, row, count in zip(order.tolist(), printed, counts, strict=True)
    ]
