"""Decides which of a quick form's answers are close calls, and estimates what the others lose."""

import math
from dataclasses import dataclass

import numpy as np

from deployments.contract.manifest import Readout
from deployments.engines.base import Unsuitable

PROMISE = 0.995
"""The part of the photos that keep float32's top class."""
# A quarter of what the promise allows. With half, one set of 100 test photos in five would break it.
_MISSED = (1 - PROMISE) / 4
LEAST_VIEWS = 400


@dataclass(frozen=True)
class Margins:
    values: tuple[float, ...]
    """For each quick form, the gap below which a row goes on to the next form."""
    agreement: float
    reached: tuple[float, ...]
    """The part of the photos that each form runs, with float32 last."""


def against_exact(quick: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Compares log scores. Gives each row's gap, the error in it, and whether its top class changed."""
    if not np.isfinite([quick, exact]).all():
        raise Unsuitable("some of its scores are not numbers")
    best_two, own = np.argsort(-quick, axis=1, kind="stable")[:, :2], gaps(quick)
    errors = abs(own + np.diff(np.take_along_axis(exact, best_two, axis=1))[:, 0])
    return np.column_stack([own, errors, best_two[:, 0] != exact.argmax(axis=1)])


def choose_margins(forms: list[np.ndarray], photos: np.ndarray) -> Margins:
    """Takes `against_exact` for each quick form in order, and the photo that each row is a view of.

    The agreement judges each photo by the margins that the other photos give. Its own views are
    left out together, since they are alike. Its first view is the photo itself.
    """
    numbers, originals, positions = np.unique(photos, return_index=True, return_inverse=True)
    for missed in (_MISSED, 0):
        without = np.array([_margins([each[photos != at] for each in forms], missed) for at in numbers])
        agreement = 1 - float(_follow(forms, without[positions].T)[0].mean())
        if agreement >= PROMISE:
            break
    values = _margins(forms, missed)
    reached = _follow([each[originals] for each in forms], np.array(values))[1]
    return Margins(values, agreement, reached)


def _margins(forms: list[np.ndarray], missed: float) -> tuple[float, ...]:
    """Only the first form may miss any, since it costs the most rechecks not to."""
    return tuple(_margin(each, 0 if at else int(missed * len(each))) for at, each in enumerate(forms))


def _margin(form: np.ndarray, misses: int) -> float:
    own, errors, changed = form.T
    widest = np.sort(own[changed > 0])[::-1]
    # Easy photos may show no change at all, though a gap below the usual error proves nothing.
    usual = np.median(errors[own <= np.median(own)])
    return float(np.nextafter(widest[misses:].max(initial=usual), math.inf))


def _follow(forms: list[np.ndarray], margins: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
    """Returns which rows end with a changed class, and the part of the rows that each form runs."""
    is_open, is_missed, reached = np.ones(len(forms[0]), bool), np.zeros(len(forms[0]), bool), [1.0]
    for (own, _, changed), margin in zip((each.T for each in forms), margins, strict=True):
        is_missed |= is_open & (own >= margin) & (changed > 0)
        is_open &= own < margin
        reached.append(float(is_open.mean()))
    return is_missed, tuple(reached)


def log_scores(outputs: np.ndarray, readout: Readout) -> np.ndarray:
    """Returns log scores, up to a constant per row. One sigmoid makes two classes, tied at its threshold."""
    values = outputs.reshape(len(outputs), -1).astype(np.float64)
    if readout.activation == "softmax":
        return values
    chances = np.exp(-np.logaddexp(0, -values)) if readout.activation == "sigmoid" else values
    if values.shape[1] == 1:
        cut = 0.5 if readout.threshold is None else readout.threshold
        chances = np.hstack([(1 - chances) * cut, chances * (1 - cut)])
    return np.asarray(np.log(chances.clip(1e-30)))


def gaps(logarithms: np.ndarray) -> np.ndarray:
    """Returns the gap between each row's best two log scores; 0 for a row that has overflowed."""
    numbers = np.where(np.isfinite(logarithms).all(axis=1, keepdims=True), logarithms, 0)
    return np.asarray(np.diff(np.partition(numbers, -2, axis=1)[:, -2:])[:, 0])
