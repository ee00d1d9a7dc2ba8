"""Raw TCP, and what holds across all protocols."""

import base64
import io
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.frames import all_replies, frame
from tests.support.images import encoded, pixels, png


def exchange(server, data):
    with server.open(server.tcp_port) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return all_replies(connection.makefile("rb"))


def test_many_requests_are_in_flight_on_one_connection_and_errors_are_frames(zoo, zoo_models):
    frames = [frame(seed, "shapes?top_k=1", png(seed)) for seed in range(600)]
    frames[3:3] = [
        frame(1000, "none", png(0)),
        frame(1001, "shapes", b"junk"),
        frame(1002, "shapes?top=1", png(0)),
    ]
    replies = exchange(zoo, b"".join(frames))
    by_id = {number: (status, body) for number, status, body in replies}
    assert len(by_id) == len(replies) == 603
    assert [(by_id[n][0], by_id[n][1]["error"]["code"]) for n in (1000, 1001, 1002)] == [
        (404, "unknown_model"),
        (400, "bad_image"),
        (400, "bad_request"),
    ]
    expected = np.max(zoo_models.shapes(np.stack([pixels(seed) for seed in range(600)]) / 127.5 - 1), axis=1)
    np.testing.assert_allclose(
        [by_id[seed][1]["predictions"][0]["classes"][0]["score"] for seed in range(600)], expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("data", "number", "status", "says"),
    [
        (frame(7, "shapes", png(0))[:-1], 7, 400, "cut off"),
        (frame(7, "shapes", png(0))[:12], 7, 400, "cut off"),
        (b"\0\0\0", 0, 400, "cut off"),
        (b"\0\0\0\7\0\6\xff\xff\xff\xffshapes", 7, 413, "--max-body-mb"),
        (b"POST /predict/shapes HTTP/1.1\r\n\r\n", int.from_bytes(b"POST"), 400, "no frame"),
    ],
    ids=range(5),
)
def test_a_broken_frame_gets_an_error_and_those_before_it_their_answers(zoo, data, number, status, says):
    replies = {each[0]: each[1:] for each in exchange(zoo, frame(1, "shapes", png(0)) + data)}
    assert {key: each[0] for key, each in replies.items()} == {1: 200, number: status}
    assert says in replies[number][1]["error"]["message"]


def test_the_same_photo_gives_the_same_scores_over_every_protocol(zoo, zoo_models):
    photo = encoded(pixels(5), "JPEG")
    expected = zoo_models.shapes(np.asarray(Image.open(io.BytesIO(photo)))[None] / 127.5 - 1)[0]
    answers = zoo.ask_each_protocol("shapes", photo)
    assert len(answers) == 6
    np.testing.assert_allclose(list(answers.values()), [expected] * 6, atol=1e-4)


def test_protocols_share_batches(zoo):
    """`patient` waits for its batch of three to fill."""
    image = {"b64": base64.b64encode(png(0)).decode()}
    with ThreadPoolExecutor() as pool:
        tcp = pool.submit(exchange, zoo, frame(1, "patient", png(0)))
        native = pool.submit(zoo.http.post, "/predict/patient", content=png(0))
        theirs = pool.submit(zoo.http.post, "/v1/models/patient:predict", json={"instances": [image]})
    assert tcp.result()[0][1] == 200
    assert all(reply.result().headers["server-timing"].endswith("batch;desc=3") for reply in (native, theirs))


def test_java_s_offer_of_http_2_loses_no_body(zoo):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    assert zoo.http.post("/v1/models/plain:predict", json={"inputs": 2}, headers=offer).json() == {
        "outputs": 3
    }
