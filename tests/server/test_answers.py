"""Right answers, through a real server."""

import base64
import io
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from tests.support.images import encoded, opened, pixels, png


def test_32_threads_on_two_models_get_what_keras_gives_and_batches_form(zoo, zoo_models):
    images = np.stack([pixels(seed) for seed in range(640)])
    expected = {
        "shapes": zoo_models.shapes(images / 127.5 - 1),
        "exported": zoo_models.exported(images / 255),
    }

    def ask(number):
        tag = ("shapes", "exported")[number % 2]
        reply = zoo.http.post(f"/predict/{tag}", content=encoded(images[number]))
        scores = {each["index"]: each["score"] for each in reply.json()["predictions"][0]["classes"]}
        np.testing.assert_allclose([scores[index] for index in range(4)], expected[tag][number], atol=1e-4)
        return tag, int(re.search(r"batch;desc=(\d+)", reply.headers["server-timing"])[1])

    with ThreadPoolExecutor(32) as pool:
        batches = list(pool.map(ask, range(640)))
    assert {tag for tag, rows in batches if rows > 1} == {"shapes", "exported"}
    assert [zoo.model(tag)["engine"] for tag in expected] == ["openvino", "tensorflow"]


def test_a_channels_first_saved_model_takes_a_jpeg(zoo):
    jpeg = encoded(np.full((50, 70, 3), (250, 120, 10), np.uint8), "JPEG", quality=100)
    np.testing.assert_allclose(zoo.client["planes"].predict(jpeg).outputs["y"], [250, 120, 10], atol=2)


def test_only_a_model_that_asks_for_fast_decode_gets_a_jpeg_at_reduced_scale(zoo):
    jpeg = encoded(Image.fromarray(pixels(4, 40, 40)).resize((320, 320)), "JPEG")

    def fed(tag):
        (prediction,) = zoo.http.post(f"/predict/{tag}?preview=true", content=jpeg).json()["predictions"]
        return opened(base64.b64decode(prediction["preview"]["image"]))

    whole, eighth = (Image.open(io.BytesIO(jpeg)) for _ in range(2))
    eighth.draft(None, (40, 40))
    exact, fast = (each.resize((16, 16), Image.Resampling.BILINEAR) for each in (whole, eighth))
    assert not np.array_equal(exact, fast)
    np.testing.assert_array_equal(fed("exported"), exact)
    np.testing.assert_array_equal(fed("planes"), fast)


def test_a_request_larger_than_a_batch_comes_back_in_order(zoo):
    rows = np.arange(1000, dtype=np.float32)[:, None, None, None] + np.zeros((3, 16, 16), np.float32)
    np.testing.assert_allclose(zoo.client["planes"].predict_tensors(rows)["y"][:, 0], range(1000), rtol=1e-5)
    answers = zoo.client["planes"].predict_many(
        np.full((16, 16, 3), number % 256, np.uint8) for number in range(1000)
    )
    assert [round(each.outputs["y"][0]) for each in answers] == [number % 256 for number in range(1000)]


def test_an_unknown_scale_refuses_photos_on_every_protocol_and_answers_tensors(zoo, zoo_models):
    question = zoo.model("unscaled")["question"]
    parts = "`tagserve calibrate unscaled --write`", "unscaled/model.yaml", "`image: {scale: -1..1}`"
    assert all(each in question for each in parts) and str(zoo_models.folder) not in question
    assert f"WARNING model=unscaled version=1 unscaled: {question}" in zoo.output
    reply = zoo.http.post("/predict/unscaled?format=npy", content=png(0))
    assert (reply.status_code, reply.json()["error"]) == (
        409,
        {"code": "unknown_preprocessing", "message": question},
    )
    for protocol, outcome in zoo.ask_each_protocol("unscaled", png(0)).items():
        assert outcome.args[0] in (409, "FAILED_PRECONDITION") and question in outcome.args[1], protocol
    np.testing.assert_array_equal(
        zoo.client["unscaled"].predict_tensors(pixels(1)[None])["output_0"], pixels(1)[None]
    )
