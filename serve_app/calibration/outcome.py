"""What a calibration has found so far."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deployments.contract.findings import Finding
from deployments.contract.manifest import Recipe
from deployments.prepare.scaling.options import RecipeCandidate, applied, are_alike, distinct
from serve_app.calibration.ruling import RecipeScore


@dataclass
class Calibration:
    recipe: Recipe
    """What the candidates are applied to."""
    findings: list[Finding]
    left: list[RecipeCandidate]
    origin: str | None
    """What has settled on the only candidate that is left, or None if nothing has."""
    evidence: str
    resizing: dict[str, Any] = field(default_factory=dict)
    output: dict[str, Any] = field(default_factory=dict)
    """The `output` settings that are known."""
    unnamed_classes: int = 0
    """How many classes it has, or would have as a classifier, while they have no names."""
    photos: list[Path] = field(default_factory=list)
    scores: list[RecipeScore] = field(default_factory=list)
    filters: list[RecipeScore] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def lacks_only_color(self) -> bool:
        return len(distinct(self.left)) == 1 < len(self.left)

    def are_same(self, a: RecipeCandidate, b: RecipeCandidate) -> bool:
        ours, theirs = applied(a, self.recipe), applied(b, self.recipe)
        return are_alike(a, b) and (ours.color, ours.invert) == (theirs.color, theirs.invert)
