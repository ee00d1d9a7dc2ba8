"""What a model's author has stated of it."""

from dataclasses import dataclass, field
from typing import Any

from deployments.contract.settings import Activation


@dataclass(frozen=True)
class Stated:
    image: dict[str, Any] = field(default_factory=dict)
    """Values for the `image` settings that the user leaves open."""
    output: dict[str, Any] = field(default_factory=dict)
    """The same for `output`."""
    activation: Activation | None = None
    """The activation that turns a classifier's logits into chances."""
    names: list[str] = field(default_factory=list)
    """The names of a YOLO model's classes, or of those that an ONNX file's map had."""
    is_yolo: bool = False
    """Whether its boxes are in one of YOLO's layouts."""

    def __or__(self, later: "Stated") -> "Stated":
        return Stated(
            self.image | later.image,
            self.output | later.output,
            later.activation or self.activation,
            later.names or self.names,
            later.is_yolo or self.is_yolo,
        )
