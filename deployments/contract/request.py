"""The one request type behind every protocol, and the items that travel to model replicas."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.signature import Tensors
from deployments.contract.tensors import join_rows

Image = bytes | np.ndarray
"""An encoded file, or uint8 pixels."""
Box = dict[str, Any]
Prediction = dict[str, Any]
PredictionOrError = Prediction | TagserveError
Preview = bool | Literal["all"]

Best = tuple[str, float]
"""A row's best class and its score. The label is empty when there is none."""

DEFAULT_TOP_K = 5
MOST_BEST = 256


@dataclass(slots=True)
class Request:
    """Images to preprocess, or tensors to feed untouched."""

    tag: str
    images: list[Image | TagserveError] = field(default_factory=list)
    """The images, with an error in place of any that could not be read from the request."""
    tensors: Tensors | None = None
    """The tensors by input name. The name "" stands for the model's only input."""
    version: int | None = None
    version_label: str | None = None
    signature: str | None = None
    top_k: int = DEFAULT_TOP_K
    raw: bool = False
    """Whether to answer with the outputs themselves, whatever the model's kind of output."""
    timeout: float | None = None
    preview: Preview = False
    """Whether to add each image as the model received it. `all` adds the original too."""
    extra_inputs: dict[str, Any] = field(default_factory=dict)
    """Values for the inputs beside the image: one for all of the images, or a row for each."""
    as_json: bool = False
    """Whether its reply's arrays will be written as JSON, which takes more memory."""
    versions: dict[str, int] = field(default_factory=dict)
    """For a pipeline that is a step of another: the version of each model, as already chosen."""
    is_live_step: bool = False
    """Whether it is a step of a live request, and its version was chosen by the split."""
    may_be_kept: bool = False
    """Whether its tag's `capture` looks at it. A shadow's copy inherits this."""

    @property
    def is_live(self) -> bool:
        """Whether it is ordinary traffic, which leaves the choice of version to the split."""
        return self.is_live_step or (self.version is None and self.version_label is None)


@dataclass(slots=True)
class Pinned:
    """What the router has chosen for a request to a pipeline."""

    versions: dict[str, int]
    """The version of each model in the pipeline's steps, by tag."""
    table_number: int
    request_id: str
    is_live: bool = False


@dataclass(slots=True)
class Item:
    """One image, or some rows of tensors: the unit that is queued, retried and answered."""

    signature: str
    payload: Image | Tensors
    top_k: int
    raw: bool
    rows: int
    size: int
    """The payload's size in bytes."""
    seconds_left: float = math.inf
    """The time left to its deadline when it is sent. It is a duration, because nodes' clocks differ."""
    preview: Preview = False
    extra_inputs: Tensors | None = None
    """One row of each input beside its image."""
    threshold: float | None = None
    may_be_kept: bool = False
    pinned: Pinned | None = None
    reply_size: int = 0
    """The memory that its part of the reply is expected to take."""
    allowance: float = math.inf
    """The memory that a replica may give to such items without asking."""
    granted: float = 0
    """The memory that is set aside for this item, after its replica has sent a `MemoryRequest`."""


@dataclass(slots=True)
class MemoryRequest:
    """A replica's reply to an item that it may not run until memory is set aside."""

    size: float
    least: float
    """The memory that running it one row at a time needs."""
    what: str
    """A description of the input, worded as the subject of a sentence."""


class Retired:
    """A pipeline's reply when a version pinned for the item has gone, so the request is routed again."""


@dataclass(slots=True)
class ItemResult:
    """What a replica made of one item."""

    predictions: list[Prediction]
    """One prediction for each row. A raw tensor item has one for all of its rows."""
    decode_seconds: float
    engine_seconds: float
    batch_rows: int
    best: Sequence[Best] = ()
    """A classifier's best class for each of the first `MOST_BEST` rows, even for a raw item."""
    rechecked: int = 0
    """The rows, of any item, that the replica has rechecked since its last result."""
    out_of_memory: int = 0
    """Likewise, the calls that ran out of memory."""
    own_answers: Sequence[Prediction] = ()
    """For an item that may be kept, each row's usual prediction, if the caller asked for another form."""
    versions: Mapping[str, int] | None = None
    """For a pipeline, the version of each model that ran."""
    steps: Sequence[tuple[str, float]] = ()
    """For a pipeline, each step in words, with its seconds. Together they are `engine_seconds`."""


Outcome = ItemResult | TagserveError


class Answered(NamedTuple):
    """One image of a request, and what the model made of it."""

    image: Image
    is_tensor: bool
    """Whether `image` is a row of the model's input, as the caller prepared it."""
    prediction: PredictionOrError


@dataclass(slots=True)
class Result:
    tag: str
    version: int
    signature: str
    endpoint: Endpoint
    predictions: list[PredictionOrError]
    from_images: bool
    rows: int
    seconds: dict[str, float]
    """Time per stage, of the slowest item."""
    batch_rows: int
    """The largest batch that any of the request's rows ran in."""
    size: int = 0
    """The memory that its reply takes."""
    versions: dict[str, int] = field(default_factory=dict)
    """The version of each of a pipeline's models that ran, by tag."""
    steps: Sequence[tuple[str, float]] = ()
    """Each of a pipeline's steps with its seconds, for the slowest image."""
    best: Sequence[Best] = ()
    """A classifier's best class for each of the first `MOST_BEST` rows that it answered."""
    out_of_memory: int = 0
    rechecked: int = 0
    digest: str = ""
    revision: str = ""
    is_live: bool = False
    answered: Sequence[Answered] = ()
    """Filled only for a request that may be kept."""

    @property
    def about(self) -> dict[str, Any]:
        """The fields that a reply has beside its predictions."""
        warnings = list(self.endpoint.warnings) if self.from_images else []
        optional = {"versions": self.versions, "warnings": warnings}
        return {"model": self.tag, "version": self.version} | {
            key: each for key, each in optional.items() if each
        }

    def outputs(self) -> Tensors:
        """Returns a raw request's outputs, with a row for each image. Raises if any image failed."""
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
