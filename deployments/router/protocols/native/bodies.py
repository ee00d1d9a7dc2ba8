"""The bodies that `POST /predict/{tag}` takes, told apart by their content."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from deployments.codecs.json_reader import from_base64, read_object
from deployments.contract.errors import TagserveError
from deployments.contract.images import refusal_of_url
from deployments.contract.limits import Limits
from deployments.contract.npz import NPY_MAGIC, is_npz, read_npy, read_npz
from deployments.contract.request import Image
from deployments.contract.signature import Tensors

_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200},", re.IGNORECASE)
# curl gives every body this form's Content-Type, so only the content can tell.
_FORM_WITH_DATA_URL = re.compile(rb"(?:[!-%'-~]{1,1000}&){0,16}[\w.%+-]{1,100}=data(?::|%3A)", re.IGNORECASE)
_LONGEST_FIELD = 256
_MOST_FIELDS = 16


_Field = tuple[str | None, bytes]
"""Of a form. A file has no name."""


@dataclass
class Body:
    images: list[Image | TagserveError] = field(default_factory=list)
    tensors: Tensors | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Form fields and JSON keys, which count as query parameters."""


def parse_body(data: bytes, content_type: str, limits: Limits) -> Body:
    if not data:
        message = "The body is empty. Send an image, as in `curl --data-binary @cat.jpg`."
        raise TagserveError("bad_image", message)
    if content_type[:10].lower() == "multipart/":
        return _form(_multipart(data, content_type, limits))
    if _FORM_WITH_DATA_URL.match(data):
        limits.check_images(data.count(b"&") - _MOST_FIELDS)
        # A space was base64's plus, which its sender did not escape.
        fields = parse_qsl(data.decode("latin-1"))
        return _form(
            [
                (name, (text.replace(" ", "+") if text[:5] == "data:" else text).encode())
                for name, text in fields
            ]
        )
    if data.startswith(NPY_MAGIC):
        return Body(tensors={"": read_npy(data)})
    if is_npz(data):
        return Body(tensors=read_npz(data, limits))
    return _json(data, limits) if _JSON.match(data) else Body([_image(data)])


def _image(content: bytes) -> bytes | TagserveError:
    return _decoded(content.decode("latin-1").strip()) if _DATA_URL.match(content) else content


def _json(data: bytes, limits: Limits) -> Body:
    value = read_object(data, limits)
    images = value.pop("images", None)
    if not isinstance(images, list) or not images:
        _refuse_urls([images, *value.values()])
        expected = 'Send {"images": ["<base64>", ...]}, or the image\'s own bytes.'
        raise TagserveError("bad_request", f"The JSON has no list of images. {expected}")
    limits.check_images(len(images))
    options = {key: each for key, each in value.items() if each is not None}
    return Body([_decoded(image) for image in images], options=options)


def _decoded(image: object) -> bytes | TagserveError:
    try:
        if isinstance(image, str):
            return from_base64(image)
    except ValueError:
        pass
    message = "This entry is not base64. Encode the image file's bytes."
    return refusal_of_url(image) or TagserveError("bad_image", message)


def _refuse_urls(values: Iterable[object]) -> None:
    for refusal in filter(None, map(refusal_of_url, values)):
        raise refusal


def _multipart(data: bytes, content_type: str, limits: Limits) -> list[_Field]:
    parts: list[tuple[list[bytes], list[bytes]]] = []
    ended = []

    def begin_part() -> None:
        limits.check_images(len(parts) - _MOST_FIELDS)
        parts.append(([], []))

    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1].get(b"boundary", b""),
            {
                "on_part_begin": begin_part,
                "on_header_value": lambda chunk, start, end: parts[-1][0].append(chunk[start:end]),
                "on_part_data": lambda chunk, start, end: parts[-1][1].append(chunk[start:end]),
                "on_end": lambda: ended.append(True),
            },
        )
        parser.write(data)
    except (FormParserError, ValueError):
        ended.clear()
    if not ended:
        message = "The multipart body is cut short, or its boundary is not the one in Content-Type."
        raise TagserveError("bad_request", message)
    fields: list[_Field] = []
    for headers, chunks in parts:
        disposition = next((value for value in headers if value.startswith(b"form-data")), b"")
        names = parse_options_header(disposition)[1]
        is_named = b"name" in names and b"filename" not in names
        fields.append((names[b"name"].decode(errors="replace") if is_named else None, b"".join(chunks)))
    return fields


def _form(fields: list[_Field]) -> Body:
    body = Body()
    for name, content in fields:
        if (
            name is not None
            and len(content) <= _LONGEST_FIELD
            and content.isascii()
            and not _DATA_URL.match(content)
        ):
            body.options[name] = content.decode()
        else:
            body.images.append(_image(content))
    if not body.images:
        _refuse_urls(body.options.values())
        raise TagserveError("bad_image", "The form has no file. Attach one, as in `curl -F image=@cat.jpg`.")
    return body
