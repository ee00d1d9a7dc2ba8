"""The Python clients of a running server."""

import asyncio
import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from contextlib import aclosing, closing
from typing import Any, Self, TypeVar, Unpack, cast

import httpx
import numpy as np

from deployments.contract.errors import MAY_PASS, TagserveError
from serve_app.client import calls
from serve_app.client.calls import Call, ImageLike, ImageOptions, TensorOptions, Value
from serve_app.client.connection import checked_headers, key_headers, no_answer, trusted
from serve_app.client.newest import newest, newest_async
from serve_app.client.results import Outputs, Prediction
from serve_app.client.shared_http import SharedHttp

DEFAULT_URL = "http://127.0.0.1:8501"

Path = str | os.PathLike[str]
Frame = TypeVar("Frame", bound=ImageLike)

_NOT_YET = ("overloaded", "not_ready")
_STREAM_PAUSE_SECONDS = 0.5
_CONNECT_SECONDS = 10
_LONGEST_SILENCE_SECONDS = 3600  # deadlines are the server's to keep; this only ends a dead link
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0


def _predict_frame(
    tag: str, frame: ImageLike, options: ImageOptions
) -> Call[tuple[Prediction | TagserveError, float]]:
    """Returns a frame's answer, and the seconds for which to spare the server. No frame is sent twice."""
    try:
        (answer,) = yield from calls.predict_many(tag, [frame], options)
    except TagserveError as error:
        if error.code not in MAY_PASS:
            raise
        return error, _STREAM_PAUSE_SECONDS
    return answer, 0


class _Connection:
    _http_class: type

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        retries: int = 12,
        api_key: str | None = None,
        ca_file: Path | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._retries = retries
        self._http = self._http_class(
            base_url=self.url,
            timeout=httpx.Timeout(_LONGEST_SILENCE_SECONDS, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=60),
            # A proxy from the environment could not reach this machine's loopback.
            trust_env=httpx.URL(self.url).host not in ("localhost", "127.0.0.1", "::1"),
            headers=key_headers(api_key) | dict(checked_headers(headers or {})),
            verify=trusted(self.url, ca_file),
        )

    __iter__ = None  # or `in` would ask for the tags 0, 1, 2, ... for ever

    def _steps(self, call: Call[Value], retry: bool) -> Generator[dict[str, Any] | float, Any, Value]:
        """Yields each request to send, or seconds to wait. Only what has certainly not run is sent again."""
        retries = self._retries if retry else 0
        try:
            request, attempt = next(call), 0
            while True:
                outcome = yield request
                if isinstance(outcome, httpx.Response):
                    # A reply and its stream refer to each other, which would keep the sent images in memory.
                    outcome.stream = httpx.ByteStream(b"")
                if isinstance(outcome, httpx.TransportError):
                    request, attempt = call.throw(no_answer(self.url, outcome)), 0
                elif outcome.is_success:
                    request, attempt = call.send(outcome), 0
                elif (error := calls.failure(outcome, self.url)).code in _NOT_YET and attempt < retries:
                    pause = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2.0**attempt)
                    yield pause * random.uniform(0.5, 1.5)
                    attempt += 1
                else:
                    request, attempt = call.throw(error), 0
        except StopIteration as finished:
            return cast(Value, finished.value)


class Client(_Connection):
    """A server's models by tag: `client["animals"].predict("cat.jpg")`. Safe to share between threads.

    A request that the server refuses for now, because it is overloaded or still loading, is
    sent again up to `retries` times, with growing pauses. `api_key` defaults to `$TAGSERVE_API_KEY`.
    `ca_file` is a certificate to trust, for a server whose own is not publicly signed.
    `headers` go with every request.
    """

    _http_class = SharedHttp
    _http: SharedHttp

    def __getitem__(self, tag: str) -> "Model":
        return Model(self, tag)

    def models(self) -> dict[str, dict[str, Any]]:
        """Returns, by tag, what `GET /models` says of each model."""
        return {each["tag"]: each for each in self._run(calls.get("/models"))["models"]}

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Call[Value], retry: bool = True) -> Value:
        steps, outcome = self._steps(call, retry), cast(Any, None)
        while True:
            try:
                if isinstance(step := steps.send(outcome), dict):
                    outcome = self._http.request(**step)
                else:
                    time.sleep(step)
            except httpx.TransportError as error:
                outcome = error
            except StopIteration as finished:
                return cast(Value, finished.value)


class Model:
    """One tag of a `Client`.

    Every call takes `version`, `version_label`, `signature`, `timeout` (seconds), `request_id` and
    `headers`. Those for images also take `top_k`, `threshold` and `raw`.
    """

    def __init__(self, client: Client, tag: str) -> None:
        self._client = client
        self.tag = tag

    def predict(self, image: ImageLike, **options: Unpack[ImageOptions]) -> Prediction:
        """Predicts for a path, an open file, bytes, a PIL image or uint8 RGB. Raises `TagserveError`."""
        return self._client._run(calls.predict(self.tag, image, options))

    def predict_many(
        self, images: Iterable[ImageLike], **options: Unpack[ImageOptions]
    ) -> list[Prediction | TagserveError]:
        """Returns the images' answers in order, with an error in the place of a bad image."""
        return self._client._run(calls.predict_many(self.tag, images, options))

    def stream(
        self, frames: Iterable[Frame], **options: Unpack[ImageOptions]
    ) -> Generator[tuple[Frame, Prediction | TagserveError], None, None]:
        """Yields the newest frame and its answer, over and over. Frames that came meanwhile are dropped.

        A thread reads `frames`. An error that the next frame may not meet takes the answer's place.
        """
        with closing(newest(frames)) as latest:
            for frame in latest:
                answer, pause = self._client._run(_predict_frame(self.tag, frame, options), retry=False)
                yield frame, answer
                time.sleep(pause)

    def predict_tensors(
        self, tensors: Mapping[str, Any] | np.ndarray, **options: Unpack[TensorOptions]
    ) -> Outputs:
        """Feeds arrays by name, or the only input's array, untouched."""
        return self._client._run(calls.predict_tensors(self.tag, tensors, options))

    def feedback(self, image: ImageLike, label: str | int, *, new_class: bool = False) -> str:
        """Stores an image with its true class or text, and returns its id. The tag needs `capture`."""
        return self._client._run(calls.feedback(self.tag, image, label, new_class))

    def describe(self) -> dict[str, Any]:
        """Returns what `GET /models/{tag}` says."""
        return self._client._run(calls.describe(self.tag))


class AsyncClient(_Connection):
    """`Client`, for asyncio."""

    _http_class = httpx.AsyncClient
    _http: httpx.AsyncClient

    def __getitem__(self, tag: str) -> "AsyncModel":
        return AsyncModel(self, tag)

    async def models(self) -> dict[str, dict[str, Any]]:
        return {each["tag"]: each for each in (await self._run(calls.get("/models")))["models"]}

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, call: Call[Value], retry: bool = True) -> Value:
        steps, outcome = self._steps(call, retry), cast(Any, None)
        while True:
            try:
                if isinstance(step := steps.send(outcome), dict):
                    outcome = await self._http.request(**step)
                else:
                    await asyncio.sleep(step)
            except httpx.TransportError as error:
                outcome = error
            except StopIteration as finished:
                return cast(Value, finished.value)


class AsyncModel:
    """`Model`, for asyncio."""

    def __init__(self, client: AsyncClient, tag: str) -> None:
        self._client = client
        self.tag = tag

    async def predict(self, image: ImageLike, **options: Unpack[ImageOptions]) -> Prediction:
        return await self._client._run(calls.predict(self.tag, image, options))

    async def predict_many(
        self, images: Iterable[ImageLike], **options: Unpack[ImageOptions]
    ) -> list[Prediction | TagserveError]:
        return await self._client._run(calls.predict_many(self.tag, images, options))

    async def stream(
        self, frames: Iterable[Frame] | AsyncIterable[Frame], **options: Unpack[ImageOptions]
    ) -> AsyncGenerator[tuple[Frame, Prediction | TagserveError], None]:
        async with aclosing(newest_async(frames)) as latest:
            async for frame in latest:
                answer, pause = await self._client._run(_predict_frame(self.tag, frame, options), retry=False)
                yield frame, answer
                await asyncio.sleep(pause)

    async def predict_tensors(
        self, tensors: Mapping[str, Any] | np.ndarray, **options: Unpack[TensorOptions]
    ) -> Outputs:
        return await self._client._run(calls.predict_tensors(self.tag, tensors, options))

    async def feedback(self, image: ImageLike, label: str | int, *, new_class: bool = False) -> str:
        return await self._client._run(calls.feedback(self.tag, image, label, new_class))

    async def describe(self) -> dict[str, Any]:
        return await self._client._run(calls.describe(self.tag))
