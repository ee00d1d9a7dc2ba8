"""Keeps a server busy with photos, and gives their answers in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from deployments.contract.errors import TagserveError
from serve_app.bulk.files import StoreFailed
from serve_app.bulk.photos import Photo
from serve_app.client import Model
from serve_app.client.calls import ImageOptions
from serve_app.client.results import Prediction

Answered = tuple[Photo, Prediction | TagserveError]

_REQUEST_FILES = 16
_REQUEST_BYTES = 8 * 2**20
# At 16 files a request, these fill the three batches that a replica can have under way.
CLIENTS_PER_REPLICA = 6


def predict_photos(
    model: Model, photos: Iterable[Photo], clients: int, options: ImageOptions
) -> Generator[Answered, None, None]:
    """Yields each photo with its answer or its error. Raises `TagserveError` for what is no file's fault."""

    def ask(part: list[Photo]) -> list[Answered]:
        try:
            answers = model.predict_many(part, **options)
        except TagserveError as error:
            if error.code != "too_large" or len(part) == 1:
                raise
            return [answered for photo in part for answered in ask([photo])]
        for failure in (each for each in answers if isinstance(each, StoreFailed)):
            raise failure
        return list(zip(part, answers, strict=True))

    pool, pending = ThreadPoolExecutor(clients), deque[Future[list[Answered]]]()
    try:
        for part in _parts(photos):
            pending.append(pool.submit(ask, part))
            # Some wait beyond the pool, so that one slow request idles no other client.
            while len(pending) > 2 * clients or (pending and pending[0].done()):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _parts(photos: Iterable[Photo]) -> Iterator[list[Photo]]:
    part: list[Photo] = []
    total = 0
    for photo in photos:
        if part and (len(part) == _REQUEST_FILES or total + photo.size > _REQUEST_BYTES):
            yield part
            part, total = [], 0
        part.append(photo)
        total += photo.size
    if part:
        yield part
