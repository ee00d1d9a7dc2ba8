"""What the gate has decided of a model. `deploy` stores it as JSON, so later releases must read it."""

import math
from typing import Annotated, Self

from pydantic import BaseModel, Field

from deployments.contract.settings import EvaluationSettings

FOLDER = ".verdicts"
"""Within a tag's folder. It is outside the versions' folders, so that no version can bring its own pass."""

_ROUNDING = 1e-9


class Verdict(BaseModel, frozen=True):
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    version: int
    """The version that held this model when it was judged."""
    passed: bool
    accuracy: float | None = None
    """None for a model that was serving before there was a gate."""
    photos: int = 0
    holdout: str | None = None
    """The digest of the gate's photos and their labels."""
    misfit: str | None = None
    """Why the photos' labels don't fit the model's classes, if they don't."""
    min_accuracy: float | None = None
    max_drop: float | None = None
    baseline_version: int | None = None
    baseline_accuracy: float | None = None

    def judged(self) -> Self:
        """Returns it with `passed` set from its figures."""
        return self.model_copy(update={"passed": not (self.misfit or self._shortfalls())})

    def stands(self, gate: EvaluationSettings, holdout: str | None) -> bool:
        """Says whether it is in force. Photos that have not been read, or can't be, lift no refusal."""
        same_photos = None in (holdout, self.holdout) or holdout == self.holdout
        same_bounds = (self.min_accuracy, self.max_drop) == (gate.min_accuracy, gate.max_drop)
        return self.passed or (same_photos and same_bounds)

    @property
    def summary(self) -> str:
        if self.accuracy is None:
            return "This model was serving before the gate was set, so it counts as passed."
        if self.misfit:
            return f"The gate stopped it. {self.misfit}"
        figures = f"{self.accuracy:.2%} on {self.photos:,} photos"
        if self.baseline_accuracy is not None:
            figures += f", against {self.baseline_accuracy:.2%} for version {self.baseline_version}"
            if self.baseline_version == self.version:
                figures += " before its files, settings or scale changed"
        if self.passed:
            return f"It passed the gate: its accuracy is {figures}."
        missed, lines = (" and ".join(each) for each in zip(*self._shortfalls().items(), strict=True))
        return (
            f"The gate stopped it: its accuracy is {figures}. That is {missed}. "
            f"Deploy a better model, or accept this one: under `evaluation`, set {lines}."
        )

    def _shortfalls(self) -> dict[str, str]:
        """Returns each bound that it misses, with the line that would let it pass."""
        accuracy, found = self.accuracy or 0, {}
        if self.min_accuracy is not None and accuracy < self.min_accuracy - _ROUNDING:
            line = f"`min_accuracy: {math.floor((accuracy + _ROUNDING / 2) * 1000) / 1000:g}`"
            found[f"below `min_accuracy` ({self.min_accuracy:.2%})"] = line
        drop = (self.baseline_accuracy or 0) - accuracy
        if self.max_drop is not None and drop > self.max_drop + _ROUNDING:
            line = f"`max_drop: {math.ceil((drop - _ROUNDING / 2) * 1000) / 1000:g}`"
            found[f"a drop of more than `max_drop` ({self.max_drop:.2%})"] = line
        return found
