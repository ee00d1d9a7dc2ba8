"""Models as people download them, dropped in as they are."""

import base64
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from deployments.contract.errors import TagserveError
from deployments.images.scale import RANGES
from deployments.prepare.scaling.options import applied
from tests.support import downloads, models
from tests.support.data import DATA, needs_data
from tests.support.images import opened, pixels, png
from tests.support.inprocess import Loaded, prepare_all
from tests.support.servers import Server, tagserve_process, wait_until

pytestmark = pytest.mark.slow


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def colours(files):
    return tf.map_fn(
        lambda data: tf.reduce_mean(tf.cast(tf.io.decode_png(data, 3), tf.float32), [0, 1]), files, tf.float32
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strangers")
    models.export(
        folder / "aged",
        lambda image, age: {"y": tf.reduce_mean(image, [1, 2]) + age},
        "image: {scale: 0..255}",
        image=[None, 16, 16, 3],
        age=[None, 1],
    )
    texts = ([None], tf.string)
    models.export(
        folder / "keyed",
        lambda image_bytes, key: {"y": colours(image_bytes), "key": key},
        image_bytes=texts,
        key=texts,
    )
    models.export(folder / "websafe", lambda text: {"y": colours(tf.io.decode_base64(text))}, text=texts)
    for version in (1, 2):
        downloads.onnx_file(folder / f"fruit/{version}/model.onnx")
    models.write(folder / "fruit/kinds.txt", "a\nb\nc\nd")
    config = (
        'max_batch_size: 8 version_policy { specific { versions: 1 } } output { label_filename: "kinds.txt" }'
    )
    models.write(folder / "fruit/config.pbtxt", config)
    (folder / "lite.tflite").write_bytes(downloads.tflite(models.classifier(), tf.int8))
    prepare_all(folder)
    with Server(folder) as running:
        yield running


def mean(seed):
    return pixels(seed).mean(axis=(0, 1))


def test_an_image_travels_with_other_inputs_that_differ_by_request(server):
    rows = [{"image": b64(png(seed)), "age": [seed]} for seed in (1, 2)]
    reply = server.http.post("/v1/models/aged:predict", json={"instances": rows})
    np.testing.assert_allclose(reply.json()["predictions"], [mean(1) + 1, mean(2) + 2], atol=1e-3)
    for sent in (
        {"content": png(1), "params": {"age": 7}},
        {"files": {"f": png(1)}, "data": {"age": "[7]"}},
        {"json": {"images": [b64(png(1))["b64"]], "age": [[7]]}},
    ):
        (prediction,) = server.http.post("/predict/aged", **sent).json()["predictions"]
        np.testing.assert_allclose(prediction["outputs"]["y"], mean(1) + 7, atol=1e-3)
    bad, good = server.client["aged"].predict_many([b"no image", png(2)], inputs={"age": [1, 2]})
    assert bad.code == "bad_image"
    np.testing.assert_allclose(good.outputs["y"], mean(2) + 2, atol=1e-3)
    assert server.client["keyed"].predict(png(1), inputs={"key": "k 7"}).data["outputs"]["key"] == "k 7"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "needs 'age'"),
        ({"aeg": 1}, "Did you mean 'age'"),
        ({"age": "old"}, "not 'old'"),
        ({"age": "NaN"}, "finite"),
        ({"age": "null"}, "finite"),
        ({"age": [1, 2]}, "this request has"),
    ],
)
def test_a_wrong_other_input_is_named(server, inputs, message):
    with pytest.raises(TagserveError, match=message):
        server.client["aged"].predict(png(1), inputs=inputs)


def test_a_graph_that_decodes_base64_takes_it_in_any_form(server):
    forms = [b64(png(1)), b64(png(1))["b64"], base64.urlsafe_b64encode(png(1)).decode()]
    reply = server.http.post("/v1/models/websafe:predict", json={"instances": forms})
    np.testing.assert_allclose(reply.json()["predictions"], [mean(1)] * 3, atol=1e-3)


def test_a_triton_repository_s_policy_and_labels_hold_and_the_rest_is_named(server):
    planes = np.float32(pixels(1) / 255).transpose(2, 0, 1)[None]
    tensor = {"name": "pixels", "datatype": "FP32", "shape": planes.shape, "data": planes.tolist()}
    asked = {"name": "scores", "parameters": {"classification": 1}}
    reply = server.http.post("/v2/models/fruit/infer", json={"inputs": [tensor], "outputs": [asked]}).json()
    best = downloads.onnx_scores(pixels(1) / 255).argmax()
    assert reply["model_version"] == "1" and reply["outputs"][0]["data"][0].endswith(
        f":{best}:{'abcd'[best]}"
    )
    assert any("max_batch_size" in each for each in server.model("fruit")["warnings"])
    wait_until(lambda: "max_batch_size" in server.output)


def test_a_quantized_tflite_file_is_served(server):
    expected = np.asarray(models.classifier()(pixels(1)[None] / 255))[0]
    best = server.client["lite"].predict(png(1)).classes[0]
    assert best.score == pytest.approx(expected[best.index], abs=0.02) and best.score > expected.max() - 0.02


def test_inspect_fails_for_a_model_that_would_fail_every_request(tmp_path):
    models.write(tmp_path / "hooks.py", "def postprocess(outputs):\n    return outputs['typo']")
    models.save(models.classifier(), tmp_path / "m.keras", "module: hooks.py")
    prepare_all(tmp_path)
    result = tagserve_process("inspect", tmp_path / "m.keras", check=False)
    assert result.returncode == 1 and "hooks.py, line 2: KeyError" in result.stderr


# The filters that nothing in these models' files tells.
FILTERS = {"onnx-faces": "opencv-bilinear", "tfjs-graph": "tf1-bilinear", "tfjs-layers": "tf1-bilinear"}


def is_author_s(recipe, about):
    """Whether black and white become the numbers that they do in its author's code."""
    ends = (np.array([0, 255]) * about["scale"] - about["mean"]) / about["std"]
    ours = (np.array(RANGES[recipe.scale]) - recipe.mean[0]) / recipe.std[0]
    return recipe.color != "bgr" and np.allclose(ours, ends, atol=0.02)


@needs_data
@pytest.mark.parametrize(
    "case", sorted(DATA.glob("strangers/*/case.json")), ids=lambda path: path.parent.name
)
def test_a_public_model_gives_its_author_s_answers_or_asks(tmp_path, case, no_scale):
    about, folder = json.loads(case.read_text()), tmp_path / "model"
    shutil.copytree(case.parent / "model", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    loaded = Loaded(folder, select=True)
    if (case.parent / "tensors.npz").exists():
        stored = np.load(case.parent / "tensors.npz")
        outputs = loaded.predict({"": stored["input"]}, raw=True)["outputs"]
        by_shape = {stored[name].shape: stored[name] for name in stored if name != "input"}
        for array in outputs.values():
            np.testing.assert_allclose(array, by_shape.pop(array.shape), atol=2e-4)
        assert not by_shape
    settings = {"image": {"filter": FILTERS.get(case.parent.name)}}
    if candidates := loaded.manifest.default.candidates:
        (right,) = (each for each in candidates if is_author_s(applied(each, loaded.recipe), about["recipe"]))
        settings["image"] |= right
    if case.parent.name == "onnx-logits":
        assert "`output: {kind: classes}`" in " ".join(loaded.manifest.notes)
        settings["output"] = {"kind": "classes"}
    models.write(folder / "model.yaml", json.dumps(settings))
    loaded = Loaded(folder)
    assert loaded.recipe.quantization or is_author_s(loaded.recipe, about["recipe"])
    assert loaded.manifest.default.readout.kind == about["answer"]
    for sample in about["samples"]:
        prediction, expected = (
            loaded.predict((case.parent / sample["image"]).read_bytes()),
            sample["expected"],
        )
        if about["answer"] == "classes":
            best = prediction["classes"][0]
            assert (best["index"], best["score"]) == (
                expected["index"],
                pytest.approx(expected["score"], abs=0.06),
            )
            assert "labels" in about or best["label"] == expected["label"]
        elif about["answer"] == "boxes":
            got = sorted([box[key] for key in ("x1", "y1", "x2", "y2")] for box in prediction["boxes"])
            np.testing.assert_allclose(got, sorted(each["box"] for each in expected["boxes"]), atol=5)
        else:
            classes = np.asarray(opened(base64.b64decode(prediction["mask"])))
            assert (classes == 0).mean() == pytest.approx(expected["fractions"]["background"], abs=0.01)
