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


def test_a_guess_is_said_at_start_in_models_and_in_the_reply(zoo):
    assert "WARNING model=exported version=7 exported: Preprocessing is guessed" in zoo.output
    assert zoo.model("exported")["preprocessing"]["origin"] == "guessed"
    assert "guessed" in zoo.client["exported"].predict(png(0)).warnings[0]
    assert "warnings" not in zoo.http.post("/predict/shapes", content=png(0)).json()
