"""Keeps a server busy with files, and gives their answers in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from deployments.contract.errors import TagserveError
from serve_app.client import Model
from serve_app.client.calls import ImageOptions
from serve_app.client.results import Prediction

Answered = tuple[Path, Prediction | TagserveError]

_REQUEST_FILES = 16
_REQUEST_BYTES = 8 * 2**20
# At 16 files a request, these fill the three batches that a replica can have under way.
CLIENTS_PER_REPLICA = 6


def predict_files(
    model: Model, files: Iterable[Path], clients: int, options: ImageOptions
) -> Generator[Answered, None, None]:
    """Yields each file with its answer or its error. Raises `TagserveError` for what is no file's fault."""

    def ask(part: list[Path]) -> list[Answered]:
        try:
            return list(zip(part, model.predict_many(part, **options), strict=True))
        except TagserveError as error:
            if error.code != "too_large" or len(part) == 1:
                raise
            return [answered for file in part for answered in ask([file])]

    pool, pending = ThreadPoolExecutor(clients), deque[Future[list[Answered]]]()
    try:
        for part in _parts(files):
            pending.append(pool.submit(ask, part))
            # Some wait beyond the pool, so that one slow request idles no other client.
            while len(pending) > 2 * clients or (pending and pending[0].done()):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _parts(files: Iterable[Path]) -> Iterator[list[Path]]:
    part: list[Path] = []
    total = 0
    for file in files:
        size = 0
        with suppress(OSError):  # reading it will say why
            size = file.stat().st_size
        if part and (len(part) == _REQUEST_FILES or total + size > _REQUEST_BYTES):
            yield part
            part, total = [], 0
        part.append(file)
        total += size
    if part:
        yield part
