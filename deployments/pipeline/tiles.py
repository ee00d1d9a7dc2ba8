"""Divides a picture into tiles, and joins their answers into one."""

import math
from itertools import combinations, pairwise, product

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.images import from_base64
from deployments.contract.request import Box, Prediction
from deployments.contract.settings import TileSettings
from deployments.outputs.box_masks import with_masks_of
from deployments.outputs.lines import box_around, corners_between, rectangle_around
from deployments.outputs.png import mask_as_png
from deployments.pipeline.regions import Region, corners_of

_MOST_TILES = 2500
# Intersection over union, of the parts of two boxes that both of their tiles saw.
_SAME_THING = 0.3
_NEAR_A_SEAM = 2


class Tiles:
    def __init__(self, size: tuple[int, int], settings: TileSettings) -> None:
        self._size = size
        self._tile = min(size[0], settings.size[1]), min(size[1], settings.size[0])
        counts = [
            1 + math.ceil((whole - side) / (side * (1 - settings.overlap)))
            for whole, side in zip(size, self._tile, strict=True)
        ]
        if math.prod(counts) > _MOST_TILES:
            message = f"The image would make {math.prod(counts):,} tiles, over the limit of {_MOST_TILES:,}."
            raise TagserveError("too_large", f"{message} Send a smaller one, or raise `tile.size`.")
        self._lefts, self._tops = (
            np.linspace(0, whole - side, count).round().astype(int).tolist()
            for whole, side, count in zip(size, self._tile, counts, strict=True)
        )
        self.regions = [Region(self._tile, (left, top)) for top, left in product(self._tops, self._lefts)]

    def join(self, answers: list[Prediction]) -> Prediction:
        """Joins the tiles' answers. There is one for each of `regions`, in that tile's own pixels."""
        if "mask" in answers[0]:
            return {"mask": self._stitch([each["mask"] for each in answers])}
        for region, answer in zip(self.regions, answers, strict=True):
            region.bring_back(answer, self._size)
        return {"boxes": self._merge([each["boxes"] for each in answers])}

    def _stitch(self, masks: list[str]) -> str:
        """Joins the tiles' masks. Each pixel comes from the tile that saw most around it."""

        def spans(starts: list[int], axis: int) -> list[tuple[int, int]]:
            seams = [(first + self._tile[axis] + second) // 2 for first, second in pairwise(starts)]
            return list(pairwise([0, *seams, self._size[axis]]))

        whole = np.zeros(self._size[::-1], np.uint8)
        parts = product(spans(self._tops, 1), spans(self._lefts, 0))
        for ((top, bottom), (left, right)), region, mask in zip(parts, self.regions, masks, strict=True):
            classes, (x, y) = np.asarray(from_base64(mask)), map(int, region.origin)
            whole = whole.astype(np.result_type(whole, classes), copy=False)
            whole[top:bottom, left:right] = classes[top - y : bottom - y, left - x : right - x]
        return mask_as_png(whole)

    def _merge(self, found: list[list[Box]]) -> list[Box]:
        seen = [(tile, boxes) for tile, boxes in zip(self.regions, found, strict=True) if boxes]
        things = {id(box): [(tile, box)] for tile, boxes in seen for box in boxes}
        for (tile, boxes), (other, others) in combinations(seen, 2):
            if all(abs(tile.origin[axis] - other.origin[axis]) < self._tile[axis] for axis in (0, 1)):
                low = np.maximum(tile.origin, other.origin)
                for one, two in _matches(
                    boxes, others, low, np.minimum(tile.origin, other.origin) + self._tile
                ):
                    if (thing := things[id(one)]) is not (same := things[id(two)]):
                        thing += same
                        things |= {id(box): thing for _, box in same}
        boxes = [self._as_one(thing) for thing in {id(each): each for each in things.values()}.values()]
        return sorted(boxes, key=lambda box: -box.get("score", 0))

    def _as_one(self, sightings: list[tuple[Region, Box]]) -> Box:
        """Merges the boxes of one thing: the best that no seam cuts, or else one around them all."""
        sightings = sorted(sightings, key=lambda each: (self._is_cut(*each), -each[1].get("score", 0)))
        best = sightings[0][1]
        if not self._is_cut(*sightings[0]):
            return best
        pieces = np.array([corners_of(box) for _, box in sightings])
        around = box_around(_one_line(pieces) if "corners" in best else pieces.reshape(-1, 2), self._size)
        around = with_masks_of(around, [box for _, box in sightings])
        return {key: around.get(key, value) for key, value in best.items()}

    def _is_cut(self, tile: Region, box: Box) -> bool:
        low, high = tile.corners[[0, 2]]
        near_low = (low > 0) & ((box["x1"], box["y1"]) < low + _NEAR_A_SEAM)
        near_high = (high < self._size) & ((box["x2"], box["y2"]) > high - _NEAR_A_SEAM)
        return bool((near_low | near_high).any())


def _one_line(pieces: np.ndarray) -> np.ndarray:
    """Joins pieces of a line of text. Only the largest gives its thickness: a scrap's tilt is not known."""
    sides = np.linalg.norm(pieces[:, [1, 3]] - pieces[:, [0]], axis=2)
    largest = sides.prod(axis=1).argmax()
    middles = (pieces + np.roll(pieces, -1, axis=1)) / 2
    ends = middles[:, [1, 3] if sides[largest, 0] >= sides[largest, 1] else [0, 2]]
    return rectangle_around(np.concatenate([pieces[largest], *ends]))


def _matches(boxes: list[Box], others: list[Box], low: np.ndarray, high: np.ndarray) -> list[tuple[Box, Box]]:
    """Pairs the boxes that show one thing, judged between `low` and `high`, which both tiles saw."""
    import cv2

    def inside(some: list[Box]) -> list[tuple[Box, float, np.ndarray]]:
        shared = corners_between(low, high).astype(np.float32)
        cut = (cv2.intersectConvexConvex(corners_of(box).astype(np.float32), shared) for box in some)
        return [(box, area, outline) for box, (area, outline) in zip(some, cut, strict=True) if area > 0]

    alike = []
    for (one, area, outline), (two, other_area, other_outline) in product(inside(boxes), inside(others)):
        if one.get("index") == two.get("index"):
            both = cv2.intersectConvexConvex(outline, other_outline)[0]
            alike.append((both / max(area + other_area - both, 1e-6), one, two))
    pairs, taken = [], set[int]()
    for likeness, one, two in sorted(alike, key=lambda each: -each[0]):
        if likeness > _SAME_THING and not taken & {id(one), id(two)}:
            pairs.append((one, two))
            taken |= {id(one), id(two)}
    return pairs
