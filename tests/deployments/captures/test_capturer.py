"""Which images a router keeps, and that keeping them never holds it up."""

import asyncio
import threading
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from deployments.captures import capturer
from deployments.captures.capturer import Capturer
from deployments.captures.folder import CaptureFolder
from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.manifest import Recipe
from deployments.contract.request import Answered, Request, Result
from deployments.contract.settings import CaptureSettings
from deployments.contract.settings_file import merge_settings
from deployments.contract.table import ModelEntry, Route, Table
from deployments.dispatch.items import answered_images, split
from deployments.images.scale import to_input
from deployments.images.unfeed import image_in, image_rows, size_of
from deployments.monitoring.metrics import MetricsRecorder
from serve_app import offline
from tests.support import captures, toy
from tests.support.echo import _route
from tests.support.images import encoded, pixels, png
from tests.support.inprocess import Loaded


def offer(to, predictions, meanwhile=lambda: None, **settings):
    """Returns the counts by outcome."""

    async def run():
        keeping = Capturer(recorder)
        keeping.follow(Table(1, {"m": ModelEntry(capture=CaptureSettings(to=str(to), **settings))}))
        result = Result("m", 1, "", _route("float32").endpoints[0], [], True, 1, {}, 1)
        result.answered = [Answered(png(at, 2, 2), False, each) for at, each in enumerate(predictions)]
        keeping.offer(result, "q")
        meanwhile()
        await keeping.flush()

    recorder = MetricsRecorder()
    asyncio.run(run())
    return Counter({labels[-1][1]: values[0] for (_, labels), values in recorder.metrics.items()})


def test_each_kind_is_judged_by_its_best_score_and_nothing_else_can_fail(tmp_path):
    def kinds(score):
        boxes = [{"score": score}, {"score": 0.1}]
        return [
            {"classes": [{"label": "a", "score": score}]},
            {"text": "x", "confidence": score},
            {"boxes": boxes},
        ]

    unscored = [
        {"boxes": []},
        {"text": "x"},
        {"classes": 3},
        {"boxes": ["a"]},
        TagserveError("bad_image", ""),
    ]
    counts = offer(tmp_path, [*kinds(0.69), *kinds(0.7), *unscored], below=0.7)
    assert counts == Counter(unsure=3, sure=3, kept=3)
    assert [each["served"]["prediction"] for each in captures.records(tmp_path / "m")] == kinds(0.69)


def test_the_sample_is_that_part_of_all_images(tmp_path):
    assert 140 < offer(tmp_path, [{}] * 2000, sample=0.1)["kept"] < 260


def test_a_store_that_hangs_or_fails_drops_and_counts(tmp_path, monkeypatch):
    released, put = threading.Event(), CaptureFolder.put_image
    monkeypatch.setattr(CaptureFolder, "put_image", lambda *given: released.wait() and put(*given))
    monkeypatch.setattr(capturer, "_MOST_IMAGES", 3)
    assert offer(tmp_path, [{}] * 10, released.set, sample=1) == Counter(kept=3, dropped=7)
    (tmp_path / "file").touch()
    assert offer(tmp_path / "file", [{}] * 2, sample=1) == Counter(dropped=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"scale": "-1..1", "invert": True},
        {"scale": "0..255", "color": "bgr", "mean": (104, 117, 124), "layout": "chw"},
        {"color": "gray", "channel_axis": False, "layout": "whc"},
        {"color": "gray", "layout": "flat", "size": (6, 9)},
        {"dtype": "int8", "quantization": (1 / 255, -128), "batch_axis": False},
    ],
)
def test_a_caller_s_tensor_gives_its_picture_back(settings):
    recipe = Recipe(input="x", **settings)
    picture = pixels(0, 6, 9)[..., : recipe.channels]
    (row,) = image_rows({"x": to_input(picture[None], recipe)}, recipe)
    assert np.array_equal(image_in(row, recipe), picture) and size_of(row, recipe) == (9, 6)


def test_files_in_a_tensor_are_kept_unless_the_signature_gives_another_kind_of_answer(tmp_path):
    def means(files):
        def mean(file):
            return tf.reduce_mean(tf.cast(tf.io.decode_png(file, 3), tf.float32), [0, 1])

        return tf.map_fn(mean, files, fn_output_signature=tf.TensorSpec([3]))

    def answered(signature, **given):
        request, manifest = Request("m", may_be_kept=True, **given), model.manifest
        items = split(request, signature, manifest.endpoints[signature], Route("", "", manifest, 8))
        return answered_images(manifest.endpoints[signature], items, model.together(items))

    heads = {
        "serving_default": lambda files: {"y": tf.nn.softmax(means(files))},
        "embed": lambda files: {"y": means(files)},
    }
    spec = tf.TensorSpec([None], tf.string, "files")
    signatures = {name: tf.function(head).get_concrete_function(spec) for name, head in heads.items()}
    tf.saved_model.save(tf.Module(), str(tmp_path / "m"), signatures)
    model, files = Loaded(tmp_path / "m"), [encoded(np.uint8([[row]])) for row in 9 * np.eye(3)]
    kept = answered("serving_default", tensors={"files": np.array(files, object)})
    assert [image_in(each.image, model.recipe) for each in kept] == files
    assert [each.prediction["classes"][0]["label"] for each in kept] == ["0", "1", "2"]
    assert not answered("embed", images=files)


def test_a_tensor_on_another_scale_is_no_picture():
    with pytest.raises(ValueError, match="not scaled"):
        image_in(np.float32(pixels(0)), Recipe(input="x"))


def test_capture_is_the_tag_s_changes_no_revision_and_stays_outside_the_models(tmp_path, monkeypatch):
    monkeypatch.setenv("TAGSERVE_PLUGINS", toy.__name__)
    toy.write(tmp_path / "models/m/1", 1, "capture: {to: /elsewhere}")

    def scanned(to):
        (tmp_path / "models/m/model.yaml").write_text(f"capture: {{to: {to}}}" if to else "{}")
        return offline.scan(str(tmp_path / "models"))["m"]

    plain, kept, inside = map(scanned, ("", tmp_path / "kept/", tmp_path / "models/kept"))
    assert kept.capture.to == str(tmp_path / "kept") and not plain.capture and not inside.capture
    assert plain.versions[1].revision == kept.versions[1].revision
    assert "`capture` has no effect" in plain.versions[1].warnings[0]
    assert "inside the models folder" in inside.versions[1].problem
    assert "capture.to: give an absolute path" in scanned("kept").versions[1].problem


@pytest.mark.parametrize(
    ("more", "capture", "why"),
    [
        ({"steps": [{"model": "m"}]}, {}, "to the settings of its models"),
        ({}, {"below": 70}, "capture.below"),
    ],
)
def test_a_pipeline_keeps_nothing_itself_and_a_percentage_is_no_score(more, capture, why):
    with pytest.raises(LoadError, match=why):
        merge_settings(more | {"capture": {"to": "/kept", **capture}})
