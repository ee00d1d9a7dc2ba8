"""Everything that preparing a model found out. The router and placement read nothing else."""

from typing import Any, Literal

from deployments.contract.settings import (
    Activation,
    BoxFormat,
    BoxLayout,
    BoxUnits,
    Color,
    Filter,
    Kind,
    LandmarkFormat,
    Layout,
    Resize,
    Scale,
    Step,
    Task,
)
from deployments.contract.signature import Frozen, Signature


class Recipe(Frozen):
    """How an image becomes a model's input."""

    input: str
    dtype: str = "float32"
    feed: Literal["pixels", "bytes", "base64", "hook", "steps"] = "pixels"
    """What the model is fed. With `bytes` and `base64` it decodes the image itself, with `hook` the
    user's `preprocess` makes the input, and `steps` marks a pipeline.
    """
    batch_axis: bool = True
    channel_axis: bool = True
    size: tuple[int | None, int | None] = (None, None)
    resize: Resize = "stretch"
    crop_fraction: float = 1.0
    crop_rounding: Literal["down", "nearest"] | None = None
    """How a crop's corner is rounded to a pixel of the resized picture. None crops the exact centre."""
    filter: Filter = "bilinear"
    color: Color = "rgb"
    scale: Scale = "0..1"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: Layout = "hwc"
    invert: bool = False
    background: str = "white"
    pad_color: str = "black"
    fast_decode: bool = False
    origin: str = "unknown"
    """Where the scale comes from."""
    confidence: Literal["known", "unknown"] = "known"
    """While it is unknown, the scale and colours only serve to probe the model, and no photo is answered."""
    evidence: str | None = None
    """What the code and the model's behaviour show."""
    side_multiple: int = 1
    """The number to whose multiples an open side of the image is rounded."""
    quantization: tuple[float, int] | None = None
    """(step, zero) for an integer input: a scaled pixel is fed as pixel / step + zero."""
    others: tuple[str, ...] = ()
    """Inputs that a caller sends beside each image."""
    fillers: tuple[str, ...] = ()
    """Inputs that only training needed, which are fed zeros."""

    @property
    def channels(self) -> int:
        return {"gray": 1, "rgba": 4}.get(self.color, 3)


class Readout(Frozen):
    """How a model's outputs become a prediction."""

    kind: Kind | Literal["hook"] = "raw"
    tensor: str = ""
    labels: dict[int, str] = {}
    activation: Activation = "none"
    """The activation that is still to be applied to the output."""
    any_scores: bool = False
    """Whether the settings ask for the scores as they are, even if they are no chances."""
    threshold: float | None = None
    alphabet: tuple[str, ...] = ()
    """One entry per class of a text model; the blank's is empty."""
    scores: str | None = None
    classes: str | None = None
    """The output that gives the class of each box, or of each of a classifier's sorted scores."""
    count: str | None = None
    box_format: BoxFormat = "yxyx"
    box_units: BoxUnits = "pixels"
    layout: BoxLayout | None = None
    task: Task = "detect"
    """What follows each box's classes in a YOLO layout."""
    class_count: int | None = None
    """How many class numbers there are, a background's included, if that is known."""
    prototypes: str | None = None
    """The output with the planes from which each box's mask is mixed."""
    nms: float | None = None
    has_background: bool = False
    """Whether class 0 of the boxes' scores means that there is nothing there."""
    landmarks: str | None = None
    landmark_format: LandmarkFormat = "xyxy"
    landmark_units: BoxUnits | None = None
    """None where they are the boxes'."""
    channels_first: bool = False
    scale: Scale = "0..1"
    inferred: bool = False
    """Whether the kind was inferred from the outputs' shapes, not the settings or the last activation."""


class Endpoint(Frozen):
    """A signature with what turns images into its inputs and its outputs into predictions."""

    signature: Signature
    recipe: Recipe | None = None
    readout: Readout = Readout()
    probe_size: tuple[int, int] = (224, 224)
    """The height and width of an image that is known to work."""
    warnings: tuple[str, ...] = ()
    """Warnings that go with every answer to an image."""
    candidates: tuple[dict[str, Any], ...] = ()
    """For an unknown recipe, the `image` settings that may be right."""
    question: str | None = None
    """What images get in place of an answer. It names the model's files, so no snapshot holds it."""


class Peak(Frozen):
    """The most of a card's memory that a model holds, less its CUDA context."""

    fixed_bytes: int
    row_bytes: int


class Manifest(Frozen):
    format: str
    saved_by: str | None
    endpoints: dict[str, Endpoint]
    default_signature: str
    digest: str = ""
    """A hash of the model's files, of the settings that shape its answers, and of what its hints decided."""
    opened_by: str = ""
    """The name of the `ModelFormat` that opens the snapshot's model files."""
    reference_engine: str = ""
    """The engine whose answers count as the model's own."""
    stateful: bool = False
    quantized: bool = False
    why_unverifiable: str | None = None
    """Why probes can't show that another engine gives the reference engine's answers, if they can't."""
    weight_bytes: int = 0
    activation_bytes: int = 0
    """An estimate of the working memory that one row needs."""
    module: str | None = None
    """The user's Python file in the snapshot, when it has `preprocess` or `postprocess`."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Warnings about what was assumed or ignored. They go in the model's description, not its answers."""
    steps: tuple[Step, ...] = ()
    """A pipeline's steps; empty for a model."""

    @property
    def default(self) -> Endpoint:
        return self.endpoints[self.default_signature]

    @property
    def answers_photos(self) -> bool:
        """Whether an image alone is enough for an answer."""
        return self.takes_photos and not (self.default.candidates or self.default.question)

    @property
    def takes_photos(self) -> bool:
        """Whether an image is its only input."""
        return self.default.recipe is not None and not self.default.recipe.others

    @property
    def tf_serving_default(self) -> str:
        """The signature that TensorFlow Serving runs for a request that names none."""
        return "serving_default" if "serving_default" in self.endpoints else self.default_signature
