"""The native HTTP API."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import parse_headers

import jsonschema
import numpy as np
import pytest

from tests.support.images import pixels, png


def npy(array):
    np.save(buffer := io.BytesIO(), array, allow_pickle=True)
    return buffer.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def error_of(reply, status, code):
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code), reply.text
    return reply.json()["error"]["message"]


def post_header(path, body, *lines):
    return "\r\n".join([f"POST {path} HTTP/1.1", f"content-length: {len(body)}", *lines, "", ""]).encode()


def next_reply(stream, has_body=True):
    status, headers = int(stream.readline().split()[1]), parse_headers(stream)
    return status, json.loads(stream.read(int(headers["content-length"]))) if has_body else None


@pytest.mark.parametrize(
    "body",
    [
        {"content": png(1)},
        {"content": png(1), "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": png(1), "headers": {"content-type": "application/json"}},
        {"content": iter([png(1)[:50], png(1)[50:]])},
        {"files": {"anything": ("a.png", png(1))}, "data": {"top_k": "5"}},
        {"json": {"images": [b64(png(1))]}},
        {
            "json": {
                "images": ["data:image/png;base64," + base64.urlsafe_b64encode(png(1)).decode().rstrip("=")]
            }
        },
        {"content": npy(pixels(1)[None] / 127.5 - 1)},
    ],
    ids=["bare", "as curl labels it", "mislabelled", "chunked", "multipart", "json", "data url", "npy"],
)
def test_every_form_of_body_gives_the_same_reply(zoo, zoo_models, body):
    scores = np.asarray(zoo_models.shapes(pixels(1)[None] / 127.5 - 1))[0]
    classes = [
        {
            "index": index,
            "label": ["a", "b", "c", "<d>"][index],
            "score": pytest.approx(scores[index], abs=1e-4),
        }
        for index in np.argsort(-scores)
    ]
    assert zoo.http.post("/predict/shapes", **body).json() == {
        "model": "shapes",
        "version": 1,
        "predictions": [{"classes": classes}],
    }


def test_among_several_images_a_bad_one_gets_an_error_in_its_place(zoo):
    alone = [
        zoo.http.post("/predict/shapes?top_k=1", content=png(seed)).json()["predictions"][0]
        for seed in (1, 2)
    ]
    forms = [
        {"files": [("f", ("x", data)) for data in (png(1), b"junk", png(2))]},
        {"json": {"images": [b64(png(1)), "not base64!", b64(png(2))]}},
    ]
    for body in forms:
        first, bad, last = zoo.http.post("/predict/shapes?top_k=1", **body).json()["predictions"]
        assert bad["error"]["code"] == "bad_image"
        for got, expected in zip((first, last), alone, strict=True):
            assert got["classes"] == [pytest.approx(expected["classes"][0], abs=1e-5)]


def test_a_body_that_is_no_image_is_a_400_and_harms_nobody(zoo):
    bodies = [b"hello" if number % 3 == 0 else png(number) for number in range(150)]
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda body: zoo.http.post("/predict/shapes", content=body), bodies))
    assert [reply.status_code for reply in replies] == [400, 200, 200] * 50
    assert "not an image" in error_of(replies[0], 400, "bad_image")


def test_a_caller_that_asks_before_sending_is_told_to_go_on_or_spared_the_upload(zoo):
    """As curl does for a large photo."""
    with zoo.open(zoo.port) as connection, connection.makefile("rb") as replies:
        connection.sendall(post_header("/predict/shapes", png(1), "expect: 100-continue"))
        assert next_reply(replies, has_body=False)[0] == 100
        connection.sendall(png(1))
        status, body = next_reply(replies)
        assert (status, len(body["predictions"])) == (200, 1)
        connection.sendall(post_header("/predict/none", png(1), "expect: 100-continue"))
        assert next_reply(replies)[0] == 404


def test_pipelined_requests_are_answered_in_order_and_head_has_no_body(zoo):
    tags = ["shapes", "none", "exported"]
    posts = [post_header(f"/predict/{tag}", png(1)) + png(1) for tag in tags]
    with zoo.open(zoo.port) as connection, connection.makefile("rb") as replies:
        connection.sendall(b"HEAD /models HTTP/1.1\r\n\r\n" + b"".join(posts))
        assert next_reply(replies, has_body=False)[0] == 200
        got = [next_reply(replies) for _ in tags]
    assert [(status, body.get("model")) for status, body in got] == [
        (200, "shapes"),
        (404, None),
        (200, "exported"),
    ]


def test_an_unknown_tag_is_a_404_that_lists_the_tags(zoo):
    message = error_of(zoo.http.post("/predict/shape", content=png(0)), 404, "unknown_model")
    assert "exported" in message and "Did you mean 'shapes'" in message


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "says"),
    [
        ("shapes", b"", 400, "bad_image", "empty"),
        ("shapes", b'{"image": 1}', 400, "bad_request", "no list of images"),
        ("shapes", b'{"images": [', 400, "bad_request", "JSON Parse error"),
        ("shapes", npy(np.zeros((16, 16, 3))), 400, "bad_tensor", "Add the batch axis"),
        ("shapes", npy(np.array([{}])), 400, "bad_tensor", "neither numbers nor strings"),
        ("shapes", npy(np.zeros((1, 16, 16, 3)))[:-9], 400, "bad_tensor", "don't make"),
        ("shapes?top_k=0", png(0), 400, "bad_request", "1 or more"),
        ("shapes?top_k=few", png(0), 400, "bad_request", "whole number"),
        ("shapes?topk=1", png(0), 400, "bad_request", "Did you mean 'top_k'"),
        ("shapes?signature=x", png(0), 400, "unknown_signature", "serving_default"),
        ("shapes?version=2", png(0), 404, "unknown_version", "These are: 1"),
        ("exported?version_label=beta", png(0), 404, "unknown_label", "stable"),
        ("jpegs?signature=serving_default", png(0), 400, "bad_request", "takes no images"),
        ("broken", png(0), 503, "load_failed", "broken.keras (11 bytes) is not a Keras file"),
        ("..%2F..%2Fetc", png(0), 404, "unknown_model", "The tags are"),
    ],
    ids=range(15),
)
def test_errors_name_their_cause(zoo, path, body, status, code, says):
    assert says in error_of(zoo.http.post(f"/predict/{path}", content=body), status, code)


def test_outputs_as_npy(zoo, zoo_models):
    reply = zoo.http.post("/predict/exported?format=npy", files=[("f", ("x", png(seed))) for seed in (1, 2)])
    np.testing.assert_allclose(
        np.load(io.BytesIO(reply.content)),
        zoo_models.exported(np.stack([pixels(1), pixels(2)]) / 255),
        atol=1e-4,
    )


def test_models_says_how_each_is_served_or_why_not(zoo):
    listed = {each["tag"]: each for each in zoo.http.get("/models").json()["models"]}
    shapes = listed["shapes"]
    assert (shapes["state"], shapes["version"], shapes["preprocessing"]["scale"]) == ("ready", 1, "-1..1")
    assert shapes["signatures"]["serving_default"]["inputs"] == {
        "image": {"dtype": "float32", "shape": [None, 16, 16, 3]}
    }
    (replica,) = shapes["replicas"]
    assert (replica["gpu"], replica["device"]) == (None, "cpu")
    assert [replica["pid"]] == [each.pid for each in zoo.find("shapes")]
    assert [tag for tag, each in listed.items() if each["state"] != "ready"] == ["broken"]
    assert "damaged" in listed["broken"]["reason"]


def test_health(zoo):
    assert zoo.http.get("/healthz").is_success and zoo.http.get("/readyz").is_success


def test_replies_are_as_the_openapi_description_says(zoo):
    spec = zoo.http.get("/openapi.json").json()
    replies = {
        "Predictions": zoo.http.post(
            "/predict/exported", files=[("f", ("x", data)) for data in (png(0), b"x")]
        ),
        "Model": zoo.http.get("/models/broken"),
        "Failure": zoo.http.get("/models/none"),
    }
    for name, reply in replies.items():
        jsonschema.validate(reply.json(), spec | {"$ref": f"#/components/schemas/{name}"})
