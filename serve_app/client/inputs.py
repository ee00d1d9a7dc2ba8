"""The values for a model's inputs beside the image, divided among the requests of one call."""

import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
import orjson

# They travel in the URL, and the server takes 64 kB of header.
_MOST_BYTES = 32 * 2**10


class Inputs:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._values = {name: np.asarray(value).tolist() for name, value in given.items()}
        self.lists = {
            name: each for name, each in self._values.items() if isinstance(each, list) and each[1:]
        }
        """The inputs that may have a row for each image."""
        self.count = 0
        """The number of images in the whole call. It is set only where there are `lists`."""

    def most_images(self) -> int:
        """Returns how many images' inputs fit in one request."""
        rows = (each for each in self.lists.values() if len(each) == self.count)
        size = sum(max(len(quote(f"{_text(row)},")) for row in each) for each in rows)
        return max(1, _MOST_BYTES // size) if size else sys.maxsize

    def of(self, start: int, images: int) -> dict[str, str]:
        """Returns the URL parameters for the request that has `images` images, from `start` on."""
        values = dict(self._values)
        for name, each in self.lists.items() if images < self.count else ():
            # Any other list is one row for all, and must not pass for a row for each of this request's.
            values[name] = each[start : start + images] if len(each) == self.count else [each]
        return {name: _text(each) for name, each in values.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
