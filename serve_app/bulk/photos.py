"""The images that a run answers: each whole file, or each frame of a video or a TIFF."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import IO

from PIL import Image as Pillow

from deployments.contract.errors import TagserveError
from deployments.contract.images import encode
from deployments.images import tiff
from deployments.images.decode import check_pixels
from serve_app.bulk.files import File, StoreFailed
from serve_app.bulk.names import Place, is_video, suffix_of

_MOST_PAGE_PIXELS = 250e6


@dataclass(frozen=True)
class Photo:
    """The client takes it as an open file, so it is read only when its request is sent."""

    place: Place
    source: str
    """The path or URI that it is from."""
    read: Callable[[], bytes]
    size: int = 0
    is_live: bool = False

    @classmethod
    def of(cls, file: File) -> "Photo":
        if file.store:  # fetched once, even if it is also drawn on
            return cls(Place(file.name), file.name, cache(file.read), file.size)
        size = 0
        with suppress(OSError):  # reading it will say why
            size = os.stat(file.path).st_size
        return cls(Place(file.name), file.path, file.read, size)

    def holding(self, content: bytes | TagserveError, frame: int | None = None) -> "Photo":
        def read() -> bytes:
            if isinstance(content, TagserveError):
                raise content
            return content

        size = len(content) if isinstance(content, bytes) else 0
        return Photo(Place(self.place.file, frame), self.source, read, size)


def require_video() -> None:
    if not find_spec("av"):
        raise TagserveError("bad_request", "Video needs the `video` extra: pip install '.[video]'.")


def survey(files: Iterable[File]) -> tuple[int, bool]:
    """Counts the files, and tells whether any may have frames, since rows then need columns for them."""
    count, has_frames = 0, False
    for count, file in enumerate(files, 1):  # noqa: B007
        if is_video(file.path):
            require_video()
            has_frames = True
        elif _is_tiff(file) and not has_frames:
            has_frames = bool(file.store)  # to look into each would take too long
            with suppress(Exception), open(os.devnull if file.store else file.path, "rb") as opened:
                has_frames = len(tiff.page_places(Pillow.open(opened, formats=["TIFF"]))) > 1
    return count, has_frames


def photos_in(file: File, fps: float | None) -> Iterator[Photo]:
    """Yields a file's frames, or the file itself. An error that ends the frames is the whole file's."""
    whole = Photo.of(file)
    try:
        if is_video(file.path):
            from serve_app.bulk.video import clip_frames

            with file.open() as opened:
                yield from clip_frames(opened, whole, fps)
        elif _is_tiff(file):
            with file.open() as opened:
                yield from _pages(opened, whole)
        else:
            yield whole
    except StoreFailed:
        raise
    except TagserveError as error:
        yield whole.holding(error)


def _is_tiff(file: File) -> bool:
    return suffix_of(file.path) in (".tif", ".tiff")


def _pages(file: IO[bytes], whole: Photo) -> Iterator[Photo]:
    if not (places := _places_of_pages(file)):
        file.seek(0)
        yield whole.holding(file.read())
        return
    frames = Pillow.open(file, formats=["TIFF"])
    for number, at in enumerate(places):
        try:
            frames.seek(at)
            check_pixels(frames.size, _MOST_PAGE_PIXELS)
            page = encode(frames)
        except Exception as error:  # Pillow fails in many ways
            page = TagserveError("bad_image", f"This page can't be read: {str(error).partition('. ')[0]}.")
        yield whole.holding(page, number)


def _places_of_pages(file: IO[bytes]) -> list[int]:
    """Lists nothing for a TIFF that the server takes whole, or whose fault the server will name."""
    with suppress(Exception):
        frames = Pillow.open(file, formats=["TIFF"])
        if len(places := tiff.page_places(frames)) > 1:
            frames.seek(tiff.largest_page(file))
            check_pixels(frames.size, _MOST_PAGE_PIXELS)
            try:
                tiff.refuse_other_pages(frames, file)
            except TagserveError:
                return places
    return []
