"""What the clients return."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Box:
    """A box, in the pixels of the upright original. Other fields are None where the model does not say."""

    x1: float
    y1: float
    x2: float
    y2: float
    score: float | None = None
    index: int | None = None
    label: str | None = None
    landmarks: list[list[float]] | None = field(default=None, hash=False)
    """[x, y] of each point."""
    corners: list[list[float]] | None = field(default=None, hash=False)
    """The corners of a box that may be tilted, clockwise from its top left."""
    text: str | None = None
    classes: list[ClassScore] = field(default_factory=list, hash=False)
    """The classes from a pipeline's step with `combine`."""
    models: Mapping[str, "Prediction"] = field(default_factory=dict, hash=False)
    """By tag, what a pipeline's models said of its crop."""
    error: TagserveError | None = field(default=None, compare=False)
    landmark_scores: list[float] | None = field(default=None, hash=False)
    """The chance that each point is visible."""
    mask: bytes | None = None
    """A PNG with 1 on the object and 0 around it. Its top left pixel lies at (int(x1), int(y1))."""


@dataclass(frozen=True)
class Prediction:
    """The answer for one image. Which parts are filled depends on the model's kind of output."""

    model: str
    version: int
    data: Mapping[str, Any]
    """The answer as the server sent it, which for a model with `postprocess` is what that returned."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    versions: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The version of each of a pipeline's models that ran, by tag."""
    digest: str = field(default="", compare=False)
    """A hash that differs between models whose files or settings do, even under one version number."""
    request_id: str = field(default="", compare=False)
    timing: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The milliseconds that the server spent on each stage of the request, and their `total`."""

    @property
    def models(self) -> dict[str, "Prediction"]:
        """By tag, what a pipeline's other models said of the whole image."""
        return {
            tag: Prediction(tag, self.versions[tag], each, versions=self.versions)
            for tag, each in (self.data.get("models", {}) if self.versions else {}).items()
            if tag in self.versions
        }

    @property
    def classes(self) -> list[ClassScore]:
        """The classes, best first."""
        return [
            ClassScore(each["index"], each["label"], each["score"]) for each in self.data.get("classes", ())
        ]

    @property
    def label(self) -> str | None:
        """The label of the best class."""
        return next((each.label for each in self.classes), None)

    @property
    def text(self) -> str | None:
        return self.data.get("text")

    @property
    def confidence(self) -> float | None:
        """The chance of the text's least certain character."""
        return self.data.get("confidence")

    @property
    def boxes(self) -> list[Box]:
        return [replace(self, data=each)._as_box() for each in self.data.get("boxes", ())]

    def _as_box(self) -> Box:
        given = {key: self.data[key] for key in Box.__dataclass_fields__.keys() & self.data.keys()}
        if self.versions:  # outside a pipeline, these keys may be anything that a `postprocess` wrote
            error = TagserveError(**given["error"]) if "error" in given else None
            given |= {"classes": self.classes, "models": self.models, "error": error}
        if given.pop("mask", None):
            with suppress(TypeError, ValueError):  # a `postprocess` may mean something else by it
                given["mask"] = self.mask
        return Box(**given)

    @property
    def mask(self) -> bytes | None:
        """A PNG whose pixel values are class numbers."""
        return base64.b64decode(self.data["mask"]) if "mask" in self.data else None

    @property
    def image(self) -> bytes | None:
        """The image that the model gave, as a PNG."""
        return base64.b64decode(self.data["image"]) if "image" in self.data else None

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The model's output arrays by name, without the batch axis."""
        return {name: _array(value) for name, value in self.data.get("outputs", {}).items()}


class Outputs(dict[str, np.ndarray]):
    """A model's output arrays by name, and the `version` that computed them."""

    def __init__(self, arrays: Mapping[str, np.ndarray], headers: Mapping[str, str]) -> None:
        super().__init__(arrays)
        self.version = int(headers["tagserve-version"])
        self.request_id, self.timing = _about_request(headers)


def _about_request(headers: Mapping[str, str]) -> tuple[str, dict[str, float]]:
    stages = re.findall(r"(\w+);dur=([\d.]+)", headers.get("server-timing", ""))
    return headers.get("x-request-id", ""), {name: float(value) for name, value in stages}


def read_predictions(reply: dict[str, Any], headers: Mapping[str, str]) -> list[Prediction | TagserveError]:
    warnings, versions = tuple(reply.get("warnings", ())), reply.get("versions", {})
    about = warnings, versions, headers.get("tagserve-digest", ""), *_about_request(headers)
    return [
        TagserveError(each["error"]["code"], each["error"]["message"])
        if "error" in each
        else Prediction(reply["model"], reply["version"], each, *about)
        for each in reply["predictions"]
    ]


def _array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype == object and all(isinstance(each, float | None) for each in array.flat):
        return array.astype(float)  # JSON has no NaN, so it came as null
    return array
