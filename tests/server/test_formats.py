"""Right answers from the demo's models, real models and the older formats, all in one server."""

import io
import shutil
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tf_keras
from PIL import Image, ImageOps

from serve_app.demo.digits import draw_digit
from tests.support import models, pipelines
from tests.support.data import DATA, ROOT, needs_data
from tests.support.images import opened, pixels, png
from tests.support.inprocess import prepare_all
from tests.support.quantized import write_quantized
from tests.support.servers import Server

pytestmark = pytest.mark.slow

REAL_SETTINGS = {
    "age": "image: {color: bgr, scale: 0..255}",
    "emotion": "image: {scale: -1..1}\noutput: {labels: [angry, disgust, fear, happy, sad, surprise, neutral]}",
    "mnist": "image: {scale: 0..1}",
    "fsrcnn": "image: {scale: 0..1}\noutput: {kind: image}",
    "mtcnn": """
        image: {color: bgr, scale: 0..255}
        graph: {constants: {min_size: 40, thresholds: [0.6, 0.7, 0.7], factor: 0.709}}
        output: {kind: boxes}
        """,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, demo_models):
    folder, made = tmp_path_factory.mktemp("formats"), SimpleNamespace()
    shutil.copytree(demo_models, folder, dirs_exist_ok=True)
    made.old = models.classifier(3, tf_keras)
    models.save(made.old, folder / "old.h5")
    made.faces = models.frozen_embedding(folder / "faces.pb")
    models.trained_ocr(folder / "reader.keras")
    models.ocr_checkpoint(folder / "checkpoint")
    made.quick = write_quantized(folder / "quick", settings="precision: fast")[0]
    write_quantized(folder / "eight")
    if DATA.is_dir():
        for name, settings in REAL_SETTINGS.items():
            shutil.copytree(DATA / "models" / name, folder / name, copy_function=shutil.copyfile)
            (folder / name).chmod(0o755)
            models.write(folder / name / "model.yaml", settings)
        models.write(
            folder / "moods.yaml", "steps: [{model: mtcnn}, {crop: {margin: 0.1}}, {models: [emotion, age]}]"
        )
    prepare_all(folder)
    with Server(folder) as server:
        server.made = made
        yield server


def test_the_demo_models(server, animals):
    assert server.client["animals"].predict(ROOT / "serve_app/demo/cat.jpg").label == "Egyptian cat"
    assert server.model("animals")["output"]["labels"] == 1000


def test_the_demo_digits(server):
    random = np.random.default_rng(7)
    answers = server.client["digits"].predict_many(draw_digit(number % 10, random) for number in range(100))
    assert sum(answer.label == str(number % 10) for number, answer in enumerate(answers)) >= 95


@needs_data
def test_animals_agrees_with_keras_on_every_real_photo(server, animals):
    photos = sorted((DATA / "photos").iterdir())
    fitted = [
        ImageOps.fit(ImageOps.exif_transpose(Image.open(each)).convert("RGB"), (224, 224)) for each in photos
    ]
    batch = np.float32((np.float32(fitted) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    expected = keras.models.load_model(animals / "model.keras").predict(batch, 16, verbose=0)
    best = [answer.classes[0] for answer in server.client["animals"].predict_many(photos)]
    assert [each.index for each in best] == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose([each.score for each in best], expected.max(axis=1), atol=1e-4)
    assert (
        np.mean([each.index == int(photo.name[:3]) for each, photo in zip(best, photos, strict=True)]) > 0.6
    )


@needs_data
@pytest.mark.parametrize("tag", ["age", "emotion", "fsrcnn", "mnist", "mtcnn"])
def test_real_models_match_their_stored_outputs(server, tag):
    folder = DATA / "expected" / tag
    expected = dict(np.load(folder / "outputs.npz"))
    if tag == "mnist":
        expected = {"output_0": expected["dense"]}  # Keras 3's own name for it in an export
    got = server.client[tag].predict_tensors(np.load(folder / "inputs.npz"))
    rows = server.client[tag].predict_many(sorted(folder.glob("image_*.png")), raw=True)
    for name, want in expected.items():
        tolerance = 1e-4 * max(1, np.abs(want).max())
        np.testing.assert_allclose(got[name], want, atol=tolerance)
        from_images = rows[0].outputs[name] if tag == "mtcnn" else [row.outputs[name] for row in rows]
        np.testing.assert_allclose(from_images, want, atol=tolerance)


@needs_data
def test_real_models_answer_in_their_own_kinds(server):
    def ask(tag):
        return server.client[tag].predict(DATA / "expected" / tag / "image_0.png")

    y1, x1, y2, x2 = np.load(DATA / "expected/mtcnn/outputs.npz")["box"][0]
    (face,) = ask("mtcnn").boxes
    assert (face.x1, face.y1, face.x2, face.y2) == pytest.approx(
        (x1, y1, x2, y2), abs=0.01
    ) and face.score > 0.9
    assert opened(ask("fsrcnn").image).size == (112, 80)
    assert not ask("age").classes and ask("age").outputs["pred_a"].shape == (1,)


def test_a_trained_ocr_model_reads_rendered_digits(server):
    texts = ["7", "2026", "00110", "98", "31415"]
    assert [each.text for each in server.client["reader"].predict_many(map(models.rendered, texts))] == texts


def test_a_tf1_ocr_checkpoint_returns_text(server):
    texts = ["cab", "a", "bbccaa", "abc"]
    assert [
        each.text for each in server.client["checkpoint"].predict_many(map(models.stripes, texts))
    ] == texts


def test_a_frozen_graph_with_a_training_switch_serves_with_no_settings(server):
    answer = server.client["faces"].predict(png(1))
    np.testing.assert_allclose(
        answer.outputs["embeddings"], server.made.faces(pixels(1)[None] / 255)[0], atol=1e-4
    )


def test_a_keras_2_file_serves_beside_keras_3_files(server):
    (got,) = server.client["old"].predict(png(1), raw=True).outputs.values()
    np.testing.assert_allclose(got, server.made.old(pixels(1)[None] / 255)[0], atol=1e-4)


def test_fast_keeps_the_top_class_and_shows_its_figures(server):
    seeds, about = range(2000, 2300), server.model("quick")
    expected = np.argmax(server.made.quick(np.stack([pixels(seed) for seed in seeds]) / 255), axis=1)
    answers = server.client["quick"].predict_many(map(png, seeds))
    assert np.mean([each.classes[0].index for each in answers] == expected) >= 0.99
    assert about["replicas"][0]["precision"] == "int8" and about["int8"] is None
    for tag, name in (("quick", "fast"), ("eight", "int8")):
        figures = server.model(tag)[name]
        assert (figures["forms"], figures["photos"], figures["views"]) == (["int8", "float32"], 150, 1800)
        assert server.metric(f"{name}_agreement", model=tag) == figures["agreement"]
    share = server.metric("rechecked_images_total", model="quick") / server.metric(
        "images_total", model="quick"
    )
    assert 0 < share == pytest.approx(about["fast"]["rechecked"], abs=0.1)


@needs_data
def test_faces_and_their_moods_equal_the_chain_done_by_hand(server):
    portraits = [path.read_bytes() for path in sorted(DATA.glob("images/exif/Portrait_*.jpg"))]
    face, group = Image.open(DATA / "images/formats/hopper.png").convert("RGB"), Image.new("RGB", (700, 300))
    for left, each in (
        (0, face.resize((256, 256))),
        (280, ImageOps.mirror(face)),
        (440, face.resize((200, 200))),
    ):
        group.paste(each, (left, 20))
    files, counts = [], []
    for orientation in range(1, 9):
        group.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the turn that undoes it
        stored, (exif := Image.Exif())[0x0112] = ImageOps.exif_transpose(group), orientation
        stored.save(buffer := io.BytesIO(), "JPEG", exif=exif, quality=95)
        files.append(buffer.getvalue())
    files += portraits
    for file, answer in zip(files, server.client["moods"].predict_many(files), strict=True):
        upright = ImageOps.exif_transpose(opened(file))
        assert answer.versions == {"mtcnn": 1, "emotion": 1, "age": 1}
        for box, found in zip(
            answer.data["boxes"], server.client["mtcnn"].predict(file).data["boxes"], strict=True
        ):
            said, crop = box.pop("models"), pipelines.cut(upright, found, 0.1)
            mood, age = server.client["emotion"].predict(crop), server.client["age"].predict(crop)
            assert box == found and [each["label"] for each in said["emotion"]["classes"]] == [
                each.label for each in mood.classes
            ]
            assert said["emotion"]["classes"][0]["score"] == pytest.approx(mood.classes[0].score, abs=1e-5)
            np.testing.assert_allclose(*said["age"]["outputs"].values(), *age.outputs.values(), atol=1e-3)
        counts.append(len(answer.boxes))
    assert counts == [3] * 8 + [0] * 8  # the portraits show somebody from behind


def test_the_demo_s_pipeline_names_its_digits(server):
    boxes = server.client["numbers"].predict(server.models / "numbers/page.png").boxes
    assert sorted(box.models["digits"].label for box in boxes) == sorted("3141592653")
