"""What the two clients say and how they read replies, with no I/O of their own.

Each call is a generator that yields HTTP requests and is sent their replies, so that the
blocking and the asynchronous client are one piece of logic.
"""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict, TypeVar
from urllib.parse import quote

import httpx
import numpy as np
import orjson
from PIL import Image as Pillow

from deployments.contract import npz
from deployments.contract.access import REQUEST_ID
from deployments.contract.errors import TagserveError
from deployments.contract.images import OpenFile, as_image, encode, from_pixels, refusal_of_url
from serve_app.client.connection import checked_headers
from serve_app.client.inputs import Inputs
from serve_app.client.results import Outputs, Prediction, read_predictions

Value = TypeVar("Value")
Call = Generator[dict[str, Any], httpx.Response, Value]
ImageLike = str | os.PathLike[str] | bytes | OpenFile | Pillow.Image | np.ndarray

# Longer lists go in several requests, so that memory stays flat and deadlines stay fair.
_REQUEST_IMAGES = 256
_REQUEST_BYTES = 64 * 2**20


class TensorOptions(TypedDict, total=False):
    version: int | None
    version_label: str | None
    signature: str | None
    timeout: float | None
    request_id: str | None
    headers: Mapping[str, str] | None


class ImageOptions(TensorOptions, total=False):
    top_k: int
    threshold: float | None
    raw: bool
    inputs: dict[str, Any]
    """Values for the model's inputs beside the image."""


def get(path: str) -> Call[Any]:
    reply = yield {"method": "GET", "url": path}
    return orjson.loads(reply.content)


def fresh_look(seconds: float) -> Call[Any]:
    """Ends once the server has taken up what is in its models folder now."""
    yield {"method": "GET", "url": "/models", "params": {"fresh": "true"}, "timeout": max(1, seconds)}
    return True


def describe(tag: str) -> Call[dict[str, Any]]:
    return get(f"/models/{quote(tag, safe='')}")


def predict(tag: str, image: ImageLike, options: ImageOptions) -> Call[Prediction]:
    (result,) = yield from predict_many(tag, [image], options)
    if isinstance(result, TagserveError):
        raise result
    return result


def predict_many(
    tag: str, images: Iterable[ImageLike], options: ImageOptions
) -> Call[list[Prediction | TagserveError]]:
    if isinstance(images, str | bytes | os.PathLike | OpenFile | Pillow.Image):
        raise TypeError("predict_many takes several images. For one, call predict.")
    inputs = Inputs(options.get("inputs") or {})
    if inputs.lists:
        inputs.count = len(images := list(images))
    results: list[Prediction | TagserveError] = []
    for part in _parts(map(_encoded, images), inputs.most_images()):
        # An empty file holds an unreadable one's place, or the later images would get the wrong inputs.
        sent = [at for at, each in enumerate(part) if isinstance(each, bytes) or inputs.lists]
        files = [each if isinstance(each := part[at], bytes) else b"" for at in sent]
        own: ImageOptions = {**options, "inputs": inputs.of(len(results), len(part))}
        answers: list[Prediction | TagserveError] = []
        try:
            if files:
                reply = yield _post(tag, own, ImageOptions, _multipart(files))
                answers = read_predictions(orjson.loads(reply.content), reply.headers)
        except TagserveError as error:
            # The server fails a request of one image for what would be that image's error.
            if len(files) > 1 or error.code not in ("bad_image", "too_large", "model_error"):
                raise
            answers = [error]
        by_place = dict(zip(sent, answers, strict=True))
        results += [by_place[at] if isinstance(each, bytes) else each for at, each in enumerate(part)]
    return results


def predict_tensors(tag: str, tensors: Any, options: TensorOptions) -> Call[Outputs]:
    from deployments.contract.tensors import as_tensors

    body = {"content": npz.write_npz(as_tensors(tensors)), "headers": {"accept": npz.NPZ_TYPE}}
    reply = yield _post(tag, options, TensorOptions, body)
    arrays = {name: np.array(array) for name, array in npz.read_npz(reply.content).items()}
    return Outputs(arrays, reply.headers)


def feedback(tag: str, image: ImageLike, label: str | int, new_class: bool) -> Call[str]:
    if isinstance(file := _encoded(image), TagserveError):
        raise file
    if not isinstance(label, str | Integral):
        raise TagserveError("bad_request", f"The label is {label!r}. Give a text, or a class's number.")
    request = {"method": "POST", "url": f"/feedback/{quote(tag, safe='')}"}
    reply = yield request | {"params": {"label": str(label), "new_class": new_class}} | _multipart([file])
    return str(orjson.loads(reply.content)["id"])


def failure(reply: httpx.Response, url: str) -> TagserveError:
    try:
        error = orjson.loads(reply.content)["error"]
        refusal = TagserveError(error["code"], error["message"])
        refusal.request_id = reply.headers.get("x-request-id", "")
        return refusal
    except (ValueError, KeyError, TypeError):
        message = f"{url} answered {reply.status_code}, and not as tagserve does. Check the address."
        return TagserveError("unavailable", message)


def _post(tag: str, options: TensorOptions, known: Any, body: dict[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    headers = checked_headers(given.pop("headers", {}))
    headers.update(body.get("headers"))
    if (request_id := given.pop("request_id", None)) is not None:
        if not REQUEST_ID.fullmatch(str(request_id).encode()):
            message = "A request id has 1 to 128 letters, digits and the signs _ . : = + / -"
            raise TagserveError("bad_request", f"{message}, unlike {request_id!r}.")
        headers["x-request-id"] = str(request_id)
    given |= given.pop("inputs", {})
    url = f"/predict/{quote(tag, safe='')}"
    return body | {"method": "POST", "url": url, "params": given, "headers": headers}


def _multipart(files: list[bytes]) -> dict[str, Any]:
    """Builds the body. Only a lone JPEG goes bare, as the server could take others for JSON or a tensor."""
    if len(files) == 1 and files[0].startswith(b"\xff\xd8\xff"):
        return {"content": files[0]}
    boundary = os.urandom(16).hex()
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="-"\r\n\r\n'.encode()
    pieces = [piece for file in files for piece in (head, file, b"\r\n")]
    return {
        "content": b"".join([*pieces, f"--{boundary}--\r\n".encode()]),
        "headers": {"content-type": f"multipart/form-data; boundary={boundary}"},
    }


def _encoded(image: ImageLike) -> bytes | TagserveError:
    try:
        if isinstance(image, str | os.PathLike):
            return Path(image).read_bytes()
        value = as_image(image)
        return encode(from_pixels(value)) if isinstance(value, np.ndarray) else value
    except OSError as error:
        message = f"{error.filename} can't be read: {error.strerror}."
        return refusal_of_url(image) or TagserveError("bad_image", message)
    except TagserveError as error:
        return error


def _parts(images: Iterable[bytes | TagserveError], most: int) -> Iterator[list[bytes | TagserveError]]:
    part: list[bytes | TagserveError] = []
    size = 0
    for image in images:
        part.append(image)
        size += len(image) if isinstance(image, bytes) else 0
        if len(part) >= min(most, _REQUEST_IMAGES) or size >= _REQUEST_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
