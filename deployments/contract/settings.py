"""What a model's settings file may say. Every setting is optional."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

Resize = Literal["stretch", "crop", "stretch-crop", "pad", "none"]
Filter = Literal[
    "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos",
    "opencv-nearest", "opencv-bilinear", "opencv-bicubic", "opencv-area", "opencv-lanczos",
    "tf-nearest", "tf-bilinear", "tf-bicubic", "tf-area", "tf-lanczos3", "tf-lanczos5",
    "tf-bilinear-antialias", "tf-bicubic-antialias", "tf1-bilinear",
]  # fmt: skip
Color = Literal["rgb", "bgr", "gray", "rgba"]
PlainScale = Literal["0..255", "0..1", "-1..1"]
Scale = Literal[PlainScale, "raw"]
Layout = Literal["hwc", "chw", "whc", "flat"]
Kind = Literal["classes", "text", "boxes", "mask", "image", "raw"]
Activation = Literal["softmax", "sigmoid", "none"]
BoxFormat = Literal["yxyx", "xyxy", "xywh", "cxcywh"]
BoxUnits = Literal["pixels", "fraction"]
BoxLayout = Literal["yolov5", "yolov8", "end2end", "db"]
Task = Literal["detect", "segment", "pose", "obb"]
LandmarkFormat = Literal["xyxy", "yxyx", "xxyy", "yyxx", "xyv"]
Precision = Literal["full", "reduced", "int8"]
RECHECKED = ("fast", "int8")
OF_THE_TAG = ("versions", "evaluation", "capture")
"""The settings that belong to no one version, so that changing them reloads nothing."""

MOST_CROPS = 1000
"""The most boxes that one step may crop from one image."""


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_size(value: Any) -> Any:
    sides = value if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2:
        raise ValueError("give the height and the width, as in [224, 224]")
    return [None if side in ("any", "null", "~") else side for side in sides]


def _as_constant(value: Any) -> Any:
    """Parses a graph's constant, which arrives as text, into a number or a bool where it can be one."""
    if isinstance(value, list):
        return [_as_constant(part) for part in value]
    if not isinstance(value, str):
        return value
    for parse in (int, float):
        try:
            return parse(value)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(value.lower(), value)


Positive = Annotated[int, Field(gt=0)]
Version = Annotated[int, Field(ge=0)]
Size = Annotated[tuple[Positive | None, Positive | None], BeforeValidator(_as_size)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Means = Annotated[list[float], BeforeValidator(_as_list)]
Deviations = Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ImageSettings(Section):
    preset: str | None = None
    input: str | None = None
    size: Size | None = None
    resize: Resize | None = None
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    filter: Filter | None = None
    color: Color | None = None
    scale: Scale | None = None
    mean: Means | None = None
    std: Deviations | None = None
    layout: Layout | None = None
    invert: bool | None = None
    background: str | None = None
    pad_color: str | None = None
    fast_decode: bool | None = None

    @property
    def states_scale(self) -> bool:
        return bool(self.preset or self.scale or self.mean or self.std)


class OutputSettings(Section):
    kind: Kind | None = None
    tensor: str | None = None
    labels: str | list[str] | dict[int, str] | None = None
    activation: Activation | None = None
    threshold: float | None = None
    alphabet: str | list[str] | None = None
    blank: int | None = None
    scores: str | None = None
    classes: str | None = None
    box_format: BoxFormat | None = None
    box_units: BoxUnits | None = None
    layout: BoxLayout | None = None
    task: Task | None = None
    nms: Annotated[float, Field(gt=0, le=1)] | None = None
    landmarks: str | None = None
    landmark_format: LandmarkFormat | None = None
    scale: PlainScale | None = None


class GraphSettings(Section):
    inputs: Names = []
    outputs: Names = []
    constants: dict[str, Annotated[Any, BeforeValidator(_as_constant)]] = {}


class BatchSettings(Section):
    max_size: Annotated[int, Field(gt=0, le=4096)] = 32
    wait_ms: Annotated[float, Field(ge=0, le=10_000)] = 0

    @property
    def is_set(self) -> bool:
        """Whether the user chose the size. If not, a crowded card may lower it."""
        return "max_size" in self.model_fields_set


class ReplicaSettings(Section):
    min: Annotated[int, Field(ge=0)] | None = None
    max: Positive | None = None
    target_rows: Positive | None = None
    idle_seconds: Annotated[float, Field(gt=0)] = 300

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


def _as_serve(value: Any) -> Any:
    if isinstance(value, dict) and list(value) == ["latest"]:
        value = f"latest {value['latest']}"
    words = value.split() if isinstance(value, str) else []
    counted = len(words) == 2 and words[0] == "latest" and words[1].isdecimal() and int(words[1])
    if words in (["latest"], ["all"]) or counted:
        return " ".join(words)
    versions = _as_list(value)
    if versions and all(str(version).isdecimal() for version in versions):
        return [int(version) for version in versions]
    raise ValueError("write latest, latest 2, all, or a list of versions such as [1, 3]")


class VersionSettings(Section):
    serve: Annotated[str | list[int], BeforeValidator(_as_serve)] = "latest"
    labels: dict[str, Version] = {}
    traffic: dict[Version, Annotated[float, Field(ge=0)]] = {}
    shadow: Version | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"serve": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _some_traffic(self) -> Self:
        if self.traffic and not any(self.traffic.values()):
            raise ValueError("traffic needs at least one weight above 0")
        if self.shadow is not None and self.traffic.get(self.shadow):
            raise ValueError(f"version {self.shadow} can't both take traffic and be the shadow. Remove one")
        return self


class EvaluationSettings(Section):
    photos: str
    labels: str | None = None
    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    max_drop: Annotated[float, Field(ge=0, le=1)] | None = None

    @model_validator(mode="after")
    def _some_bound(self) -> Self:
        if self.min_accuracy is None and self.max_drop is None:
            raise ValueError("give min_accuracy, max_drop or both, as in `min_accuracy: 0.9`")
        return self


class CaptureSettings(Section):
    to: str
    below: Annotated[float, Field(gt=0, le=1)] | None = None
    sample: Annotated[float, Field(ge=0, le=1)] = 0
    disagreements: bool = False
    max_mb: Annotated[float, Field(gt=0)] = 5000

    @field_validator("to")
    @classmethod
    def _names_one_place(cls, to: str) -> str:
        if not (to.startswith(("/", "~")) or "://" in to):  # routers have no working folder in common
            raise ValueError("give an absolute path or a URI, such as /data/captures")
        return to


class CropSettings(Section):
    margin: Annotated[float, Field(gt=-0.5, le=10)] = 0
    labels: Names = []
    max_boxes: Annotated[int, Field(gt=0, le=MOST_CROPS)] = MOST_CROPS


class TileSettings(Section):
    size: Annotated[tuple[Positive, Positive], BeforeValidator(_as_size)]
    overlap: Annotated[float, Field(ge=0.01, le=0.9)] = 0.2


class WhenSettings(Section):
    label: Annotated[Names, Field(min_length=1)]


class Step(Section):
    """One line of a pipeline."""

    model: str | None = None
    models: Annotated[Names, Field(min_length=1)] | None = None
    crop: CropSettings | None = None
    tile: TileSettings | None = None
    when: WhenSettings | None = None
    python: str | None = None
    combine: Literal["mean"] | None = None
    version: Version | None = None
    version_label: str | None = None
    threshold: float | None = None
    top_k: Positive | None = None

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys(self.models or ([self.model] if self.model else [])))

    def __str__(self) -> str:
        """Returns the step's action and target, as in `model faces`."""
        action = next(name for name in _ACTIONS if getattr(self, name))
        return f"{action} {', '.join(self.tags) or (self.python or '').rpartition('/')[2]}".strip()

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        if isinstance(value, str) and value != "crop":
            raise ValueError(f"write `model: {value}` to ask that model")
        return {"crop": {}} if value in ("crop", {}) else value  # `crop:` with no value arrives as {}

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        given = self.model_dump(exclude_none=True).keys()
        if sum(bool(getattr(self, name)) for name in _ACTIONS) != 1:
            raise ValueError(f"a step is exactly one of {', '.join(_ACTIONS)}. Start each with a dash")
        if self.combine and not self.models:
            raise ValueError("combine belongs with `models`")
        if not self.tags and (extra := given - set(_ACTIONS)):
            raise ValueError(f"{min(extra)} belongs with `model` or `models`")
        if given >= {"version", "version_label"}:
            raise ValueError("give a version or a version_label, not both")
        if self.python and not re.fullmatch(r".+\.py:\w+", self.python):
            raise ValueError("name a file and its function, as in `python: steps.py:blur_faces`")
        return self


_ACTIONS = ("model", "models", "crop", "tile", "when", "python")


class Settings(Section):
    steps: list[Step] = []
    image: ImageSettings = ImageSettings()
    output: OutputSettings = OutputSettings()
    signature: str | None = None
    graph: GraphSettings = GraphSettings()
    module: str | None = None
    lambdas: dict[str, str] = {}
    trust_code: bool = False
    examples: dict[str, str] = {}
    engine: Literal["auto", "tensorflow", "openvino", "xla", "litert", "onnxruntime"] = "auto"
    precision: Literal[Precision, "fast"] = "full"
    calibration: str | None = None
    batch: BatchSettings = BatchSettings()
    replicas: ReplicaSettings = ReplicaSettings()
    gpu: Annotated[float, Field(ge=0, le=1)] | None = None
    versions: VersionSettings = VersionSettings()
    evaluation: EvaluationSettings | None = None
    capture: CaptureSettings | None = None

    @field_validator("capture")
    @classmethod
    def _is_a_model_s(cls, capture: CaptureSettings | None, given: ValidationInfo) -> CaptureSettings | None:
        if capture and given.data.get("steps"):
            raise ValueError("a pipeline is not trained, so move this to the settings of its models")
        return capture

    @property
    def rechecks(self) -> bool:
        """Whether `precision` asks for a quick form whose close calls are run again."""
        return self.precision in RECHECKED

    def shaping_answers(self, exclude_defaults: bool = False) -> str:
        """Returns as JSON the settings that a snapshot depends on. The rest only say how it is deployed."""
        others = {"batch", "replicas", "gpu", *OF_THE_TAG}
        return self.model_dump_json(exclude=others, exclude_defaults=exclude_defaults)
