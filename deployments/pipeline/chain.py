"""One image's way through a pipeline's steps."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from PIL import Image as Pillow

from deployments.contract.errors import TagserveError, listing
from deployments.contract.images import to_send
from deployments.contract.manifest import Readout
from deployments.contract.request import Box, Item, Prediction, PredictionOrError, Result
from deployments.contract.settings import MOST_CROPS, CropSettings, Step, TileSettings
from deployments.model.outcomes import as_prediction
from deployments.model.threads import Threads
from deployments.outputs import dequantized, with_threshold
from deployments.outputs.classes import class_scores, read_classes
from deployments.pipeline.calls import StepCalls
from deployments.pipeline.reading import in_lines
from deployments.pipeline.regions import Region, box_lists, corners_of
from deployments.pipeline.tiles import Tiles

Value = TypeVar("Value")

# Regions are cut only when their turn comes, so that memory does not grow with their number.
_REGIONS_AT_ONCE, _PIXELS_AT_ONCE = 64, 4_000_000
_MEAN = ""


@dataclass
class _Part:
    """The whole picture or one box, for as long as steps apply to it."""

    region: Region
    record: Prediction
    """The dict that its answers are written to: the prediction, or the box."""
    answer: Prediction
    """Its latest answer, which `crop` and `when` look at."""


class Chain:
    def __init__(
        self,
        pixels: np.ndarray,
        item: Item,
        calls: StepCalls,
        threads: Threads,
        functions: Mapping[str, Callable[..., Any]],
    ) -> None:
        self._pixels, self._size = pixels, (pixels.shape[1], pixels.shape[0])
        self._item, self._calls, self._threads, self._functions = item, calls, threads, functions
        self._prediction: Prediction = {}
        self._parts = [_Part(Region(self._size), self._prediction, self._prediction)]
        self._threshold = item.threshold
        self._tile: TileSettings | None = None
        self._shown: dict[str, Prediction] = {}
        """The answer that the prediction's own fields are from, by its tag."""
        self.readout = Readout()
        """That of the last model whose answer became the prediction. It names a mask's classes."""
        self._cropped: list[list[tuple[Prediction, Prediction]]] = []
        """For each `crop` so far: the record and the answer of every part whose boxes it cut."""
        self._reads_text = False
        self._step = ""
        self.seconds: list[tuple[str, float]] = []
        """Each step so far, in words, with its time."""

    async def run(self, steps: Sequence[Step]) -> Prediction:
        for number, step in enumerate(steps, 1):
            self._step, start = f"Step {number} ({step})", time.monotonic()
            try:
                await self._take(step)
            except TagserveError as error:
                raise self._named(error) from None
            self.seconds.append((str(step), time.monotonic() - start))
        if self._reads_text:
            await self._threads.run(self._gather_text)
        return self._prediction

    async def _take(self, step: Step) -> None:
        if step.tags:
            await self._ask(step)
        elif step.crop:
            await self._threads.run(self._crop, step.crop)
        elif step.when:
            self._parts = [part for part in self._parts if _labels(part.answer) & set(step.when.label)]
        elif step.python:
            for part in self._parts:  # a job for each, so that a cancellation is heeded between them
                await self._threads.run(self._call, step.python, part)
            self._parts = [part for part in self._parts if "error" not in part.record]
        self._tile = step.tile

    def _named(self, error: TagserveError) -> TagserveError:
        return TagserveError(error.code, f"{self._step}: {error}")

    def _fail(self, record: Prediction, error: TagserveError) -> None:
        """Records an error on a box, or raises it if it concerns the whole picture."""
        if record is self._prediction:
            raise error
        record |= self._named(error).to_dict()

    async def _ask(self, step: Step) -> None:
        # A request's threshold applies only to the first step that asks a model, which finds things.
        threshold, self._threshold = step.threshold if self._threshold is None else self._threshold, None
        self._reads_text |= bool(self._cropped) and "text" in map(self._calls.kind_of, step.tags)
        if self._tile:
            answers = [
                await self._ask_tiles(step, threshold, part.region, self._tile) for part in self._parts
            ]
        else:
            answers = await self._ask_regions(step, threshold, [part.region for part in self._parts])
        for part, by_tag in zip(self._parts, answers, strict=True):
            for tag, answer in by_tag.items():
                if isinstance(answer, TagserveError):
                    self._fail(
                        part.record, TagserveError(answer.code, f"{tag}: {answer}") if step.models else answer
                    )
                else:
                    self._write(part, tag, answer, alone=not step.models or tag == _MEAN)
        self._parts = [part for part in self._parts if "error" not in part.record]

    def _write(self, part: _Part, tag: str, answer: Prediction, alone: bool) -> None:
        record, part.answer = part.record, answer
        part.region.bring_back(answer, self._size)
        if record is self._prediction and alone:
            earlier = record.pop("models", {}) | {tag: each for tag, each in self._shown.items() if tag}
            record.clear()
            record |= answer | ({"models": answer.get("models", {}) | earlier} if earlier else {})
            self._shown, part.answer = {tag: answer}, record
            self.readout = self._calls.readout_of(tag) if tag else Readout()
        elif tag == _MEAN:
            record |= answer
        else:
            record.setdefault("models", {})[tag] = answer
            if record is not self._prediction and self._calls.kind_of(tag) == "text":
                record["text"] = answer.get("text", "")

    async def _ask_tiles(
        self, step: Step, threshold: float | None, region: Region, settings: TileSettings
    ) -> dict[str, PredictionOrError]:
        tiles, (tag,) = Tiles(region.size, settings), step.tags
        regions = [
            region.within(int(each.origin[0]), int(each.origin[1]), each.size) for each in tiles.regions
        ]
        answers = [each[tag] for each in await self._ask_regions(step, threshold, regions)]
        error = next((each for each in answers if isinstance(each, TagserveError)), None)
        return {tag: error or await self._threads.run(tiles.join, answers)}

    async def _ask_regions(
        self, step: Step, threshold: float | None, regions: list[Region]
    ) -> list[dict[str, PredictionOrError]]:
        top_k, at_once = step.top_k or self._item.top_k, asyncio.Semaphore(2)

        async def ask(some: list[Region]) -> list[dict[str, PredictionOrError]]:
            async with at_once:
                images = await self._threads.run(lambda: [to_send(each.cut(self._pixels)) for each in some])
                results = await _together(
                    self._calls.ask(step, tag, images, top_k, threshold) for tag in step.tags
                )
            if step.combine:
                return [_mean(results, at, top_k, threshold) for at in range(len(some))]
            return [{result.tag: result.predictions[at] for result in results} for at in range(len(some))]

        return [each for answers in await _together(map(ask, _in_groups(regions))) for each in answers]

    def _crop(self, settings: CropSettings) -> None:
        parents, self._parts = self._parts, []
        self._cropped.append([(part.record, part.answer) for part in parents])
        for parent in parents:
            boxes = [
                box
                for box in _boxes(parent.answer)
                if box.get("label") in settings.labels or not settings.labels
            ]
            most = min(settings.max_boxes, MOST_CROPS - len(self._parts))
            if len(boxes) > most:
                parent.answer["uncropped"] = len(boxes) - most
            for box in sorted(boxes, key=_score, reverse=True)[:most]:
                try:
                    self._parts.append(_Part(Region.of(box, settings.margin, self._size), box, box))
                except TagserveError as error:
                    self._fail(box, error)

    def _call(self, name: str, part: _Part) -> None:
        record = part.record
        try:
            image = Pillow.fromarray(part.region.cut(self._pixels))
            given = as_prediction(record, "The step before", allow_nan=True)  # a copy, which it may change
            returned = self._functions[name](image, given)
            result = as_prediction(returned, "The function")
        except TagserveError as error:
            self._fail(record, error)
            return
        if record is self._prediction:
            record.clear()
            own = {key: each for key, each in result.items() if key != "models"}
            self._shown = {next(filter(None, self._shown), name.rpartition(":")[2]): own}
        elif isinstance(returned, dict):
            if not list(box_lists(record)):  # otherwise its boxes are in the whole picture's pixels already
                part.region.bring_back(result, self._size)
            for key in record.keys() - {"x1", "y1", "x2", "y2", "corners"}:
                del record[key]
            result |= record  # a box keeps its coordinates, whatever the function returns
        record |= result
        part.answer = record

    def _gather_text(self) -> None:
        for parents in reversed(self._cropped):
            for record, answer in parents:
                lines = in_lines(_boxes(answer))
                answer["boxes"] = [box for line in lines for box in line]
                texts = (" ".join(str(box["text"]) for box in line if box.get("text")) for line in lines)
                record["text"] = "\n".join(filter(None, texts))


def _boxes(answer: Prediction) -> list[Box]:
    """Returns an answer's boxes, checked, because a user's function may have written anything there."""
    try:
        return [box for box in answer["boxes"] if corners_of(box).size]
    except (KeyError, TypeError, ValueError):
        message = "The answer before it needs `boxes`: a list, each with the numbers x1, y1, x2 and y2."
        raise TagserveError("model_error", message) from None


def _score(box: Box) -> float:
    score = box.get("score")
    return score if isinstance(score, int | float) else -math.inf


def _labels(answer: Prediction) -> set[str]:
    """Returns the labels that `when` matches: the best class, the text, or those of the boxes."""
    inner = (answer.get("classes") or [])[:1] or answer.get("boxes") or [answer]
    return {str(each.get("label", each.get("text"))) for each in inner if isinstance(each, dict)}


def _mean(
    results: list[Result], at: int, top_k: int, threshold: float | None
) -> dict[str, PredictionOrError]:
    readouts, scores = [result.endpoint.readout for result in results], []
    if any(each.kind != "classes" or each.labels != readouts[0].labels for each in readouts):
        versions = listing(f"{result.tag} v{result.version}" for result in results)  # one may be new
        message = f"`combine` needs classifiers with the same labels in one order, but {versions} differ."
        raise TagserveError("model_error", f"{message} Give the step a `version` or a `version_label`.")
    for result in results:
        if isinstance(answer := result.predictions[at], TagserveError):
            return {result.tag: answer}
        outputs = dequantized(answer["outputs"], result.endpoint.signature)
        scores.append(class_scores(outputs, result.endpoint.readout))
    if len({len(each) for each in scores}) > 1:
        raise TagserveError("model_error", "`combine` needs models with the same number of classes.")
    readout = with_threshold(results[0].endpoint, threshold).readout
    try:
        return {_MEAN: {"classes": read_classes(np.mean(scores, axis=0)[None], readout, top_k)[0]}}
    except TagserveError as error:  # it fails only this region
        return {listing(result.tag for result in results): error}


def _in_groups(regions: list[Region]) -> Iterator[list[Region]]:
    group: list[Region] = []
    for region in regions:
        group.append(region)
        if (
            len(group) >= _REGIONS_AT_ONCE
            or sum(each.size[0] * each.size[1] for each in group) >= _PIXELS_AT_ONCE
        ):
            yield group
            group = []
    if group:
        yield group


async def _together(works: Iterable[Awaitable[Value]]) -> list[Value]:
    """Awaits the works together. The first to fail cancels the rest."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
