"""Gets versions' answers to photos, a few at a time, so that memory does not grow with their number."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.request import PredictionOrError, Request, Result
from deployments.evaluation.photos import NoImage, Photos
from deployments.evaluation.truth import Classes
from deployments.images.decode import is_image

Ask = Callable[[list[bytes], int, float | None], Awaitable[list[PredictionOrError]]]
"""A function that sends images to one version, with a `top_k` and a `threshold`."""

TOP_K = 5
TIMEOUT_SECONDS = 3600

_REQUEST_PHOTOS = 8
_EVERY_CLASS = 10**6, -1e30
_MOST_TRIES = 50


@dataclass(frozen=True)
class ScoredVersion:
    version: int
    kind: str
    """The kind of its answers, such as `classes`."""
    has_labels: bool
    """Whether it has labels. Without them, its answers name each class by its number."""
    ask: Ask
    warnings: tuple[str, ...] = ()


def ask_through(dispatch: Callable[[Request], Awaitable[Result]], tag: str, version: int) -> Ask:
    async def ask(images: list[bytes], top_k: int, threshold: float | None) -> list[PredictionOrError]:
        request = Request(tag, list(images), version=version, top_k=top_k, timeout=TIMEOUT_SECONDS)
        request.extra_inputs = {} if threshold is None else {"threshold": threshold}
        return (await dispatch(request)).predictions

    return ask


async def answers(
    photos: Photos,
    names: Iterable[str],
    asks: Sequence[Ask],
    clients: int,
    options: tuple[int, float | None] = (TOP_K, None),
) -> AsyncGenerator[tuple[str, list[PredictionOrError]], None]:
    """Yields each photo's name in order, with each version's answer."""

    async def answer(ask: Ask, files: list[bytes | TagserveError]) -> list[PredictionOrError]:
        images = [each for each in files if isinstance(each, bytes)]
        try:
            found = iter(await ask(images, *options) if images else ())
        except TagserveError as error:
            if error.code != "too_large":
                raise
            return [error] if len(files) == 1 else [(await answer(ask, [each]))[0] for each in files]
        return [await _blamed(next(found), each) if isinstance(each, bytes) else each for each in files]

    async def answer_part(part: list[str]) -> list[tuple[str, list[PredictionOrError]]]:
        files = await asyncio.to_thread(lambda: list(map(photos.read, part)))
        by_version = [await answer(ask, files) for ask in asks]
        return [(name, [each[at] for each in by_version]) for at, name in enumerate(part)]

    rest, pending = iter(names), deque[asyncio.Task[list[tuple[str, list[PredictionOrError]]]]]()
    try:
        while (part := await asyncio.to_thread(lambda: list(islice(rest, _REQUEST_PHOTOS)))) or pending:
            if part:
                pending.append(asyncio.create_task(answer_part(part)))
            if not part or len(pending) >= clients:
                for each in await pending.popleft():
                    yield each
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def _blamed(answer: PredictionOrError, file: bytes) -> PredictionOrError:
    """Turns an error into `NoImage` if the file is at fault. A failing engine says `bad_image` too."""
    if isinstance(answer, TagserveError) and not await asyncio.to_thread(is_image, file):
        return NoImage(answer.code, answer.message)
    return answer


async def classes_of(scored: ScoredVersion, photos: Photos) -> Classes:
    """Returns a classifier's classes, as it lists them for the first photo that it answers."""
    problem = f"There is no image in {photos.name}. Check its path."
    async with aclosing(
        answers(photos, islice(photos, _MOST_TRIES), [scored.ask], 1, _EVERY_CLASS)
    ) as answered:
        async for name, (answer,) in answered:
            if isinstance(answer, TagserveError):
                problem = f"None of the first photos in {photos.name} could be answered. {name}: {answer}"
                continue
            labels = {each["index"]: each["label"] for each in answer.get("classes", ())}
            return Classes(labels if scored.has_labels else {}, max(labels, default=0) + 1)
    raise LoadError(problem)
