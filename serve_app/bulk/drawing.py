"""Photos and videos with their answers drawn on."""

import io
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from deployments.contract.errors import TagserveError
from deployments.outputs.box_masks import bounds, mask_of
from deployments.outputs.original import MASK_OPACITY, for_display, lay_mask_over
from serve_app.bulk.formats import PredictionOrError
from serve_app.bulk.ledger import Run
from serve_app.bulk.names import Place
from serve_app.bulk.photos import Photo
from serve_app.bulk.pictures import PictureOutput
from serve_app.bulk.table import box_text
from serve_app.client.results import Box, Prediction

if TYPE_CHECKING:
    from serve_app.bulk.video import ClipWriter

DRAWN_KINDS = ("boxes", "mask", "text", "classes")

_YELLOW = "#ffd400"
_LINES_ON_A_PHOTO = 40
_LEAST_LETTER_PIXELS = 11


class Drawings(PictureOutput):
    """A JPEG for each photo, and a clip for each video. A clip counts as done only once it is whole."""

    def __init__(self, folder: Path, root: Path, run: Run) -> None:
        super().__init__(folder, root, run)
        self._clip: _Clip | None = None
        run.stack.callback(self._close)  # so that an interrupted run's clip plays

    def add(self, photo: Photo, answer: PredictionOrError) -> None:
        if self._clip and self._clip.video.place.file != photo.place.file:
            self.finish()
        if isinstance(answer, TagserveError) or photo.place.time is None:
            super().add(photo, answer)
            if photo.place.frame is None:  # the video is damaged from here on
                self.finish()
            return
        picture = draw(photo.read(), answer)
        if not self._clip:
            from serve_app.bulk.video import ClipWriter

            path = self._free_path(video := replace(photo, place=Place(photo.place.file)), ".mp4")
            self._clip = _Clip(
                ClipWriter(path, picture.size, photo.place.time, photo.is_live), video, answer, path
            )
        self._clip.writer.add(picture, photo.place.time)

    def finish(self) -> None:
        if clip := self._close():
            self._list(clip.video, clip.answer, clip.path)

    def _close(self) -> "_Clip | None":
        clip, self._clip = self._clip, None
        if clip:
            clip.writer.close()
        return clip

    def _render(self, photo: Photo, answer: Prediction) -> tuple[bytes, str]:
        draw(photo.read(), answer).save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        return jpeg.getvalue(), ".jpg"


class _Clip(NamedTuple):
    writer: "ClipWriter"
    video: Photo
    answer: Prediction
    path: Path


def draw(image: bytes, answer: Prediction) -> Pillow.Image:
    photo = for_display(image).image
    if "mask" in answer.data:
        lay_mask_over(photo, answer.data["mask"])
    for each in answer.data.get("boxes", ()):
        if mask := mask_of(each):
            tint = mask.convert("RGBA")
            photo.paste(tint, bounds(each)[:2], tint.getchannel("A").point([0] + [MASK_OPACITY] * 255))
    pen, usual = ImageDraw.Draw(photo), max(photo.size) / _LINES_ON_A_PHOTO

    def write(text: str, left: float, bottom: float, size: float) -> None:
        """Draws text, moved as far as it must be to stay in the picture."""
        font = ImageFont.load_default(max(_LEAST_LETTER_PIXELS, round(size)))
        _, _, width, height = pen.textbbox((0, 0), text, font)
        x, y = max(0, min(left, photo.width - width - 4)), max(0, bottom - height - 2)
        pen.rectangle((x, y, x + width + 4, y + height + 2), _YELLOW)
        pen.text((x + 2, y), text, "black", font)

    for box in (boxes := answer.boxes):
        corners = box.corners or [[box.x1, box.y1], [box.x2, box.y1], [box.x2, box.y2], [box.x1, box.y2]]
        pen.line([(x, y) for x, y in (*corners, corners[0])], _YELLOW, max(2, round(usual / 10)))
    for x, y in (point for box in boxes for point in _visible(box)):
        pen.circle((x, y), max(2, usual / 6), _YELLOW, "black")
    for box in reversed(boxes):  # so that the best one's label lies on top
        text = box.text or box_text(box, "" if box.score is None else f"{box.score:.0%}")
        if text:  # no wider than its box, so that neighbours stay readable
            write(text, box.x1, box.y1, min(usual, (box.y2 - box.y1) / 2, 2 * (box.x2 - box.x1) / len(text)))
    said = [f"{each.label} {each.score:.0%}" for each in answer.classes[:1]] or [answer.text or ""]
    if said[0] and not boxes:
        write(said[0], 0, photo.height, usual)
    return photo


def _visible(box: Box) -> list[tuple[float, float]]:
    """Returns the landmarks that are in view. A `postprocess` may mean something else by them."""
    try:
        scores = box.landmark_scores or [1.0] * len(box.landmarks or ())
        return [
            (float(x), float(y))
            for (x, y), score in zip(box.landmarks or (), scores, strict=True)
            if score >= 0.5
        ]
    except (TypeError, ValueError):
        return []
