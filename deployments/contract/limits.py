"""How large a request may be, and the refusals that name each limit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deployments.contract.errors import TagserveError

# A string, or a JSON value outside a list of numbers, is a Python object, and costs far more than a number.
OBJECT_ELEMENTS = 64
_MOST_AXES = 32


@dataclass(frozen=True)
class Limits:
    body_bytes: float = math.inf
    images: float = math.inf
    tensor_elements: float = math.inf
    json_depth: int = 64

    def check_body(self, size: float) -> None:
        if size > self.body_bytes:
            message = f"The request is over the limit of {self.body_bytes / 2**20:g} MB."
            raise TagserveError("too_large", f"{message} Send it in parts, or raise --max-body-mb.")

    def check_images(self, count: int) -> None:
        if count > self.images:
            message = f"The request has more than the limit of {self.images:g} images."
            raise TagserveError("too_large", f"{message} Send it in parts, or raise --max-images.")

    def check_elements(self, count: int) -> None:
        if count > self.tensor_elements:
            raise TagserveError(
                "too_large",
                f"The request's tensors are over the limit of {self.tensor_elements:,.0f} elements, a string "
                f"counting as {OBJECT_ELEMENTS}. Send them in parts, or raise --max-tensor-elements.",
            )

    def check_tensors(self, declared: Iterable[tuple[str, Sequence[int], np.dtype[Any]]]) -> None:
        """Checks each tensor's declared name, shape and type, since a tiny message can declare any size."""
        elements = size = 0
        for name, shape, dtype in declared:
            # NumPy can't even make an empty array whose other sides multiply to too much.
            count = math.prod(side or 1 for side in shape[:_MOST_AXES])
            if len(shape) > _MOST_AXES or min(shape, default=0) < 0:
                message = f"{name[:200]!r} has the shape {list(shape[: _MOST_AXES + 1])}."
                raise TagserveError(
                    "bad_tensor", f"{message} Give at most {_MOST_AXES} sizes, none negative."
                )
            elements += count * (OBJECT_ELEMENTS if dtype.kind in "OSU" else 1)
            size += count * dtype.itemsize
        self.check_elements(elements)
        self.check_body(size)
