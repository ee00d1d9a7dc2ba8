"""TFLite, ONNX, TF.js and archives answer as their makers' code does, or are refused with the cause."""

import io
import json
import shutil
import tarfile
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from deployments.engines import engines_for
from deployments.prepare.formats import archives
from tests.support import downloads, models
from tests.support.images import encoded, pixels, png
from tests.support.inprocess import Loaded, refusal
from tests.support.tflite_metadata import tflite_metadata


@pytest.fixture(scope="module")
def source():
    return models.classifier(library=tf_keras)


@pytest.fixture(scope="module")
def lite(source):
    return downloads.tflite(source)


def put(path, data):
    path.write_bytes(data)
    return path


def scores(prediction):
    return [each["score"] for each in sorted(prediction["classes"], key=lambda each: each["index"])]


@pytest.mark.parametrize("engine", ["litert", "openvino"])
def test_a_tflite_file_answers_as_keras_does_on_the_cpu(tmp_path, source, lite, engine):
    models.write(tmp_path / "m.yaml", f"engine: {engine}")
    loaded = Loaded(put(tmp_path / "m.bin", lite), select=True)
    batch = np.float32([pixels(seed) for seed in range(5)]) / 255
    np.testing.assert_allclose(loaded.raw({"image": batch}), source(batch), atol=1e-5)
    assert loaded.choice.engine == engine and "no GPU share" in loaded.manifest.notes[-1]
    assert not engines_for(loaded.manifest, loaded.snapshot.settings, on_gpu=True)


@pytest.mark.parametrize(("integers", "low"), [(tf.int8, 0), (tf.uint8, -1)])
def test_a_quantized_file_takes_images_and_gives_chances(tmp_path, source, integers, low):
    data = downloads.tflite(source, integers, low)
    loaded = Loaded(put(tmp_path / "m.tflite", data), select=True)
    expected = source(np.float32([pixels(1) / 255 * (1 - low) + low]))[0]
    np.testing.assert_allclose(scores(loaded.predict(png(1))), expected, atol=0.02)
    assert loaded.choice.engine == "litert" and "quantized" in loaded.choice.reason and not loaded.warnings
    # Settings speak of the numbers that it was trained on.
    models.write(tmp_path / "m.yaml", f"image: {{scale: {low}..1}}")
    np.testing.assert_allclose(scores(Loaded(tmp_path / "m.tflite").predict(png(1))), expected, atol=0.02)

    (reference := Interpreter(model_content=data)).allocate_tensors()
    levels = pixels(2)[None].astype(integers.as_numpy_dtype)
    (answer,) = reference.get_signature_runner()(image=levels).values()
    np.testing.assert_array_equal(loaded.raw({"image": levels}), answer, strict=True)


@pytest.mark.parametrize("integers", [tf.int8, tf.int16])
def test_an_unusual_quantized_range_is_fed_true_numbers_and_its_scale_is_not_known(
    tmp_path, source, integers
):
    loaded = Loaded(put(tmp_path / "m.tflite", downloads.tflite(source, integers, high=0.6)))
    dark = pixels(1) // 2
    np.testing.assert_allclose(scores(loaded.predict(encoded(dark))), source(dark[None] / 255)[0], atol=0.02)
    assert loaded.recipe.origin == "--scale"


@pytest.mark.slow
def test_a_tflite_lstm_carries_nothing_from_one_caller_to_the_next(tmp_path):
    first = [tf_keras.layers.Reshape((16, 48)), tf_keras.layers.LSTM(8), tf_keras.layers.Dense(2)]
    model = tf_keras.Sequential([tf_keras.Input((16, 16, 3), batch_size=1), *first])
    loaded = Loaded(put(tmp_path / "m.tflite", downloads.tflite(model)))
    for seed in (1, 2, 1):
        np.testing.assert_allclose(loaded.raw(png(seed)), model(pixels(seed)[None] / 255)[0], atol=1e-5)


def test_a_tflite_file_s_own_labels_and_normalisation(tmp_path, source, lite):
    data = downloads.with_metadata(lite, tflite_metadata(100, 50), "a\nb\nc\nd\n")
    loaded = Loaded(put(tmp_path / "m.tflite", data))
    expected = source(np.float32([(pixels(1) - 100.0) / 50]))[0].numpy()
    prediction = loaded.predict(png(1))
    np.testing.assert_allclose(scores(prediction), expected, atol=1e-5)
    assert prediction["classes"][0]["label"] == "abcd"[expected.argmax()] and not loaded.warnings
    cut = downloads.with_metadata(lite, tflite_metadata(100, 50)[:40], "")
    assert "metadata is damaged" in Loaded(put(tmp_path / "cut.tflite", cut)).said


def detector(op="TFLite_Detection_PostProcess"):
    """Finds class 1 in the second of its two anchors."""
    constants = [
        np.zeros((1, 2, 4)),
        [[[0.9, 0.1, 0.1], [0.1, 0.2, 0.8]]],
        [[0.25, 0.25, 0.5, 0.5], [0.5, 0.75, 0.5, 0.5]],
    ]
    options = {
        "max_detections": 2,
        "max_classes_per_detection": 1,
        "num_classes": 2,
        "nms_score_threshold": 0.0,
        "nms_iou_threshold": 0.5,
    }
    options |= dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 1.0)
    tensors = [
        schema.TensorT([1, 16, 16, 3], name="image"),
        *(
            schema.TensorT(list(np.shape(each)), buffer=at + 1, name=f"c{at}")
            for at, each in enumerate(constants)
        ),
        *(schema.TensorT([], name=f"{op}:{at}") for at in range(4)),
    ]
    operator = schema.OperatorT(0, [1, 2, 3], [4, 5, 6, 7], customOptions=list(flexbuffers.Dumps(options)))
    buffers = [
        schema.BufferT(),
        *(schema.BufferT(np.float32(each).reshape(-1).view(np.uint8)) for each in constants),
    ]
    code = schema.OperatorCodeT(32, op, builtinCode=32)
    graph = schema.SubGraphT(tensors, [0], [7, 6, 5, 4], [operator])
    return downloads.packed(schema.ModelT(3, [code], [graph], buffers=buffers))


def test_tflite_s_detection_operator_gives_labelled_boxes(tmp_path):
    models.write(tmp_path / "m/labelmap.txt", "???\ncat\ndog\n")
    put(tmp_path / "m/detect.tflite", detector())
    assert Loaded(tmp_path / "m").predict(png(0, 40, 200)) == {
        "boxes": [{"x1": 100, "y1": 10, "x2": 200, "y2": 30, "score": 0.8, "index": 1, "label": "dog"}]
    }
    assert "edgetpu-custom-op, which LiteRT lacks" in refusal(
        put(tmp_path / "e.tflite", detector("edgetpu-custom-op"))
    )


@pytest.mark.parametrize(
    ("engine", "rows"), [("onnxruntime", "batch"), ("onnxruntime", 1), ("openvino", "batch")]
)
def test_an_onnx_file_gives_what_its_arithmetic_does(tmp_path, engine, rows):
    about = {
        "names": "{0: 'a', 1: 'b', 2: 'c', 3: 'd'}",
        "Image.BitmapPixelFormat": "Bgr8",
        "Image.NominalPixelRange": "Normalized_1_1",
    }
    outside = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
    models.write(tmp_path / "m.yaml", f"engine: {engine}")
    loaded = Loaded(downloads.onnx_file(tmp_path / "m.onnx", rows, about, **outside), select=True)
    answers = loaded.together([loaded.item(png(seed)) for seed in range(3)])
    for seed, answer in enumerate(answers):
        expected = downloads.onnx_scores(pixels(seed)[..., ::-1] / 127.5 - 1)
        np.testing.assert_allclose(scores(answer.predictions[0]), expected, atol=1e-5)
        assert answer.predictions[0]["classes"][0]["label"] == "abcd"[expected.argmax()]
    assert (loaded.choice.engine, loaded.signature.batchable) == (engine, rows != 1)
    (tmp_path / "m.onnx.data").unlink()
    assert "weights in another file" in refusal(tmp_path / "m.onnx")


def test_hugging_face_s_files_give_labels_and_numbers(tmp_path):
    downloads.onnx_file(tmp_path / "model.onnx")
    models.write(tmp_path / "config.json", json.dumps({"id2label": dict(enumerate("abcd"))}))
    models.write(
        tmp_path / "preprocessor_config.json", '{"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 3]}'
    )
    prediction = Loaded(tmp_path).predict(png(1))
    expected = downloads.onnx_scores((pixels(1) / 255 - [0.1, 0.2, 0.3]) / [1, 2, 3])
    np.testing.assert_allclose(scores(prediction), expected, atol=1e-5)
    assert prediction["classes"][0]["label"] == "abcd"[expected.argmax()]


def test_an_onnx_input_that_is_open_on_every_axis_gets_the_size_that_its_files_state(tmp_path):
    downloads.onnx_file(tmp_path / "model.onnx", sides=["channels", "height", "width"])
    about = {
        "image_mean": [0],
        "image_std": [1],
        "rescale_factor": 1 / 127.5,
        "rescale_offset": True,
        "size": 20,
    }
    models.write(tmp_path / "preprocessor_config.json", json.dumps(about))
    loaded = Loaded(tmp_path)
    expected = downloads.onnx_scores(pixels(1, 20, 20) / 127.5 - 1)
    np.testing.assert_allclose(scores(loaded.predict(png(1, 20, 20))), expected, atol=1e-5)
    assert loaded.recipe.size == (20, 20)


def test_a_file_beside_a_model_does_not_make_it_scale_twice(tmp_path):
    models.save(models.classifier(first=[keras.layers.Rescaling(1 / 255)]), tmp_path / "m.h5")
    models.write(tmp_path / "preprocessor_config.json", '{"image_mean": [0.5], "image_std": [0.5]}')
    recipe = Loaded(tmp_path).recipe
    assert (recipe.scale, recipe.mean, recipe.std) == ("0..255", (0,), (1,))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_tfjs_layers_model_answers_as_the_keras_model_that_it_came_from(tmp_path, library):
    inner = models.classifier(library=library, first=[library.layers.BatchNormalization()], activation=None)
    model = library.Sequential([library.Input((16, 16, 3)), inner, library.layers.Dense(2, "softmax")])
    loaded = Loaded(downloads.tfjs_layers(tmp_path, model))
    batch = np.float32([pixels(1), pixels(2)]) / 255
    np.testing.assert_allclose(loaded.raw({"": batch}), model(batch), atol=1e-5)


def test_a_tfjs_graph_s_fused_operators_and_packed_weights(tmp_path):
    batch = np.float32([pixels(1)]) / 255
    sums = batch @ downloads.KERNEL[..., 0, 0].T + [-1, -0.5, 0, 0.5]
    got = Loaded(downloads.tfjs_graph(tmp_path)).raw({"": batch})
    np.testing.assert_allclose(got, np.where(sums > 0, sums, sums / 4), atol=1e-5)
    (tmp_path / "group1-shard2of2").write_bytes(b"short")
    assert "cut short" in refusal(tmp_path)
    (tmp_path / "group1-shard2of2").unlink()
    assert "group1-shard2of2. Put those files beside it" in refusal(tmp_path)


@pytest.mark.parametrize("form", ["zip", "gztar"])
@pytest.mark.parametrize("kind", ["saved model", "tfjs"])
def test_a_model_inside_an_archive_with_its_labels(tmp_path, source, form, kind):
    inner = tmp_path / ".in/download/export"
    source.save(inner) if kind == "saved model" else downloads.tfjs_layers(inner, source)
    models.write(inner.parent / "metadata.json", '{"tmVersion": "2", "labels": ["a", "b", "c", "d"]}')
    models.write(tmp_path / ".in/__MACOSX/download/._model.h5", "junk")
    loaded = Loaded(shutil.make_archive(tmp_path / "pets", form, tmp_path / ".in"))
    expected = source(np.float32([pixels(1) / 127.5 - 1]))[0].numpy()
    np.testing.assert_allclose(scores(loaded.predict(png(1))), expected, atol=1e-5)
    assert loaded.predict(png(1))["classes"][0]["label"] == "abcd"[expected.argmax()]


def zipped(path, **files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def test_no_model_in_an_archive_is_left_out_in_silence(tmp_path):
    data = downloads.onnx_file(tmp_path / ".m.onnx").read_bytes()
    assert "cats/1, dogs/2" in refusal(zipped(tmp_path / "a.zip", **{"cats/1/m": data, "dogs/2/m": data}))
    files = {"old": data, "final/m": data, "assets/labels.txt": "a\nb\nc\nd"}
    loaded = Loaded(zipped(tmp_path / "b.zip", **files))
    assert "not what is in final" in loaded.said and len(loaded.manifest.default.readout.labels) == 4


@pytest.mark.parametrize("name", ["../out.h5", "/nowhere/out.h5", "a\\..\\..\\out.h5"])
def test_an_archive_never_writes_outside_its_folder(tmp_path, name):
    assert "lies outside it" in refusal(zipped(tmp_path / "m.zip", **{name: "x"}))


def test_an_archive_s_links_are_not_made_or_followed(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        link, file = tarfile.TarInfo("door"), tarfile.TarInfo("door/file")
        link.type, link.linkname, file.size = tarfile.SYMTYPE, str(outside), 1
        archive.addfile(link)
        archive.addfile(file, io.BytesIO(b"x"))
    archives.unpack(tmp_path / "m.tar", tmp_path / "in")
    assert (tmp_path / "in/door/file").read_text() == "x" and not list(outside.iterdir())


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_FILES"])
def test_an_archive_beyond_the_limits_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 2)
    assert "Unpack it yourself" in refusal(zipped(tmp_path / "m.zip", a="1", b="2", c="3"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("m.pt", "torch.onnx.export"), ("m.pkl", "a pickle"), ("m.rar", "Unpack it"), ("m.caffemodel", "ONNX")],
)
def test_a_file_that_cannot_be_served_says_what_to_do(tmp_path, name, advice):
    assert advice in refusal(zipped(tmp_path / name, **{"archive/data.pkl": "x"}))
    assert advice in refusal(zipped(tmp_path / "outer.zip", **{name: "x"}))


@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("name", ["m.tflite", "m.onnx", "model.json", "m.zip", "m.tar.gz"])
def test_a_file_that_is_cut_short_says_so(tmp_path, lite, name, kept):
    put(downloads.onnx_file(tmp_path / ".in/m.onnx").with_name("m.tflite"), lite)
    downloads.tfjs_graph(tmp_path / ".in")
    for form in ("zip", "gztar"):
        shutil.move(
            shutil.make_archive(tmp_path / ".m", form, tmp_path / ".in", "m.tflite"),
            tmp_path / (".in/m.zip" if form == "zip" else ".in/m.tar.gz"),
        )
    data = (tmp_path / ".in" / name).read_bytes()
    message = refusal(put(tmp_path / name, data[: int(len(data) * kept)]))
    assert name in message and "damaged" in message
