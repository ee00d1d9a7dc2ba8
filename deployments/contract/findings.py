"""What the author's code says of a model."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from deployments.contract.manifest import Recipe
from deployments.contract.settings import PlainScale
from deployments.contract.signature import Frozen

Topic = Literal["scale", "step", "color", "resize", "activation", "labels"]
"""What a finding is about. A `step` is something done to pixels that no setting stands for."""
Role = Literal["training", "application", "other"]

_PLACE = {"file", "cell", "line", "expression"}


class Finding(Frozen):
    topic: Topic
    role: Role
    """Whether the pixels go on to train a model, to be answered by one, or to neither as far as is seen."""
    settings: dict[str, Any] = {}
    """The `image` or `output` settings that it amounts to. Empty where the code does not show them."""
    size: tuple[int, int] | None = None
    channels: int | None = None
    file: str = ""
    cell: int | None = None
    line: int = 0
    expression: str = ""

    @property
    def place(self) -> str:
        parts = (self.file, self.cell and f"cell {self.cell}", self.line and f"line {self.line}")
        return ", ".join(str(each) for each in parts if each)

    @property
    def meaning(self) -> str:
        """What it says, as JSON without its place."""
        return self.model_dump_json(exclude=_PLACE)

    def is_about(self, recipe: Recipe) -> bool:
        """Whether its images would fit this input. If not, they are for another model."""
        sides = [side for side in recipe.size if side]
        fits = not self.size or len(sides) < 2 or sorted(self.size) == sorted(sides)
        return fits and (3 if self.topic == "color" else self.channels) in (None, recipe.channels)


class Hints(Frozen):
    """What bears on a model's answers besides its files and its settings."""

    findings: tuple[Finding, ...] = ()
    scale: PlainScale | None = None
    """The value of `--scale`."""

    def about(self, recipe: Recipe) -> list[Finding]:
        """Returns the findings that fit this input, each once."""
        found = (
            each.model_copy(update={"size": None, "channels": None})
            for each in self.findings
            if each.is_about(recipe)
        )
        return list({each.model_dump_json(): each for each in found}.values())

    def without_places(self) -> bytes:
        """Returns JSON that stays the same when code only moves, and no bytes if there are no hints."""
        if not (self.findings or self.scale):
            return b""
        said = {each.meaning for each in self.findings}
        return json.dumps({"findings": list(map(json.loads, sorted(said))), "scale": self.scale}).encode()


def said(findings: Iterable[Finding], topic: Topic, *roles: Role) -> list[dict[str, Any]]:
    """Returns the different things that code of these roles says on a topic."""
    found = (each.settings for each in findings if each.topic == topic and each.role in roles)
    return list({repr(each): each for each in found}.values())


def agreed(findings: Iterable[Finding], topic: Topic) -> dict[str, Any]:
    """Returns the settings that all training code agrees on, if there are any."""
    return found[0] if len(found := said(findings, topic, "training")) == 1 else {}
