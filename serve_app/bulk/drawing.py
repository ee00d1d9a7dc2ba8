"""A photo with its answer drawn on it."""

import io
from pathlib import Path

from PIL import ImageDraw, ImageFont

from deployments.contract.errors import TagserveError
from deployments.outputs.box_masks import bounds, mask_of
from deployments.outputs.original import MASK_OPACITY, for_display, lay_mask_over
from serve_app.bulk.table import box_text
from serve_app.client.results import Box, Prediction

DRAWN_KINDS = ("boxes", "mask", "text", "classes")

_YELLOW = "#ffd400"
_LINES_ON_A_PHOTO = 40
_LEAST_LETTER_PIXELS = 11


def draw(file: Path, answer: Prediction) -> bytes:
    try:
        photo = for_display(file.read_bytes()).image
    except OSError as error:
        raise TagserveError(
            "bad_image", f"It can't be read again to be drawn on: {error.strerror}."
        ) from None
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
    photo.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return jpeg.getvalue()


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
