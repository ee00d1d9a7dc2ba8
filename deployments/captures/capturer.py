"""A router's part: chooses the images to keep, and writes them without holding up any reply."""

import asyncio
import copy
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from deployments.captures.folder import CaptureFolder
from deployments.captures.records import UNLABELLED, Reason, gist, new_stamp, now
from deployments.contract.errors import TagserveError, cause_of
from deployments.contract.manifest import Recipe
from deployments.contract.request import Image, Result
from deployments.contract.settings import CaptureSettings
from deployments.contract.table import Table
from deployments.images.unfeed import image_in
from deployments.machine.store import is_bucket
from deployments.monitoring.metrics import MetricsRecorder, labels_of

logger = logging.getLogger(__name__)

# Of each tag's images that wait to be written.
_MOST_IMAGES, _MOST_BYTES = 2048, 64 * 2**20
_BUCKET_THREADS = 8
_FLUSH_SECONDS = 5
_KEPT_KEYS = ("classes", "text", "confidence", "boxes")
_MOST_CLASSES = 5


class _Writer:
    """Each tag has its own, so that a slow bucket holds up no other tag's images."""

    def __init__(self, to: str, tag: str) -> None:
        self.to, self._tag = to, tag
        self.threads = ThreadPoolExecutor(_BUCKET_THREADS if is_bucket(to) else 1)
        self.waiting: set[asyncio.Future[None]] = set()
        self.bytes = 0

    @cached_property
    def _folder(self) -> CaptureFolder:
        return CaptureFolder(self.to, self._tag)

    def write(self, image: Image, recipe: Recipe | None, sighting: dict[str, Any]) -> None:
        """`recipe` is given for a row of a tensor."""
        image = image_in(image, recipe) if recipe and isinstance(image, np.ndarray) else image
        id, _ = self._folder.put_image(UNLABELLED, image)
        self._folder.put_json(f"{UNLABELLED}/{id}.{new_stamp()}.json", sighting)


class Capturer:
    def __init__(self, recorder: MetricsRecorder) -> None:
        self._recorder = recorder
        self.settings: dict[str, CaptureSettings] = {}
        self._writers: dict[str, _Writer] = {}

    def follow(self, table: Table) -> None:
        self.settings = {tag: entry.capture for tag, entry in table.models.items() if entry.capture}
        self._writers = {
            tag: old if (old := self._writers.get(tag)) and old.to == each.to else _Writer(each.to, tag)
            for tag, each in self.settings.items()
        }

    def offer(self, result: Result, request_id: str) -> None:
        if not (settings := self.settings.get(result.tag)):
            return
        for at, (_, _, prediction) in enumerate(result.answered):
            if isinstance(prediction, TagserveError):
                continue
            reasons: list[Reason] = []
            if settings.below is not None and (score := gist(prediction)[1]) is not None:
                reasons = ["unsure"] if score < settings.below else []
                labels = labels_of(result.tag, result.version)
                # Both series exist from the start, or a rise from none would have nothing to compare with.
                self._recorder.count_images("scored_images", labels, "unsure", len(reasons))
                self._recorder.count_images("scored_images", labels, "sure", 1 - len(reasons))
            if random.random() < settings.sample:
                reasons.append("sample")
            if reasons:
                self._keep(at, reasons, request_id, served=result)

    def offer_disagreements(self, served: Result, shadow: Result, places: list[int], request_id: str) -> None:
        settings = self.settings.get(served.tag)
        for at in places if settings and settings.disagreements else ():
            self._keep(at, ["disagreement"], request_id, served=served, shadow=shadow)

    async def flush(self) -> None:
        if waiting := [each for writer in self._writers.values() for each in writer.waiting]:
            await asyncio.wait(waiting, timeout=_FLUSH_SECONDS)

    def _keep(self, at: int, reasons: list[Reason], request_id: str, **results: Result) -> None:
        served = results["served"]
        writer, labels = self._writers[served.tag], labels_of(served.tag, served.version)
        if len(writer.waiting) >= _MOST_IMAGES or writer.bytes >= _MOST_BYTES:
            self._recorder.count_images("captured_images", labels, "dropped")
            return
        image, is_tensor, _ = served.answered[at]
        if isinstance(image, np.ndarray):
            image = image.copy()  # a crop or a row would keep its whole array alive
        sighting = {"time": now(), "request_id": request_id, "reasons": reasons}
        answers = {role: _answer(result, at) for role, result in results.items()}
        content = image.item() if isinstance(image, np.ndarray) and image.dtype == object else image
        size = content.nbytes if isinstance(content, np.ndarray) else len(content)

        def done(future: asyncio.Future[None]) -> None:
            writer.waiting.discard(future)
            writer.bytes -= size
            error = None if future.cancelled() else future.exception()
            self._recorder.count_images("captured_images", labels, "dropped" if error else "kept")
            if error:
                cause = cause_of(error) if isinstance(error, OSError) else error
                logger.warning("An image was not kept: %s", cause, extra={"model": served.tag})

        recipe = served.endpoint.recipe if is_tensor else None
        future = asyncio.wrap_future(writer.threads.submit(writer.write, image, recipe, sighting | answers))
        writer.waiting.add(future)
        writer.bytes += size
        future.add_done_callback(done)


def _answer(result: Result, at: int) -> dict[str, Any]:
    """Returns the fields of an `Answer`, and a copy of its prediction, which a pipeline goes on to change."""
    prediction = result.answered[at].prediction
    assert isinstance(prediction, dict)
    kept = {key: prediction[key] for key in _KEPT_KEYS if key in prediction}
    if isinstance(kept.get("classes"), list):
        kept["classes"] = kept["classes"][:_MOST_CLASSES]
    label, score = gist(prediction)
    about = {"version": result.version, "revision": result.revision, "digest": result.digest}
    return about | {"label": label, "score": score, "prediction": copy.deepcopy(kept)}
