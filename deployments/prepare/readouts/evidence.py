"""What probing showed of a signature's outputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Recipe
from deployments.contract.settings import Activation, Kind, OutputSettings
from deployments.contract.signature import Tensors
from deployments.prepare.formats.base import LastStep

_NO_SCORES = re.compile(r"(?i)(?<![a-z])(b?box(es)?|(embedding|landmark|keypoint|coord)s?)(?![a-z])")
_SCORES = re.compile(r"(?i)logit|prob|score|class")


@dataclass(frozen=True)
class Evidence:
    row: Tensors
    """The outputs for one input, without their batch axis."""
    last_steps: dict[str, LastStep | None]
    recipe: Recipe | None
    size: tuple[int, int]
    """The height and width of the image that gave the row."""
    classes_skip_background: bool = False
    ctc_classes: int | None = None
    """The number of classes, blank included, where the graph decodes CTC itself."""

    def activation(self, name: str) -> Activation:
        """The one that the model has already applied."""
        values, step = self.row[name], self.last_steps[name]
        if step in ("softmax", "sigmoid"):
            return step
        by_hand = step == "division" and values.size > 1 and values.min() >= 0
        return "softmax" if by_hand and np.allclose(values.sum(axis=-1), 1, atol=1e-4) else "none"

    def why_no_scores(self, name: str) -> str | None:
        """What shows that a vector holds neither the chances of classes nor their logits."""
        values, step = self.row[name], self.last_steps[name]
        if step == "softmax":
            return None
        if _NO_SCORES.search(name) and not _SCORES.search(name):
            return f"it is named {name!r}"
        if step in ("relu", "tanh"):
            return f"it ends in a {step}"
        is_unit = np.count_nonzero(values) > 1 and abs(np.linalg.norm(values) - 1) < 1e-5
        return (
            "it has unit length, as an embedding does"
            if is_unit and self.activation(name) == "none"
            else None
        )


def is_vector(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and values.size == max(values.shape, default=1)


def first_is_channels(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] < min(shape[1:])


def pick(evidence: Evidence, settings: OutputSettings, kind: Kind, *tests: Callable[[str], bool]) -> str:
    """The output that passes the first test; the later tests only break ties."""
    names = [name for name in ([settings.tensor] if settings.tensor else evidence.row) if tests[0](name)]
    for test in tests[1:]:
        names = [name for name in names if test(name)] or names
    if len(names) == 1:
        return names[0]
    found = listing(f"{name!r} {list(values.shape)}" for name, values in evidence.row.items())
    if names:
        raise LoadError(f"Several outputs could hold the {kind}: {found}. Set `output.tensor`.")
    raise LoadError(f"No output has the shape of {kind}: {found}. Correct `output.kind` or `tensor`.")
