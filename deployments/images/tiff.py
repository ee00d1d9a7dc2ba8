"""Tells a TIFF's pages from the thumbnails and pyramid levels that it stores in the same way."""

import sys
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image as Pillow

from deployments.contract.errors import TagserveError

_NEW_SUBFILE_TYPE, _REDUCED_OR_MASK = 254, 0b101
_SUBFILE_TYPE, _REDUCED = 255, 2
_WIDTH, _HEIGHT = 256, 257
_MOST_FRAMES = 2000
_COMPARED_SIDE = 512  # large enough that two pages of text differ
_LEAST_SIDE = 8
_LEAST_CORRELATION = 0.7


def has_frames(image: Pillow.Image) -> bool:
    return image.format == "TIFF" and getattr(image, "is_animated", False)


def largest_page(file: IO[bytes]) -> int:
    """Finds the frame to answer for, since a thumbnail may come first. Reads headers only."""
    areas = _page_areas(Pillow.open(file, formats=["TIFF"]))
    return max(areas, key=areas.__getitem__, default=0)


def page_places(frames: Pillow.Image) -> list[int]:
    """Lists the frames that may be pages, however many there are. Reads headers only."""
    return list(_page_areas(frames, sys.maxsize))


def refuse_other_pages(page: Pillow.Image, file: IO[bytes]) -> None:
    """Raises unless the other frames only repeat `page`, so that one answer never passes for many pages."""
    areas = _page_areas(frames := Pillow.open(file, formats=["TIFF"]))
    count, own = len(areas), areas.pop(page.tell(), 0)
    if areas and (2 * sum(areas.values()) > own or not _are_copies(page, frames, list(areas))):
        pages = f"{count} pages" + " or more" * (count == _MOST_FRAMES)
        advice = "Send each page as an image of its own, or run `tagserve predict` with a new output."
        raise TagserveError("bad_image", f"The TIFF has {pages}. {advice}")


def _page_areas(frames: Any, most: int = _MOST_FRAMES) -> dict[int, int]:
    """Counts the pixels in each frame that is not marked as a smaller copy or as a mask."""
    areas = {}
    with suppress(EOFError):
        for at in range(most):
            with suppress(SyntaxError):  # Pillow can't decode it, but has read its tags
                frames.seek(at)
            tags = frames.tag_v2
            if not (tags.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK or tags.get(_SUBFILE_TYPE) == _REDUCED):
                areas[at] = tags[_WIDTH] * tags[_HEIGHT]
    return areas


def _are_copies(page: Pillow.Image, frames: Pillow.Image, numbers: list[int]) -> bool:
    """Whether these frames show the same picture as `page`. Many programs do not mark copies as such."""
    small = _shrunk(page, tuple(min(side, 2 * _COMPARED_SIDE) for side in page.size))
    for at in numbers:
        frames.seek(at)
        if min(frames.size) < _LEAST_SIDE:  # such as the top of a pyramid, which shows nothing
            continue
        size = tuple(min(_COMPARED_SIDE, side // 2) for side in frames.size)
        ours, theirs = (np.asarray(_shrunk(each, size)) for each in (small, frames))
        if np.allclose(ours, theirs, rtol=0.01):
            continue
        # Edges are compared, since a thumbnail may differ in depth and text pages share their margins.
        ours, theirs = np.diff(ours).ravel(), np.diff(theirs).ravel()
        if not (ours.any() and theirs.any() and np.corrcoef(ours, theirs)[0, 1] >= _LEAST_CORRELATION):
            return False
    return True


def _shrunk(image: Pillow.Image, size: Any) -> Pillow.Image:
    return image.convert("F").resize(size, Pillow.Resampling.BILINEAR)
