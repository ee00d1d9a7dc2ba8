"""What travels from decoding to the engine."""

from collections.abc import Hashable
from dataclasses import dataclass

from deployments.contract.request import Item
from deployments.contract.signature import Tensors
from deployments.images.resize import Frame


@dataclass(slots=True)
class Feed:
    """An item that is ready for the engine."""

    item: Item
    inputs: Tensors
    rows: int
    """The number of rows, or 0 if the inputs can't be split by rows, and so must run whole and alone."""
    frame: Frame | None
    pixels: bool
    decode_seconds: float
    deadline: float

    @property
    def shape(self) -> Hashable:
        """A key that is the same for feeds whose rows can be joined."""
        return (
            self.item.signature,
            self.pixels,
            *[(name, each.shape[1:]) for name, each in self.inputs.items()],
        )
