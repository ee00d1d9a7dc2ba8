"""What does a model's arithmetic: TensorFlow or OpenVINO."""

from typing import Protocol

from deployments.contract.signature import Tensors
from deployments.model.cores import CoreShare


class Engine(Protocol):
    """Safe to call from several threads at once."""

    share: CoreShare

    def takes_pixels(self, signature: str) -> bool:
        """Whether the image input may be uint8 RGB pixels, which the engine then scales itself."""

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        """Raises `TagserveError` when the model rejects the inputs, `MemoryError` when full."""
