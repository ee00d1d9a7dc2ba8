"""A tag's folder of captures. No image or record ever changes, so its writers need no lock."""

import hashlib
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from pydantic import TypeAdapter

from deployments.contract.images import from_pixels
from deployments.contract.request import Image
from deployments.images.decode import open_image
from deployments.machine.store import open_store

ABOUT, EVICTED = "about.json", "evicted.json"

_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}


@dataclass(frozen=True)
class About:
    """What `export` needs of the tag's settings. The Supervisor keeps it current."""

    kind: str
    """Of its answers, such as `classes`."""
    background: str
    gate_photos: str | None


class CaptureFolder:
    """Paths are relative to the folder. Failures are `OSError`s."""

    def __init__(self, to: str, tag: str) -> None:
        self.store = open_store(f"{to.rstrip('/')}/{tag}")

    def at(self, path: str) -> str:
        return f"{self.store.root}/{path}"

    def read(self, path: str) -> bytes:
        return self.store.read(self.at(path))

    def read_json(self, path: str) -> Any:
        return orjson.loads(self.read(path))

    def read_about(self) -> About:
        return TypeAdapter(About).validate_json(self.read(ABOUT))

    def put_json(self, path: str, value: object, durable: bool = False) -> int:
        data = orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY)
        self.store.put(self.at(path), data, durable)
        return len(data)

    def put_image(self, shelf: str, image: Image, durable: bool = False) -> tuple[str, str]:
        """Stores an image under the hash of its bytes, which is its id. Returns that and its path."""
        if isinstance(image, np.ndarray):
            from_pixels(image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
            image = buffer.getvalue()
        form, id = open_image(image, math.inf).format or "", hashlib.sha256(image).hexdigest()[:32]
        path = f"{shelf}/{id}.{_SUFFIXES.get(form, form.lower())}"
        self.store.put(self.at(path), image, durable)
        return id, path
