"""The Python clients of a running server."""

import asyncio
import os
import random
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

import httpx
import numpy as np

from deployments.contract.errors import TagserveError
from serve_app.client import calls
from serve_app.client.calls import Call, ImageLike, ImageOptions, TensorOptions, Value
from serve_app.client.connection import key_headers, no_answer, trusted
from serve_app.client.results import Outputs, Prediction
from serve_app.client.shared_http import SharedHttp

DEFAULT_URL = "http://127.0.0.1:8501"

Path = str | os.PathLike[str]

_CONNECT_SECONDS = 10
_LONGEST_SILENCE_SECONDS = 3600  # deadlines are the server's to keep; this only ends a dead link
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0


class _Connection:
    def __init__(self, url: str, retries: int, api_key: str | None, ca_file: Path | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._retries = retries
        self._headers = key_headers(api_key)
        self._ca_file = ca_file

    def _http_options(self) -> dict[str, Any]:
        address = httpx.URL(self.url)
        return {
            "base_url": self.url,
            "timeout": httpx.Timeout(_LONGEST_SILENCE_SECONDS, connect=_CONNECT_SECONDS),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=60),
            # A proxy from the environment could not reach this machine's loopback.
            "trust_env": address.host not in ("localhost", "127.0.0.1", "::1"),
            "headers": self._headers,
            "verify": trusted(self.url, self._ca_file),
        }

    def _pause_or_raise(self, outcome: httpx.Response | httpx.TransportError, attempt: int) -> float:
        """Only what the server has certainly not run is sent again."""
        if isinstance(outcome, httpx.Response):
            error = calls.failure(outcome, self.url)
            again = error.code in ("overloaded", "not_ready")
        else:
            error, again = no_answer(self.url, outcome), False
        if not again or attempt >= self._retries:
            raise error
        return min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2.0**attempt) * random.uniform(0.5, 1.5)


class Client(_Connection):
    """A server's models by tag: `client["animals"].predict("cat.jpg")`. Safe to share between threads.

    A request that the server refuses for now, because it is overloaded or still loading, is
    sent again up to `retries` times, with growing pauses. `api_key` defaults to `$TAGSERVE_API_KEY`.
    `ca_file` is a certificate to trust, for a server whose own is not publicly signed.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        retries: int = 12,
        api_key: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        super().__init__(url, retries, api_key, ca_file)
        self._http = SharedHttp(**self._http_options())

    def __getitem__(self, tag: str) -> "Model":
        return Model(self, tag)

    __iter__ = None  # or `in` would ask for the tags 0, 1, 2, ... for ever

    def models(self) -> dict[str, dict[str, Any]]:
        """By tag, what `GET /models` says of each."""
        return {each["tag"]: each for each in self._run(calls.get("/models"))["models"]}

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Call[Value]) -> Value:
        try:
            request = next(call)
            while True:
                try:
                    reply = self._send(request)
                except TagserveError as error:
                    request = call.throw(error)
                else:
                    request = call.send(reply)
        except StopIteration as finished:
            result: Value = finished.value
            return result

    def _send(self, request: dict[str, Any]) -> httpx.Response:
        attempt = 0
        while True:
            outcome: httpx.Response | httpx.TransportError
            try:
                outcome = self._http.request(**request)
                if outcome.is_success:
                    return outcome
            except httpx.TransportError as error:
                outcome = error
            time.sleep(self._pause_or_raise(outcome, attempt))
            attempt += 1


class Model:
    """One tag of a `Client`.

    Every call takes `version`, `version_label`, `signature` and `timeout` (seconds). Those for
    images also take `top_k` and `raw`.
    """

    def __init__(self, client: Client, tag: str) -> None:
        self._client = client
        self.tag = tag

    def predict(self, image: ImageLike, **options: Unpack[ImageOptions]) -> Prediction:
        """Takes a path, encoded bytes, a PIL image or uint8 RGB pixels. Raises `TagserveError`."""
        return self._client._run(calls.predict(self.tag, image, options))

    def predict_many(
        self, images: Iterable[ImageLike], **options: Unpack[ImageOptions]
    ) -> list[Prediction | TagserveError]:
        """In order, with an error in the place of a bad image."""
        return self._client._run(calls.predict_many(self.tag, images, options))

    def predict_tensors(
        self, tensors: Mapping[str, Any] | np.ndarray, **options: Unpack[TensorOptions]
    ) -> Outputs:
        """Feeds arrays by name, or the only input's array, untouched."""
        return self._client._run(calls.predict_tensors(self.tag, tensors, options))

    def describe(self) -> dict[str, Any]:
        """What `GET /models/{tag}` says."""
        return self._client._run(calls.describe(self.tag))


class AsyncClient(_Connection):
    """`Client`, for asyncio."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        retries: int = 12,
        api_key: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        super().__init__(url, retries, api_key, ca_file)
        self._http = httpx.AsyncClient(**self._http_options())

    def __getitem__(self, tag: str) -> "AsyncModel":
        return AsyncModel(self, tag)

    __iter__ = None

    async def models(self) -> dict[str, dict[str, Any]]:
        return {each["tag"]: each for each in (await self._run(calls.get("/models")))["models"]}

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, call: Call[Value]) -> Value:
        try:
            request = next(call)
            while True:
                try:
                    reply = await self._send(request)
                except TagserveError as error:
                    request = call.throw(error)
                else:
                    request = call.send(reply)
        except StopIteration as finished:
            result: Value = finished.value
            return result

    async def _send(self, request: dict[str, Any]) -> httpx.Response:
        attempt = 0
        while True:
            outcome: httpx.Response | httpx.TransportError
            try:
                outcome = await self._http.request(**request)
                if outcome.is_success:
                    return outcome
            except httpx.TransportError as error:
                outcome = error
            await asyncio.sleep(self._pause_or_raise(outcome, attempt))
            attempt += 1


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

    async def predict_tensors(
        self, tensors: Mapping[str, Any] | np.ndarray, **options: Unpack[TensorOptions]
    ) -> Outputs:
        return await self._client._run(calls.predict_tensors(self.tag, tensors, options))

    async def describe(self) -> dict[str, Any]:
        return await self._client._run(calls.describe(self.tag))
