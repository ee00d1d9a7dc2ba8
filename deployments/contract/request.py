"""The one request type behind every protocol, and the items that travel to model replicas."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.signature import Tensors
from deployments.contract.tensors import join_rows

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
    preview: bool = False
    """Add each image as the model received it."""
    others: dict[str, Any] = field(default_factory=dict)
    """Values for the inputs beside the image: one for all of the images, or a row for each."""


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
    preview: bool = False
    others: Tensors | None = None
    """One row of each input beside its image."""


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
    endpoint: Endpoint
    predictions: list[Prediction | TagserveError]
    from_images: bool
    rows: int
    seconds: dict[str, float]
    """Time per stage, of the slowest item."""
    batch_rows: int
    """The largest batch that any of the request's rows ran in."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.endpoint.warnings if self.from_images else ()

    def outputs(self) -> Tensors:
        """Of a raw request, with a row for each image. An array has no place for an image's error."""
        parts = []
        for index, each in enumerate(self.predictions):
            if isinstance(each, TagserveError):
                place = f"Image {index}: " if len(self.predictions) > 1 else ""
                raise TagserveError(each.code, place + each.message)
            parts.append(each["outputs"])
        if not self.from_images:
            return dict(parts[0])
        try:
            rows = [{name: array[None] for name, array in part.items()} for part in parts]
            return join_rows(rows, self.endpoint.signature.outputs)
        except ValueError:
            message = "These images' outputs differ in shape, so they fit no one array. Send one at a time."
            raise TagserveError("bad_request", message) from None
