"""Scores as ranked classes."""

from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout


def activate(values: np.ndarray, activation: str) -> np.ndarray:
    values = values.astype(np.float32, copy=False)
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -values)))
    if activation == "softmax":
        powers = np.exp(values - values.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
    return values


def shortest(value: np.floating[Any]) -> float:
    """The float that prints as 0.2, where float32's own conversion prints 0.20000000298."""
    return float(str(value))


def _best_first(scores: np.ndarray, count: int) -> np.ndarray:
    """At least the best `count`, with ties in the order of their classes. Sorting all would take longer."""
    cut = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    leaders = np.flatnonzero(scores >= cut)
    return leaders[np.argsort(-scores[leaders], kind="stable")]


def read_classes(values: np.ndarray, readout: Readout, top_k: int) -> list[dict[str, Any]]:
    scores = activate(values.reshape(-1), readout.activation)
    if not np.isfinite(scores).all():
        message = "The model's scores are NaN or infinite for this input. See them with raw=true."
        raise TagserveError("model_error", message)
    if len(scores) == 1:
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
