"""The named inputs and outputs of one way to call a model."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from deployments.contract.errors import TagserveError

Tensors = dict[str, np.ndarray]
Shape = tuple[int | None, ...]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class TensorSpec(Frozen):
    dtype: str
    """NumPy's name for the type, or "string"."""
    shape: Shape | None
    """The sides, with None for an open one; None where the rank is unknown."""
    graph_name: str
    is_placeholder: bool = False
    padded: bool = False
    """Whether it is a sparse output made dense, whose rows are padded with -1 to the longest."""
    quantization: tuple[float, int] | None = None
    """(step, zero): its integers stand for (integer - zero) * step."""

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    @cached_property
    def row_elements(self) -> int:
        """The number of elements in a row, taking each open side as 1."""
        return math.prod(side or 1 for side in (self.shape or ())[1:])

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(want in (None, got) for want, got in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        return f"{self.dtype} {shape_text(self.shape)}"


class Constant(Frozen):
    """The value of an input that callers may leave out."""

    value: Any = None
    per_row: bool = False
    width_rule: tuple[int, int] | None = None
    """(offset, divisor): a sequence length of (image width + offset) // divisor."""


class Signature(Frozen):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    method: str = "tensorflow/serving/predict"
    subgraph: int = 0
    """Which of a TFLite file's graphs it runs."""
    key: str = ""
    """Its name in a TFLite file."""
    constants: dict[str, Constant] = {}
    why_unbatched: str | None = "it has not been probed"
    """Why rows of different requests may not share a batch; None when they may."""
    fixed_rows: int | None = None
    """The only batch size that the graph takes."""
    rowwise: bool = False
    """Whether row i of every output answers row i of the inputs, and no other."""
    row_outputs: tuple[str, ...] = ()
    """The outputs that have a batch axis."""
    ranked: bool = False
    """Whether it orders results by their scores, so that rounding can swap two of them."""
    strict_shapes: bool = False
    """Whether tensors must have the declared shapes. Otherwise the graph is the judge."""
    side_multiple: int = 1
    """The number that the open sides of its inputs must divide by."""

    @property
    def batchable(self) -> bool:
        return self.why_unbatched is None

    @property
    def required(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.inputs.items() if name not in self.constants}

    @property
    def only_input(self) -> str | None:
        """The name of the input that an unnamed tensor is for, if there is only one."""
        names = list(self.required or self.inputs)
        return names[0] if len(names) == 1 else None


def numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(object if name == "string" else name)
    except TypeError:
        message = f"The model takes or gives {name}, which can't be sent. Cast it inside the model."
        raise TagserveError("unsupported", message) from None


def shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "[any shape]"
    return "[" + ", ".join("?" if side is None else str(side) for side in shape) + "]"
