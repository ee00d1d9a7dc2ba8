"""Images in a form that Keras reads as the server saw them."""

import hashlib
import io
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Recipe
from deployments.evaluation.photos import Photos
from deployments.images.decode import decode, open_image
from deployments.machine.hardware import usable_cores

_AS_THEY_ARE = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png"}


class Photo:
    def __init__(self, data: bytes, background: str) -> None:
        """Raises `TagserveError` if the image can't be decoded."""
        self._data = data
        self._upright = decode(data, Recipe(input="", background=background), math.inf).image.convert("RGB")
        self.size = self._upright.size

    @property
    def fingerprint(self) -> bytes:
        """A hash of the pixels, which is the same in every format and after an export."""
        return hashlib.sha256(repr(self.size).encode() + self._upright.tobytes()).digest()

    def file(self) -> tuple[str, bytes]:
        """Returns a suffix and contents. It is the original only if Keras would get the same pixels."""
        stored = open_image(self._data, math.inf)
        suffix = _AS_THEY_ARE.get(stored.format or "")
        if (
            suffix
            and stored.mode in ("RGB", "L")
            and stored.convert("RGB").tobytes() == self._upright.tobytes()
        ):
            return suffix, self._data
        self._upright.info = {}  # or its orientation and transparency would be applied again
        self._upright.save(buffer := io.BytesIO(), "PNG")
        return "png", buffer.getvalue()


def fingerprints(location: str, background: str) -> set[bytes]:
    photos = Photos(location)

    def fingerprint(name: str) -> bytes | None:
        if isinstance(data := photos.read(name), bytes):
            with suppress(TagserveError):  # the gate can't use it either
                return Photo(data, background).fingerprint
        return None

    with ThreadPoolExecutor(usable_cores()) as threads:
        return set(filter(None, threads.map(fingerprint, photos)))
