"""The router's methods for callers inside Ray."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deployments.contract.errors import TagserveError
from deployments.contract.images import as_image
from deployments.contract.request import DEFAULT_TOP_K, Prediction, Request, Result
from deployments.contract.signature import Tensors
from deployments.contract.tensors import as_tensors
from deployments.monitoring.trace import GONE
from deployments.router.core import Core


class HandleApi:
    """The methods without an underscore are the public interface of the handle."""

    _core: Core

    async def predict(
        self,
        tag: str,
        image: Any,
        *,
        top_k: int = DEFAULT_TOP_K,
        version: int | None = None,
        version_label: str | None = None,
        signature: str | None = None,
        raw: bool = False,
        timeout: float | None = None,
        inputs: dict[str, Any] | None = None,
        threshold: float | None = None,
    ) -> Prediction:
        """Takes encoded bytes, a PIL image or uint8 RGB pixels."""
        with self._traced("predict"):
            request = Request(
                tag, [as_image(image)], None, version, version_label, signature, top_k, raw, timeout
            )
            request.extra_inputs = _extra_inputs(inputs, threshold)
            result = await self._core.dispatcher.dispatch(request)
            if isinstance(result.predictions[0], TagserveError):
                raise result.predictions[0]
            return _plain(result)[0]

    async def predict_many(
        self,
        tag: str,
        images: list[Any],
        *,
        top_k: int = DEFAULT_TOP_K,
        version: int | None = None,
        version_label: str | None = None,
        signature: str | None = None,
        raw: bool = False,
        timeout: float | None = None,
        inputs: dict[str, Any] | None = None,
        threshold: float | None = None,
    ) -> list[Prediction]:
        """Answers each image. A bad one has `{"error": {"code": ..., "message": ...}}` in its place."""
        with self._traced("predict_many"):
            if isinstance(images, bytes | str):
                raise TagserveError("bad_request", "predict_many takes a list. For one image, call predict.")
            images = [as_image(image) for image in images]
            request = Request(tag, images, None, version, version_label, signature, top_k, raw, timeout)
            request.extra_inputs = _extra_inputs(inputs, threshold)
            return _plain(await self._core.dispatcher.dispatch(request))

    async def predict_tensors(
        self,
        tag: str,
        tensors: Any,
        *,
        version: int | None = None,
        version_label: str | None = None,
        signature: str | None = None,
        timeout: float | None = None,
    ) -> Tensors:
        """Takes arrays by name, or the only input's array, and feeds them untouched."""
        with self._traced("predict_tensors"):
            request = Request(
                tag, [], as_tensors(tensors), version, version_label, signature, 1, True, timeout
            )
            return (await self._core.dispatcher.dispatch(request)).outputs()

    @contextmanager
    def _traced(self, method: str) -> Iterator[None]:
        trace = self._core.monitor.begin("handle", method)
        try:
            yield
        except asyncio.CancelledError:
            trace.outcome = GONE
            raise
        except Exception as error:
            trace.fail(error)
            raise
        finally:
            self._core.monitor.end(trace)


def _plain(result: Result) -> list[Prediction]:
    about = result.about
    return [
        each.to_dict() if isinstance(each, TagserveError) else each | about for each in result.predictions
    ]


def _extra_inputs(inputs: dict[str, Any] | None, threshold: float | None) -> dict[str, Any]:
    return (inputs or {}) | ({} if threshold is None else {"threshold": threshold})
