"""The memory that an item takes in a replica, and whether it must ask for it first."""

import base64
from contextlib import suppress

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.request import Item, MemoryRequest
from deployments.contract.signature import Tensors
from deployments.contract.tensors import count_rows
from deployments.engines.footprint import open_axes
from deployments.images.decode import open_image
from deployments.images.resize import plan_frame

# Pillow keeps four bytes for a pixel, and turning, converting or resizing makes one copy.
_BYTES_PER_PIXEL = 9
# A resize filter's weights, which for a long thin strip outweigh its pixels.
_BYTES_PER_EDGE_PIXEL = 64
# An input as pixels, as floats, and joined into a batch.
_OWN_BYTES_PER_ELEMENT = 12
# Decoding is over soon, and no more images are decoded at once than there are cores.
_DECODED_AT_ONCE = 4


class Costs:
    def __init__(self, manifest: Manifest, max_batch: int, cores: int = 1, engine_bytes: float = 0) -> None:
        """`engine_bytes` is the engine's memory for each element of an input of open size."""
        self._max_batch = max_batch
        self._decoders = max(1, cores / _DECODED_AT_ONCE)
        self._element_bytes = _OWN_BYTES_PER_ELEMENT + engine_bytes
        # An input of fixed size is covered by the estimate that the model was placed with.
        self._open = {
            name: [key for key in each.signature.required if open_axes(each.signature, key)]
            for name, each in manifest.endpoints.items()
        }

    def of_image(
        self,
        item: Item,
        allowance: float,
        endpoint: Endpoint,
        size: tuple[int, int],
        fed: Tensors | None = None,
    ) -> MemoryRequest | None:
        """Returns the memory that an image must ask for, by its size or by what `preprocess` has `fed`."""
        recipe, running = endpoint.recipe, self.running(item.signature, fed) if fed else 0
        if recipe and recipe.feed == "pixels" and (recipe.resize == "none" or None in recipe.size):
            targets = (plan_frame(sides, recipe).target for sides in (size, size[::-1]))  # EXIF may turn it
            running = max(across * down for across, down in targets) * recipe.channels * self._element_bytes
        if self._fits(item.granted, allowance, decoding := decoding_bytes(size), running):
            return None
        return MemoryRequest(most := max(decoding, running), most, "An image of {}x{}".format(*size))

    def of_tensors(
        self, item: Item, allowance: float, endpoint: Endpoint, tensors: Tensors, max_pixels: float
    ) -> MemoryRequest | None:
        recipe, decoding = endpoint.recipe, 0
        if recipe and recipe.feed in ("bytes", "base64"):  # the model decodes these itself
            for data in tensors[recipe.input].flat:
                decoding += decoding_bytes(_size_of(data, recipe.feed == "base64", max_pixels))
        running = self.running(item.signature, tensors)
        row = running / (count_rows(tensors, endpoint.signature) or 1)
        if self._fits(item.granted, allowance, decoding, row):
            return None
        return MemoryRequest(max(decoding, running), max(decoding, row), "This input")

    def running(self, signature: str, inputs: Tensors) -> float:
        return self._element_bytes * sum(inputs[key].size for key in self._open[signature] if key in inputs)

    def _fits(self, granted: float, allowance: float, decoding: float, row: float) -> bool:
        return (
            max(decoding, row) <= granted
            or max(decoding * self._decoders, row * self._max_batch) <= allowance
        )


def decoding_bytes(size: tuple[int, int]) -> int:
    return _BYTES_PER_PIXEL * size[0] * size[1] + _BYTES_PER_EDGE_PIXEL * sum(size)


def _size_of(data: bytes, is_base64: bool, max_pixels: float) -> tuple[int, int]:
    """Returns an encoded image's size, or (0, 0) if we can't read it, which the model then judges."""
    try:
        with suppress(ValueError):
            return open_image(base64.urlsafe_b64decode(data + b"==") if is_base64 else data, max_pixels).size
    except TagserveError as error:
        if error.code == "too_large":
            raise
    return 0, 0
