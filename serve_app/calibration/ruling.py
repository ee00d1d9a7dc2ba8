"""Rules out recipes by how they do on labelled photos. No model, no I/O.

Only right answers count. A model is often surest of itself on pixels that are too large.
"""

from dataclasses import dataclass

import numpy as np

from deployments.prepare.scaling.options import RecipeCandidate

_STANDARD_ERRORS = 2.5
_LEAST_GAP = 0.1


@dataclass(frozen=True)
class RecipeScore:
    candidate: RecipeCandidate
    right: np.ndarray
    """For each photo, whether it got its own class."""

    @property
    def accuracy(self) -> float:
        return float(self.right.mean())


def standing(scores: list[RecipeScore]) -> list[RecipeCandidate]:
    """Returns the candidates that are not clearly worse than the best."""
    best = max(scores, key=lambda each: each.accuracy)

    def is_clearly_worse(score: RecipeScore) -> bool:
        lost, won = (best.right & ~score.right).sum(), (score.right & ~best.right).sum()
        return bool(lost - won >= max(_LEAST_GAP * len(best.right), _STANDARD_ERRORS * np.sqrt(lost + won)))

    return [each.candidate for each in scores if not is_clearly_worse(each)]
