"""Parts of a picture: cutting them out, and bringing what was found there back to the whole."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.request import Box, Prediction
from deployments.outputs.box_masks import with_masks_of
from deployments.outputs.lines import box_around, corners_between

# What bicubic sampling reads beyond a point.
_REACH = 2
_LONGEST_TURNED_SIDE = 32_000  # OpenCV takes no more


@dataclass(frozen=True)
class Region:
    size: tuple[int, int]
    """Width and height, once it is cut out."""
    origin: tuple[float, float] = (0, 0)
    axes: np.ndarray | None = None
    """For a tilted region, the vectors of one pixel across it and one pixel down it."""

    @classmethod
    def of(cls, box: Box, margin: float, picture: tuple[int, int]) -> Self:
        # In plain numbers, which for so few take a fraction of NumPy's time.
        (x, y), (right_x, right_y), _, (low_x, low_y) = corners = corners_of(box).tolist()
        across, down = (right_x - x, right_y - y), (low_x - x, low_y - y)
        if not (
            math.isfinite(sum(map(sum, corners)))
            and across[0] > 0
            and across[0] * down[1] > across[1] * down[0]
        ):
            raise TagserveError("bad_image", "The box is empty, so there is nothing to crop.")
        origin = x - margin * (across[0] + down[0]), y - margin * (across[1] + down[1])
        across, down = ((each[0] * (1 + 2 * margin), each[1] * (1 + 2 * margin)) for each in (across, down))
        (left, right), (top, bottom) = (
            (
                max(0, math.floor(start + min(a, 0) + min(b, 0))),
                min(most, math.ceil(start + max(a, 0) + max(b, 0))),
            )
            for start, a, b, most in zip(origin, across, down, picture, strict=True)
        )
        if right <= left or bottom <= top:
            raise TagserveError("bad_image", "The box lies outside the picture, so there is nothing to crop.")
        if abs(across[1]) < 0.5 and abs(down[0]) < 0.5:
            return cls((right - left, bottom - top), (left, top))
        sides = np.array([across, down])
        size = np.linalg.norm(sides, axis=1).round().clip(1, min(math.hypot(*picture), _LONGEST_TURNED_SIDE))
        return cls(tuple(size.astype(int).tolist()), origin, sides / size.astype(int)[:, None])

    @property
    def corners(self) -> np.ndarray:
        return self.to_whole(corners_between((0, 0), self.size))

    def within(self, left: int, top: int, size: tuple[int, int]) -> "Region":
        return Region(size, tuple(self.to_whole(np.array([left, top]))), self.axes)

    def to_whole(self, points: np.ndarray) -> np.ndarray:
        return np.asarray((points if self.axes is None else points @ self.axes) + self.origin)

    def cut(self, whole: np.ndarray) -> np.ndarray:
        if self.axes is None:
            left, top = map(int, self.origin)
            return np.ascontiguousarray(whole[top : top + self.size[1], left : left + self.size[0]])
        import cv2

        last = np.array(whole.shape[1::-1]) - 1
        low = np.clip(self.corners.min(axis=0) - _REACH, 0, last).astype(int)
        high = np.clip(self.corners.max(axis=0) + _REACH, 0, last).astype(int) + 1
        # OpenCV counts from pixels' centres, and boxes from their edges.
        matrix = np.column_stack([*self.axes, self.to_whole(np.array([0.5, 0.5])) - 0.5 - low])
        near, flags = whole[low[1] : high[1], low[0] : high[0]], cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return np.asarray(
            cv2.warpAffine(near, matrix, self.size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        )

    def bring_back(self, answer: Prediction, picture: tuple[int, int]) -> None:
        """Moves every box in the answer from this region's pixels to the whole picture's."""
        if self.axes is None and self.origin == (0, 0):
            return
        for box in (box for boxes in box_lists(answer) for box in boxes if _is_box(box)):
            moved = box_around(self.to_whole(corners_of(box)), picture)
            if self.axes is None and "corners" not in box:
                del moved["corners"]
            box |= moved if self.axes is None else with_masks_of(moved, [box], self.axes, self.origin)
            with suppress(KeyError, TypeError, ValueError):  # a user's function may mean something else by it
                if (points := np.array(box["landmarks"], float)).shape[1:] == (2,):
                    box["landmarks"] = self.to_whole(points).round(2).tolist()


def box_lists(answer: Any) -> Iterator[list[Any]]:
    """Yields an answer's `boxes` and those of the answers inside it, whatever a user's function wrote."""
    if not isinstance(answer, dict):
        return
    if isinstance(boxes := answer.get("boxes"), list):
        yield boxes
        for box in boxes:
            yield from box_lists(box)
    if isinstance(models := answer.get("models"), dict):
        for inner in models.values():
            yield from box_lists(inner)


def _is_box(value: Any) -> bool:
    try:
        return bool(np.isfinite(corners_of(value)).all())
    except (KeyError, TypeError, ValueError):
        return False


def corners_of(box: Box) -> np.ndarray:
    """Returns a box's four corners, clockwise from the top left."""
    if "corners" in box:
        return np.array(box["corners"], float).reshape(4, 2)
    return corners_between((box["x1"], box["y1"]), (box["x2"], box["y2"]))
