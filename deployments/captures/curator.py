"""The Supervisor's part: keeps a tag's captures within their limit, and answers review and feedback."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from deployments.captures import views
from deployments.captures.accuracy import live_accuracy
from deployments.captures.folder import ABOUT, About, CaptureFolder
from deployments.captures.index import Index
from deployments.captures.records import Label, new_stamp, now
from deployments.contract.errors import TagserveError, cause_of
from deployments.contract.manifest import Readout
from deployments.contract.settings import CaptureSettings
from deployments.images.decode import open_image
from deployments.machine.store import is_bucket
from deployments.outputs.original import for_display, original

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_THREADS = 3
# The least pause between looks while images arrive. Each listing of a bucket costs money.
_FOLDER_SECONDS, _BUCKET_SECONDS = 1, 30
_LOOKS_SHARE = 0.05
# Other servers may write there too, and a folder that failed may have been mended.
_IDLE_SECONDS, _RETRY_SECONDS = 300, 10
# A page shows what is known by then.
_PAGE_WAITS_SECONDS = 0.25
_FIRST_LOOK_SECONDS = 5
_CHECKED_SIDE = 64
_NEARLY_FULL = 0.9


class Curator:
    def __init__(self, tag: str, settings: CaptureSettings) -> None:
        self.settings, self._tag = settings, tag
        self._threads = ThreadPoolExecutor(_THREADS)  # its own, which a dead mount may hang
        self._about: About | None = None
        self._stored_about: About | None = None
        self._looking: asyncio.Task[None] | None = None
        self._looked_at, self._look_seconds = -math.inf, 0.0
        self._news: object = None
        self._has_looked = False
        self._problem: str | None = None
        self._labelled_bytes = 0
        self._accuracy: tuple[int, dict[tuple[int, str], Any]] = 0, {}

    @cached_property
    def _index(self) -> Index:
        return Index(CaptureFolder(self.settings.to, self._tag))

    def tend(self, settings: CaptureSettings, about: About | None, kept: float) -> None:
        """Starts a look if one is due. `kept` changes whenever a router has kept an image."""
        self.settings, self._about = settings, about
        news, pause = (settings, about, kept), _RETRY_SECONDS if self._problem else _IDLE_SECONDS
        if news != self._news:
            pause = _BUCKET_SECONDS if is_bucket(settings.to) else _FOLDER_SECONDS
        is_due = time.monotonic() - self._looked_at >= max(pause, self._look_seconds / _LOOKS_SHARE)
        if is_due and not self._looking:
            self._news = news
            self._look()

    async def figures(self) -> dict[str, Any]:
        if self._has_looked and self._accuracy[0] != (changes := self._index.changes):
            index = self._index
            figures = await asyncio.to_thread(lambda: live_accuracy(index.whole(), index.evicted_until))
            self._accuracy = changes, figures
        problem = self._problem
        if not problem and (part := self._labelled_bytes / 2**20 / self.settings.max_mb) > _NEARLY_FULL:
            problem = (
                f"Labelled images take {part:.0%} of its `capture.max_mb`, so new ones are soon deleted."
            )
            problem += " Raise that, or delete some of them."
        return {"accuracy": self._accuracy[1], "problem": problem}

    async def page(self, filters: views.Filters) -> dict[str, Any]:
        await asyncio.wait([self._look()], timeout=_PAGE_WAITS_SECONDS)
        return await self._run(lambda: views.page_of(self._index.whole(), filters))

    async def current(self, ids: list[str], filters: views.Filters) -> list[dict[str, Any]]:
        """Returns those of the images that still exist."""

        def found() -> list[dict[str, Any]]:
            captures = map(self._index.captures.get, ids)
            return [views.view_of(each, filters) for each in captures if each and each.is_whole]

        return await self._run(found)

    async def picture(self, id: str, side: int) -> dict[str, Any]:
        """Returns an upright JPEG of the image, with its records in full, newest first."""

        def read() -> dict[str, Any]:
            capture, folder = self._index.captures.get(id), self._index.folder
            with suppress(FileNotFoundError):
                if capture and capture.image:
                    records = [folder.read_json(path) for path, record in capture.files.items() if record]
                    records.sort(key=lambda each: each["time"], reverse=True)
                    return original(folder.read(capture.image), {}, Readout(), side) | {"records": records}
            raise TagserveError("not_found", "That image has been moved or deleted. Load the page again.")

        return await self._run(read)

    async def label(self, given: dict[str, tuple[str | None, str | None]]) -> dict[str, Any]:
        """Takes for each id the time of the label that the person saw, and the new one."""
        change, time = new_stamp(), now()
        labels = {id: (seen, Label(time, "review", label)) for id, (seen, label) in given.items()}
        labelled = await self._run(lambda: self._index.label(labels, change))
        return {"change": change, "time": time, "labelled": labelled}

    async def undo(self, change: str) -> list[str]:
        """Removes the labels of one change, so that those before it stand again. Returns their ids."""

        def remove() -> list[str]:
            labelled = (each for each in self._index.whole() if each.label)
            ids = {
                path: each.id for each in labelled for path in each.files if path.endswith(f".{change}.json")
            }
            self._index.remove(ids)
            return list(ids.values())

        return await self._run(remove)

    async def delete(self, ids: list[str], request_id: str | None) -> int:
        """Deletes for good the images with these ids, and those that came in that request."""
        for _ in range(1 + bool(self._looking)):  # a look under way may have begun before they came
            await asyncio.shield(self._look())

        def remove() -> int:
            captures = list(self._index.captures.values())
            found = [
                each
                for each in captures
                if each.id in ids or (request_id and views.came_in(each, request_id))
            ]
            self._index.remove(path for each in found for path in each.files)
            return len(found)

        if self._problem:
            raise TagserveError("unavailable", self._problem)
        return await self._run(remove)

    async def feedback(self, image: bytes, label: str, request_id: str, max_pixels: float) -> str:
        def add() -> str:
            open_image(image, max_pixels)
            for_display(image, _CHECKED_SIDE)
            if self._index.labelled_bytes() + len(image) > self.settings.max_mb * 2**20:
                message = f"The labelled images of {self._tag} fill its `capture.max_mb`."
                raise TagserveError("storage_full", f"{message} Raise that, or delete some of them.")
            return self._index.add_labelled(image, Label(now(), "caller", label, request_id))

        id = await self._run(add)
        self._news = None  # unlabelled images may have to make room
        return id

    def _look(self) -> asyncio.Task[None]:
        """Starts a look, unless one is under way."""
        self._looking = self._looking or asyncio.create_task(self._look_and_tidy())
        return self._looking

    async def _look_and_tidy(self) -> None:
        def work() -> None:
            self._index.look()
            self._has_looked = True
            self._index.tidy(self.settings.max_mb * 2**20)
            self._labelled_bytes = self._index.labelled_bytes()
            if (about := self._about) and about != self._stored_about:
                self._index.making_room(lambda: self._index.folder.put_json(ABOUT, about, durable=True))
                self._stored_about = about

        began, is_first, problem = time.monotonic(), not self._has_looked, None
        try:
            await self._in_thread(work)
        except TagserveError as error:
            problem = error.message
            if problem != self._problem:
                logger.warning("%s", problem)
        finally:
            self._problem, self._looking, self._looked_at = problem, None, time.monotonic()
            self._look_seconds = 0 if is_first else self._looked_at - began

    async def _run(self, work: Callable[[], Value]) -> Value:
        """Runs work that needs the index, once that has been read."""
        if not self._has_looked:
            await asyncio.wait([self._look()], timeout=_FIRST_LOOK_SECONDS)
        if not self._has_looked:
            reading = f"The captures of {self._tag} are still being read. Try again shortly."
            raise TagserveError("unavailable" if self._problem else "not_ready", self._problem or reading)
        return await self._in_thread(work)

    async def _in_thread(self, work: Callable[[], Value]) -> Value:
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        except OSError as error:
            message = f"The `capture.to` of {self._tag} can't be used: {cause_of(error)}."
            raise TagserveError("unavailable", f"{message} Check its path, room and permissions.") from None
