"""Right answers, through a real server that holds every format at once."""

import base64
import io
import re
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

from serve_app.demo.digits import draw_digit
from tests.support import models
from tests.support.data import DATA, ROOT, needs_data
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


def test_the_demo_models(zoo, animals):
    assert zoo.client["animals"].predict(ROOT / "serve_app/demo/cat.jpg").label == "Egyptian cat"
    assert zoo.model("animals")["output"]["labels"] == 1000


def test_the_demo_digits(zoo):
    random = np.random.default_rng(7)
    answers = zoo.client["digits"].predict_many(draw_digit(number % 10, random) for number in range(100))
    assert sum(answer.label == str(number % 10) for number, answer in enumerate(answers)) >= 95


@needs_data
@pytest.mark.slow
def test_animals_agrees_with_keras_on_every_real_photo(zoo, animals):
    photos = sorted((DATA / "photos").iterdir())
    fitted = [
        ImageOps.fit(ImageOps.exif_transpose(Image.open(each)).convert("RGB"), (224, 224)) for each in photos
    ]
    batch = np.float32((np.float32(fitted) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    expected = keras.models.load_model(animals / "model.keras").predict(batch, 16, verbose=0)
    best = [answer.classes[0] for answer in zoo.client["animals"].predict_many(photos)]
    assert [each.index for each in best] == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose([each.score for each in best], expected.max(axis=1), atol=1e-4)
    assert (
        np.mean([each.index == int(photo.name[:3]) for each, photo in zip(best, photos, strict=True)]) > 0.6
    )


@needs_data
@pytest.mark.parametrize("tag", ["age", "emotion", "fsrcnn", "mnist", "mtcnn"])
def test_real_models_match_their_stored_outputs(zoo, tag):
    folder = DATA / "expected" / tag
    expected = dict(np.load(folder / "outputs.npz"))
    if tag == "mnist":
        expected = {"output_0": expected["dense"]}  # Keras 3's own name for it in an export
    got = zoo.client[tag].predict_tensors(np.load(folder / "inputs.npz"))
    rows = zoo.client[tag].predict_many(sorted(folder.glob("image_*.png")), raw=True)
    for name, want in expected.items():
        tolerance = 1e-4 * max(1, np.abs(want).max())
        np.testing.assert_allclose(got[name], want, atol=tolerance)
        from_images = rows[0].outputs[name] if tag == "mtcnn" else [row.outputs[name] for row in rows]
        np.testing.assert_allclose(from_images, want, atol=tolerance)


@needs_data
def test_real_models_answer_in_their_own_kinds(zoo):
    def ask(tag):
        return zoo.client[tag].predict(DATA / "expected" / tag / "image_0.png")

    y1, x1, y2, x2 = np.load(DATA / "expected/mtcnn/outputs.npz")["box"][0]
    (face,) = ask("mtcnn").boxes
    assert (face.x1, face.y1, face.x2, face.y2) == pytest.approx(
        (x1, y1, x2, y2), abs=0.01
    ) and face.score > 0.9
    assert opened(ask("fsrcnn").image).size == (112, 80)
    assert not ask("age").classes and ask("age").outputs["pred_a"].shape == (1,)


def test_a_trained_ocr_model_reads_rendered_digits(zoo):
    texts = ["7", "2026", "00110", "98", "31415"]
    assert [each.text for each in zoo.client["reader"].predict_many(map(models.rendered, texts))] == texts


def test_a_tf1_ocr_checkpoint_returns_text(zoo):
    texts = ["cab", "a", "bbccaa", "abc"]
    assert [each.text for each in zoo.client["checkpoint"].predict_many(map(models.stripes, texts))] == texts


def test_a_frozen_graph_with_a_training_switch_serves_with_no_settings(zoo, zoo_models):
    answer = zoo.client["faces"].predict(png(1))
    np.testing.assert_allclose(
        answer.outputs["embeddings"], zoo_models.faces(pixels(1)[None] / 255)[0], atol=1e-4
    )


def test_a_keras_2_file_serves_beside_keras_3_files(zoo, zoo_models):
    (got,) = zoo.client["old"].predict(png(1), raw=True).outputs.values()
    np.testing.assert_allclose(got, zoo_models.old(pixels(1)[None] / 255)[0], atol=1e-4)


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
    assert "WARNING model=old version=1 old: Preprocessing is guessed" in zoo.output
    assert zoo.model("old")["preprocessing"]["origin"] == "guessed"
    assert "guessed" in zoo.client["old"].predict(png(0)).warnings[0]
    assert "warnings" not in zoo.http.post("/predict/shapes", content=png(0)).json()


def test_int8_keeps_the_top_class_and_shows_its_figures(zoo, zoo_models):
    seeds, about = range(2000, 2300), zoo.model("quick")
    expected = np.argmax(zoo_models.quick(np.stack([pixels(seed) for seed in seeds]) / 255), axis=1)
    answers = zoo.client["quick"].predict_many(map(png, seeds))
    assert np.mean([each.classes[0].index for each in answers] == expected) >= 0.99
    assert about["replicas"][0]["precision"] == "int8" and about["int8"]["photos"] == 150
    assert zoo.metric("int8_agreement", model="quick") == about["int8"]["agreement"] >= 0.99
    share = zoo.metric("rechecked_images_total", model="quick") / zoo.metric("images_total", model="quick")
    assert 0 < share == pytest.approx(about["int8"]["rechecked"], abs=0.1)
