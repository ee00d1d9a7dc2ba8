"""The bodies that `POST /predict/{tag}` takes, told apart by their content."""

import base64
import binascii
import re
from dataclasses import dataclass, field

import orjson
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from deployments.contract.errors import TagserveError
from deployments.contract.npz import NPY_MAGIC, is_npz, read_npy, read_npz
from deployments.contract.request import Image
from deployments.contract.signature import Tensors

_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_DATA_URL = re.compile(r"data:[^,]{0,100},")
_URL_SAFE = str.maketrans("-_", "+/", " \r\n")
_LONGEST_FIELD = 256


@dataclass
class Body:
    images: list[Image | TagserveError] = field(default_factory=list)
    tensors: Tensors | None = None
    options: dict[str, str] = field(default_factory=dict)
    """Form fields and JSON keys, which count as query parameters."""


def parse_body(data: bytes, content_type: str, max_bytes: float) -> Body:
    if not data:
        message = "The body is empty. Send an image, as in `curl --data-binary @cat.jpg`."
        raise TagserveError("bad_image", message)
    if content_type[:10].lower() == "multipart/":
        return _multipart(data, content_type)
    if data.startswith(NPY_MAGIC):
        return Body(tensors={"": read_npy(data)})
    if is_npz(data):
        return Body(tensors=read_npz(data, max_bytes))
    return _json(data) if _JSON.match(data) else Body([data])


def from_base64(text: str) -> bytes:
    """Also as browsers and other tools write it: a data URL, wrapped, URL-safe or unpadded."""
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        prefix = _DATA_URL.match(text)
        plain = text[prefix.end() if prefix else 0 :].translate(_URL_SAFE).rstrip("=")
        return base64.b64decode(plain + "=" * (-len(plain) % 4), validate=True)


def _json(data: bytes) -> Body:
    expected = 'Send {"images": ["<base64>", ...]}, or the image\'s own bytes.'
    try:
        value = orjson.loads(data.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise TagserveError("bad_request", f"The JSON can't be read: {error}. {expected}") from None
    images = value.pop("images", None) if isinstance(value, dict) else None
    if not isinstance(images, list) or not images:
        raise TagserveError("bad_request", f"The JSON has no list of images. {expected}")
    options = {key: str(each) for key, each in value.items() if each is not None}
    return Body([_decoded(image) for image in images], options=options)


def _decoded(image: object) -> bytes | TagserveError:
    try:
        if isinstance(image, str):
            return from_base64(image)
    except (binascii.Error, ValueError):
        pass
    return TagserveError("bad_image", "This entry is not base64. Encode the image file's bytes.")


def _multipart(data: bytes, content_type: str) -> Body:
    parts: list[tuple[list[bytes], list[bytes]]] = []
    ended = []
    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1].get(b"boundary", b""),
            {
                "on_part_begin": lambda: parts.append(([], [])),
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
    body = Body()
    for headers, chunks in parts:
        disposition = next((value for value in headers if value.startswith(b"form-data")), b"")
        names, content = parse_options_header(disposition)[1], b"".join(chunks)
        is_field = b"filename" not in names and len(content) <= _LONGEST_FIELD and content.isascii()
        if is_field and b"name" in names:
            body.options[names[b"name"].decode(errors="replace")] = content.decode()
        else:
            body.images.append(content)
    if not body.images:
        raise TagserveError("bad_image", "The form has no file. Attach one, as in `curl -F image=@cat.jpg`.")
    return body
