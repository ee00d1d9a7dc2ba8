"""Each image gets its own `inputs`, however `predict_many` divides the call."""

import httpx
import numpy as np
import pytest

from serve_app import Client, TagserveError
from tests.support.echo import Echo


@pytest.fixture
def client():
    server = Echo()

    def send(request):
        assert len(str(request.url)) < 2**16 - 1000
        status, headers, body = server.post(request.url.raw_path.decode(), request.read(), **request.headers)
        return httpx.Response(status, headers=headers, content=body)

    with Client() as client:
        client._http = httpx.Client(base_url=client.url, transport=httpx.MockTransport(send))
        yield client


def echoed(client, tag, images, value):
    answers = client[tag].predict_many(iter(images), inputs={"age": value})
    return [
        each.code if isinstance(each, TagserveError) else each.outputs["age"][0].tolist() for each in answers
    ]


def test_more_images_than_one_request_takes(client):
    assert echoed(client, "aged", [b"image"] * 257, np.arange(257)) == [[at] for at in range(257)]
    assert echoed(client, "aged", [b"image"] * 257, 7) == [[7]] * 257


def test_a_missing_file_keeps_its_place(client, tmp_path):
    images = [b"image", tmp_path / "none.jpg", b"image"]
    assert echoed(client, "aged", images, [1, 2, 3]) == [[1], "bad_image", [3]]
    assert echoed(client, "listed", images, [1, 2, 3]) == [[1, 2, 3], "bad_image", [1, 2, 3]]


def test_rows_that_would_overfill_a_url(client):
    rows = np.random.default_rng(0).random((200, 40), np.float32)
    np.testing.assert_array_equal(np.float32(echoed(client, "listed", [b"image"] * 200, rows)), rows)


def test_too_few_values_are_not_used_twice(client):
    with pytest.raises(TagserveError, match="one for each"):
        echoed(client, "aged", [b"image"] * 512, np.arange(256))
