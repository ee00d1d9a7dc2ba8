"""The one request type behind every protocol, and the items that travel to model replicas."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.signature import Tensors

Image = bytes | np.ndarray
"""An encoded file, or uint8 pixels."""
Prediction = dict[str, Any]

DEFAULT_TOP_K = 5


@dataclass(slots=True)
class Request:
    """Images to preprocess, or tensors to feed untouched."""

    tag: str
    images: list[Image | TagserveError] = field(default_factory=list)
    """An error stands for an image that could not be read from the request."""
    tensors: Tensors | None = None
    """The name "" stands for the model's only input."""
    version: int | None = None
    version_label: str | None = None
    signature: str | None = None
    top_k: int = DEFAULT_TOP_K
    raw: bool = False
    """Answer with the outputs themselves, whatever the model's kind of output."""
    timeout: float | None = None


@dataclass(slots=True)
class Item:
    """One image, or some rows of tensors: the unit that is queued, retried and answered."""

    signature: str
    payload: Image | Tensors
    top_k: int
    raw: bool
    rows: int
    size: int
    """Bytes."""
    seconds_left: float = math.inf
    """Until its deadline, when it is sent. Nodes' clocks differ, so this is no point in time."""


@dataclass(slots=True)
class Answer:
    """What a replica made of one item."""

    predictions: list[Prediction]
    """One per row; for a raw tensor item, one for all of its rows."""
    decode_seconds: float
    engine_seconds: float
    batch_rows: int


@dataclass(slots=True)
class Result:
    tag: str
    version: int
    signature: str
    predictions: list[Prediction | TagserveError]
    warnings: tuple[str, ...]
    seconds: dict[str, float]
    """Time per stage, of the slowest item."""
    batch_rows: int
    """The largest batch that any of the request's rows ran in."""

    @property
    def outputs(self) -> Tensors:
        """Of a raw tensor request."""
        whole = self.predictions[0]
        assert isinstance(whole, dict), "tensors fail as a whole"
        return dict(whole["outputs"])
