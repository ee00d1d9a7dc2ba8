"""Which images a run sends: those that its outputs lack, or a live source's until it is stopped."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, islice
from pathlib import Path

from serve_app.bulk.files import File, absolute
from serve_app.bulk.ledger import OutputFile, Run, Seen
from serve_app.bulk.photos import Photo, photos_in


def unanswered(
    files: Iterable[File],
    fps: float | None,
    run: Run,
    outputs: Sequence[OutputFile],
    folders: Sequence[Path],
    on_skip: Callable[[], object],
) -> Iterator[Photo]:
    """Leaves out what lies in `folders`, the run's own, which may be among the photos."""

    def is_done(photo: Photo) -> bool:
        return run.resume and all(each.has(photo) for each in outputs)

    seen, ours = Seen(), tuple(f"{absolute(each)}{os.sep}" for each in folders)
    splits = run.has_frames and all(each.takes_frames for each in outputs)
    for file in files:
        whole = Photo.of(file)
        if not seen.add(whole.place) or is_done(whole) or os.path.abspath(whole.source).startswith(ours):
            on_skip()
        else:
            yield from filterfalse(is_done, photos_in(file, fps)) if splits else [whole]


def until_stopped(source: str, fps: float | None, warn: Callable[[str], None]) -> Iterator[Photo]:
    """A first signal ends the frames, so that the outputs are completed. A second one interrupts."""
    from serve_app.bulk.video import live_frames

    def end(number: int, frame: object) -> None:
        stop.set()
        signal.signal(number, signal.default_int_handler)

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, end)
    frames = live_frames(source, fps, stop, warn)
    return chain(list(islice(frames, 1)), frames)  # so that a wrong address fails now
