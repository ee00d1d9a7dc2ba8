"""Frames that come faster than a model answers: the newest wins, and the others are dropped."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from copy import copy
from typing import Generic, TypeVar, cast

import numpy as np

Frame = TypeVar("Frame")


class _Slot(Generic[Frame]):
    """Holds the one frame that waits for its turn."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Frame] = []
        self._ended = False
        self._error: Exception | None = None

    def put(self, frame: Frame) -> bool:
        """Returns whether more frames are wanted."""
        kept = (
            cast(Frame, copy(frame)) if isinstance(frame, np.ndarray | bytearray) else frame
        )  # cameras reuse buffers
        with self._changed:
            self._waiting = [kept]
            self._changed.notify()
            return not self._ended

    def end(self, error: Exception | None = None) -> None:
        with self._changed:
            self._ended, self._error = True, error
            self._changed.notify()

    def take(self) -> list[Frame]:
        """Waits for a frame. After the last one it returns none, or raises what ended them."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            taken, self._waiting = self._waiting, []
            if self._error and not taken:
                raise self._error
            return taken

    def fill(self, frames: Iterable[Frame]) -> None:
        try:
            if isinstance(frames, str | bytes):
                raise TypeError("stream takes frames. For a video or a URL, run `tagserve predict`.")
            all(map(self.put, frames))
            self.end()
        except Exception as error:
            self.end(error)

    async def fill_async(self, frames: AsyncIterable[Frame]) -> None:
        try:
            async for frame in frames:
                self.put(frame)
                await asyncio.sleep(0)  # or a source that never waits would hold the loop
            self.end()
        except Exception as error:
            self.end(error)


def newest(frames: Iterable[Frame]) -> Generator[Frame, None, None]:
    slot = _Slot[Frame]()
    threading.Thread(target=slot.fill, args=[frames], daemon=True).start()
    try:
        while taken := slot.take():
            yield taken[0]
    finally:
        slot.end()


async def newest_async(frames: Iterable[Frame] | AsyncIterable[Frame]) -> AsyncGenerator[Frame, None]:
    slot, task = _Slot[Frame](), None
    if isinstance(frames, AsyncIterable):
        task = asyncio.create_task(slot.fill_async(frames))
    else:
        threading.Thread(target=slot.fill, args=[frames], daemon=True).start()
    try:
        while taken := await asyncio.to_thread(slot.take):
            yield taken[0]
    finally:
        slot.end()
        if task:
            task.cancel()
