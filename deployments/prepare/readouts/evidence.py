"""What probing showed of a signature's outputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Recipe
from deployments.contract.settings import Activation, Kind, OutputSettings
from deployments.contract.signature import Tensors
from deployments.prepare.formats.base import LastOp
from deployments.prepare.metadata.stated import Stated

_NO_SCORES = re.compile(r"(?i)(?<![a-z])(b?box(es)?|(embedding|landmark|keypoint|coord)s?)(?![a-z])")
_SCORES = re.compile(r"(?i)logit|prob|score|class")
# Operations, named as `ModelFacts.head_ops` gives them.
_BOUNDING = {
    "softmax",
    "sigmoid",
    "logistic",
    "hardsigmoid",
    "tanh",
    "exp",
    "relu6",
    "relu0to1",
    "clip",
    "clipbyvalue",
    "minimum",
}
_SORTING = {"topk", "topkv2"}
_PICKING_ONE = {"max", "reducemax", "argmax"}
_LOOPS = {"while", "statelesswhile", "exit", "loop", "scan"}  # which may hide any of those


class Misreading(LoadError):
    """The outputs are not what a readout takes them for. The message lacks the next step."""

    def __init__(self, reading: str, why: object) -> None:
        super().__init__(f"The model's outputs can't be read as `{reading}`: {why}.")


@dataclass(frozen=True)
class OutputSample:
    rows: list[Tensors]
    """The outputs for each probe and sample photo, without their batch axis."""
    last_ops: dict[str, LastOp | None]
    head_ops: dict[str, set[str]]
    recipe: Recipe | None
    size: tuple[int, int]
    """The height and width of the image that gave the first row."""
    stated: Stated = field(default_factory=Stated)
    detected_classes: int | None = None
    ctc_classes: int | None = None
    """The number of classes, blank included, where the graph decodes CTC itself."""

    @property
    def row(self) -> Tensors:
        return self.rows[0]

    def samples(self, name: str) -> list[np.ndarray]:
        """Returns an output's values for each input, unless they are empty or hold NaN."""
        found = (row[name] for row in self.rows)
        return [each for each in found if each.size and each.dtype != object and not np.isnan(each).any()]

    def activation(self, name: str) -> Activation:
        """Returns the activation that the model has applied. Whatever adds up to 1 counts as a softmax."""
        if (op := self.last_ops[name]) in ("softmax", "sigmoid"):
            return op
        samples = self.samples(name)
        return "softmax" if samples and all(map(_add_up_to_one, samples)) else "none"

    def still_to_apply(self, name: str, stated: Activation | None, usual: Activation) -> Activation:
        """Returns the activation that an output still needs. A second one would flatten every score."""
        if (done := self.activation(name)) != "none" and stated not in (None, "none", done):
            why = f"{name!r} has been through a {done} already"
            raise LoadError(f"The setting output.activation can't be applied, because {why}. Remove it.")
        if done != "none" or self.row[name].dtype.kind != "f":
            return "none"
        samples = self.samples(name)
        if samples and self.head_ops[name] & _BOUNDING and all(each.min() >= 0 for each in samples):
            if (most := max(each.max() for each in samples)) <= 1 + 1e-3:  # as the mean of two sigmoids
                return "none"
            if not stated and usual != "none":
                raise LoadError(
                    f"{name!r} has been through an activation, but reaches {most:.3g}, so it holds no "
                    "chances. Set `output: {activation: none}` to keep its values, or "
                    f"`output: {{activation: {usual}}}` if they are logits."
                )
        return stated or usual

    def is_ranked(self, name: str) -> bool:
        """Whether a vector's scores are sorted by size, so that a position is not a class number."""
        ops, values = self.head_ops[name], self.row[name]
        if not is_vector(values):
            return False
        steps = np.concatenate([[], *(np.diff(each.ravel()) for each in self.samples(name))])
        if (steps > 0).any() and (steps < 0).any():
            return False
        if not self.classes_beside(name):  # a mean of the best few places in a picture is no ranking
            return bool(ops & _SORTING) and values.size > 1 and not ops & {"mean", "reducemean"}
        if values.size == 1:
            return bool(ops & (_SORTING | _PICKING_ONE)) and self.last_ops[name] != "sigmoid"
        return bool(ops & (_SORTING | _LOOPS))

    def classes_beside(self, name: str) -> list[str]:
        """Returns the outputs that have a name or a whole number for each of a vector's values."""

        def holds_classes(other: str) -> bool:
            if other == name or self.row[other].size != self.row[name].size:
                return False
            return all(np.array_equal(each, np.floor(each)) for each in self.samples(other))

        return list(filter(holds_classes, self.row))

    def why_no_scores(self, name: str) -> str | None:
        """Returns why a vector holds neither the chances of classes nor their logits, or None if it may."""
        values, op = self.row[name], self.last_ops[name]
        if self.is_ranked(name) and not self.classes_beside(name):
            return "it is sorted, and no output says which class each score is for"
        if op == "softmax":
            return None
        if _NO_SCORES.search(name) and not _SCORES.search(name):
            return f"it is named {name!r}"
        if op in ("relu", "tanh"):
            return f"it ends in a {op}"
        is_unit = np.count_nonzero(values) > 1 and abs(np.linalg.norm(values) - 1) < 1e-5
        return (
            "it has unit length, as an embedding does"
            if is_unit and self.activation(name) == "none"
            else None
        )


def _add_up_to_one(values: np.ndarray) -> bool:
    if values.dtype.kind != "f" or values.size < 2 or values.min() < 0:
        return False
    return np.allclose(values.squeeze().sum(axis=-1, dtype=float), 1, atol=1e-4)


def is_vector(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and values.size == max(values.shape, default=1)


def first_is_channels(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] < min(shape[1:])


def pick(evidence: OutputSample, settings: OutputSettings, kind: Kind, *tests: Callable[[str], bool]) -> str:
    """Returns the output that passes the first test, or raises. The later tests only break ties."""
    names = [name for name in ([settings.tensor] if settings.tensor else evidence.row) if tests[0](name)]
    for test in tests[1:]:
        names = [name for name in names if test(name)] or names
    if len(names) == 1:
        return names[0]
    found = listing(f"{name!r} {list(values.shape)}" for name, values in evidence.row.items())
    if names:
        raise LoadError(f"Several outputs could hold the {kind}: {found}. Set `output.tensor`.")
    raise Misreading(kind, f"none of {found} has that shape")
