"""What each step does, on real models and with no server."""

import asyncio
import base64
import itertools
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.request import Request
from deployments.contract.settings import MOST_CROPS
from deployments.contract.settings_file import read_settings
from deployments.machine.store import open_store
from deployments.sources.scan import Scanner
from serve_app import offline
from serve_app.offline.folder import Folder
from tests.support import models, pipelines, yolo
from tests.support.images import encoded, opened, pixels
from tests.support.inprocess import prepare_all

FUNCTIONS = """
import os

def boxes(image, prediction):
    edges = [(10, 20, 50, 60), (30.4, 5.2, 70.1, 33.9), (-20, -20, 25, 25), (40, 40, 40, 60), (500, 0, 600, 9)]
    return {"boxes": [dict(zip(("x1", "y1", "x2", "y2"), each), label="ab"[at % 2]) for at, each in enumerate(edges)]}

def many(image, prediction):
    return {"boxes": [{"x1": 0, "y1": 0, "x2": 4, "y2": 4}] * 1003}

def measure(image, prediction):
    if image.width == 25:
        raise ValueError("too narrow")
    return prediction | {"size": image.size}

def width(image, prediction):
    return image.width

def slow(image, prediction):
    import time
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(".")
    time.sleep(0.05)

def middle(image, prediction):
    return {"boxes": [{"x1": 40, "y1": 30, "x2": 100, "y2": 80}]}

def postprocess(outputs):
    small = {"x1": 1, "y1": 1, "x2": 5, "y2": 5, "score": 0.2}
    return {"boxes": [small, {"x1": 10, "y1": 5, "x2": 30, "y2": 25, "score": 0.9, "landmarks": [[12, 6]]}]}

def find(image, prediction):
    return postprocess({})

def lift(image, box):
    return box | {"boxes": [each | {"y2": max(each["y2"], 40)} for each in box["models"]["hooked"]["boxes"]]}

def elsewhere(image, box):
    return {"x1": 0, "boxes": [[1, 2, 3, 4]], "models": 7}

def tilted(image, prediction):
    corners = [[40, 0], [120, 40], [80, 120], [0, 80]]
    return {"boxes": [{"x1": 0, "y1": 0, "x2": 120, "y2": 120, "corners": corners}]}

def nonsense(image, prediction):
    return {"boxes": 7}
"""
PHOTO = Image.fromarray(pixels(0, 90, 120))
BOXES = "{python: 'steps.py:boxes'}"
IN_MIDDLE = "{python: 'steps.py:middle'}, crop"
_names = (f"made{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    pipelines.write_reader(folder)
    made = {"folder": folder}
    for seed, (tag, labels) in enumerate({"one": "abcd", "two": "abcd", "other": "wxyz"}.items()):
        made[tag] = models.classifier(seed)
        settings = f"image: {{scale: 0..1}}\noutput: {{labels: {list(labels)}}}"
        models.save(made[tag], folder / f"{tag}.keras", settings)
    models.export(
        folder / "mask", lambda x: {"y": tf.nn.softmax(x)}, "image: {scale: 0..1}", x=[None, 32, 32, 3]
    )
    yolo.write(folder / "berries", "onnx", task="segment")
    models.write(folder / "steps.py", FUNCTIONS)
    models.save(made["one"], folder / "hooked.keras", "module: steps.py")
    for tag, steps in {"by_python": "{python: 'steps.py:find'}", "by_models": "{models: [hooked]}"}.items():
        models.write(folder / f"{tag}.yaml", f"steps: [{steps}]")
    models.write(folder / "odd.yaml", "steps: [{python: 'steps.py:elsewhere'}]")
    prepare_all(folder)
    return made


@pytest.fixture
def ask(made):
    """Takes steps, or the tag of what is already there."""

    def ask(steps, image=PHOTO, **options):
        tag = steps
        if ":" in steps:
            models.write(made["folder"] / f"{(tag := next(_names))}.yaml", f"steps: [{steps}]")

        async def dispatch():
            with Folder(offline.scan(str(made["folder"]))) as folder:
                folder.open(tag)
                folder.dispatcher.update(folder.table)
                return await folder.dispatcher.dispatch(Request(tag, [encoded(image)], **options))

        if isinstance(answer := asyncio.run(dispatch()).predictions[0], TagserveError):
            raise answer
        return answer

    return ask


def by_keras(model, image):
    return np.asarray(model(np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR))[None] / 255))[0]


def scores(answer):
    return [each["score"] for each in sorted(answer["classes"], key=lambda each: each["index"])]


def test_each_crop_gets_each_model_s_own_answer_and_a_bad_one_its_own_error(ask, made):
    *good, empty, outside = ask(f"{BOXES}, {{crop: {{margin: 0.1}}}}, {{models: [one, other]}}")["boxes"]
    for box, tag in itertools.product(good, ("one", "other")):
        expected = by_keras(made[tag], pipelines.cut(PHOTO, box, 0.1))
        np.testing.assert_allclose(scores(box["models"][tag]), expected, atol=1e-5)
    assert len(good) == 3 and "models" not in empty | outside
    assert empty["error"]["message"] == "Step 2 (crop): The box is empty, so there is nothing to crop."
    assert "outside the picture" in outside["error"]["message"]


def test_an_ensemble_averages_every_class_before_it_takes_the_best(ask, made):
    expected = (by_keras(made["one"], PHOTO) + by_keras(made["two"], PHOTO)) / 2
    (best,) = ask("{models: [one, two], combine: mean, top_k: 1}")["classes"]
    assert (best["label"], best["score"]) == ("abcd"[expected.argmax()], pytest.approx(expected.max(), 1e-4))


def test_when_goes_on_only_for_the_labels_named(ask, made):
    label = "abcd"[by_keras(made["one"], PHOTO).argmax()]
    went_on = ask(f"{{model: one}}, {{when: {{label: {label}}}}}, {{model: other}}")
    assert went_on["classes"][0]["label"] in "wxyz" and went_on["models"] == {"one": ask("one")}
    rest = list(set("abcd") - {label})
    assert ask(f"{{model: one}}, {{when: {{label: {rest}}}}}, {{model: other}}") == ask("one")


def test_crops_are_chosen_by_label_and_bounded_in_number(ask):
    answer = ask(f"{BOXES}, {{crop: {{labels: a, max_boxes: 2}}}}, {{model: one}}")
    assert ["models" in box for box in answer["boxes"]] == [True, False, True, False, False]
    assert answer["uncropped"] == 1
    answer = ask("{python: 'steps.py:many'}, crop, {model: one}")
    assert (sum("models" in box for box in answer["boxes"]), answer["uncropped"]) == (MOST_CROPS, 3)


def test_a_function_sees_each_crop_and_fails_only_its_own(ask):
    first, second, narrow, *_ = ask(f"{BOXES}, crop, {{python: 'steps.py:measure'}}")["boxes"]
    assert (first["size"], second["size"]) == ([40, 40], [41, 29])
    assert "Step 3 (python steps.py:measure)" in narrow["error"]["message"] and "too narrow" in str(narrow)
    with pytest.raises(TagserveError, match=r"Step 2 \(crop\): The answer before it needs `boxes`"):
        ask("{python: 'steps.py:nonsense'}, crop, {model: one}")


def test_no_function_loses_an_earlier_answer_or_a_box_s_place(ask):
    answer = ask("{model: one}, {python: 'steps.py:measure'}, {model: other}")
    assert answer["models"] == {"one": ask("one") | {"size": [120, 90]}}
    box = ask(f"{BOXES}, crop, {{model: one}}, {{python: 'steps.py:width'}}")["boxes"][0]
    assert (box["x1"], box["result"], list(box["models"])) == (10, 40, ["one"])


def test_a_deadline_ends_a_function_s_round_of_the_crops(ask, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(calls := tmp_path / "calls"))
    with pytest.raises(TagserveError, match="did not answer within"):
        ask("{python: 'steps.py:many'}, crop, {python: 'steps.py:slow'}", timeout=2)
    made = len(calls.read_text())
    ask("one")
    assert len(calls.read_text()) <= made + 1 < 100


def test_a_deep_image_with_a_transparent_level_keeps_its_depth(ask):
    deep = opened(encoded(np.uint16(pixels(0)[..., 0]) * 257, transparency=0))
    assert scores(ask("{model: one}", deep)) == pytest.approx(scores(ask("one", deep)))


def test_a_mistyped_pipeline_is_reported_and_another_tool_s_steps_are_not(tmp_path):
    models.write(tmp_path / "cloudbuild.yaml", "steps:\n  - name: docker\n")
    scanner = Scanner(open_store(str(tmp_path)))
    for text, message in {
        "steps: [a, crop]": "write `model: a`",
        "step: []": "'steps'?",
        "# to do": "no steps",
    }.items():
        models.write(tmp_path / "p.yaml", text)
        (found,) = scanner.scan().values()
        assert message in found.versions[1].problem


def test_a_page_is_read_in_order_even_when_it_is_askew_or_tiled(ask):
    page, text = pipelines.draw_page()
    assert ask("page", page)["text"] == text
    assert ask("page", page.rotate(12, Image.Resampling.BICUBIC, True, fillcolor="white"))["text"] == text
    assert (
        ask("{tile: {size: 200, overlap: 0.3}}, {model: lines}, crop, {model: letters}", page)["text"] == text
    )
    assert ask("page", Image.new("RGB", (64, 64), "white")) == {"boxes": [], "text": ""}


def test_a_request_s_threshold_reaches_the_first_model(ask):
    page, _ = pipelines.draw_page(3)
    for tag in ("lines", "page"):
        assert [len(ask(tag, page, extra_inputs={"threshold": least})["boxes"]) for least in (0.5, 1.1)] == [
            3,
            0,
        ]


def test_tiles_give_each_thing_once_wherever_the_seams_fall(ask):
    picture = Image.new("RGB", (700, 500), "white")
    for x, y in itertools.product(range(30, 650, 67), range(30, 450, 71)):
        ImageDraw.Draw(picture).rectangle((x, y, x + 19, y + 19), "black")
    whole, tiled = (
        sorted([box[key] for key in ("x1", "y1", "x2", "y2")] for box in ask(steps, picture)["boxes"])
        for steps in ("lines", "{tile: {size: 160, overlap: 0.3}}, {model: lines}")
    )
    assert len(whole) == 60
    np.testing.assert_allclose(tiled, whole, atol=0.02)


def test_tiles_of_a_mask_are_stitched_at_full_size(ask):
    picture = np.uint8(255 * np.eye(3)[np.random.default_rng(0).integers(0, 3, (75, 101))])
    mask = ask("{tile: {size: 32}}, {model: mask}", Image.fromarray(picture))["mask"]
    np.testing.assert_array_equal(opened(base64.b64decode(mask)), picture.argmax(axis=2))


def test_a_box_s_mask_lies_on_its_object_after_tiles_and_crops(ask):
    photo = yolo.scene(140, 120, (42, 44, 92, 76), "ellipse")
    (merged,) = ask("{tile: {size: [120, 72]}}, {model: berries}", photo)["boxes"]
    assert yolo.overlap(merged, photo) > 0.9
    for function in ("middle", "tilted"):
        (crop,) = ask(f"{{python: 'steps.py:{function}'}}, crop, {{model: berries}}", photo)["boxes"]
        assert yolo.overlap(crop["models"]["berries"]["boxes"][0], photo) > 0.9


def test_boxes_found_in_a_crop_are_in_the_original_s_pixels(ask):
    picture = Image.new("RGB", (120, 90), "white")
    ImageDraw.Draw(picture).rectangle((26, 36, 33, 43), "black")
    (inner,) = ask(f"{BOXES}, crop, {{model: lines}}", picture)["boxes"][0]["models"]["lines"]["boxes"]
    assert ((inner["x1"] + inner["x2"]) / 2, (inner["y1"] + inner["y2"]) / 2) == pytest.approx((30, 40))


@pytest.mark.parametrize(
    ("steps", "path"),
    [
        ("{model: hooked}", ["hooked"]),
        ("{model: by_python}", ["by_python"]),
        ("{python: 'steps.py:find'}", []),
        ("{model: hooked}, {python: 'steps.py:lift'}", []),
        ("{model: by_models}", ["by_models", "hooked"]),
    ],
)
def test_so_are_those_of_hooks_functions_and_inner_pipelines_and_the_best_is_cut(ask, made, steps, path):
    later = ", {crop: {max_boxes: 1}}, {model: one}" * (len(path) < 2)
    (answer,) = ask(f"{IN_MIDDLE}, {steps}{later}")["boxes"]
    for tag in path:
        answer = answer["models"][tag]
    worse, best = answer["boxes"]
    assert worse["x1"] == 41
    assert [best[key] for key in ("x1", "y1", "x2", "y2", "landmarks")] == [50, 35, 70, 55, [[52, 36]]]
    if later:
        expected = by_keras(made["one"], PHOTO.crop((50, 35, 70, 55)))
        assert "models" not in worse and scores(best["models"]["one"]) == pytest.approx(expected, abs=1e-5)


def test_what_a_function_writes_in_another_form_is_left_alone_and_moves_no_box(ask):
    (box,) = ask(f"{IN_MIDDLE}, {{model: odd}}")["boxes"]
    assert box["models"]["odd"] == {"x1": 0, "boxes": [[1, 2, 3, 4]], "models": 7}
    assert ask(f"{IN_MIDDLE}, {{python: 'steps.py:elsewhere'}}")["boxes"][0]["x1"] == 40


def test_an_ensemble_never_pairs_scores_with_a_new_version_s_other_labels(made):
    models.write(made["folder"] / "both.yaml", "steps: [{models: [one, two], combine: mean}]")

    async def dispatch():
        with Folder(offline.scan(str(made["folder"]))) as folder:
            for tag in ("both", "other"):
                folder.open(tag)
            rolled_out = folder.table.models | {"two": folder.table.models["other"]}
            folder.dispatcher.update(replace(folder.table, models=rolled_out))
            return await folder.dispatcher.dispatch(Request("both", [encoded(PHOTO)]))

    (answer,) = asyncio.run(dispatch()).predictions
    assert answer.code == "model_error" and "same labels" in answer.message


def test_a_model_s_setting_fails_a_pipeline(ask, made):
    models.write(made["folder"] / "strict.yaml", "steps: [{model: one}]\noutput: {threshold: 0.9}")
    with pytest.raises(TagserveError, match="`output` can't be applied"):
        ask("strict")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            "{model: lines}, crop, {model: onne}",
            r"Step 3 \(model onne\): There is no model.*Did you mean 'one'",
        ),
        (
            "{model: one}, crop",
            r"Step 2 \(crop\): It needs boxes, but the step before it answers with classes",
        ),
        ("crop, {model: one}", r"Step 1 \(crop\): It needs one answer"),
        ("{models: [one, other], combine: mean}", "the same labels"),
        ("{model: one}, {when: {label: e}}", "has no label 'e'"),
        ("{tile: {size: 9}}, {model: one}", r"Step 1 \(tile\): It needs boxes or mask"),
        ("{model: one, version: 4}", "one version 4 is not being served"),
        ("{python: 'steps.py:absent'}", "has no function absent"),
    ],
)
def test_steps_that_can_t_work_are_named(ask, steps, message):
    with pytest.raises(TagserveError, match=message):
        ask(steps)


def test_a_cycle_is_named(ask, made):
    models.write(made["folder"] / "hen.yaml", "steps: [{model: egg}]")
    models.write(made["folder"] / "egg.yaml", "steps: [{model: one}, {model: hen}]")
    with pytest.raises(TagserveError, match=r"Step 1 \(model egg\): It makes a cycle: hen -> egg -> hen"):
        ask("hen")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("{model: a, crop: {}}", "line 3: step 2: a step is exactly one of"),
        ("{crop: {margn: 1}}", "line 3: unknown setting 'step 2, crop.margn'. Did you mean 'margin'"),
        ("{model: a, margin: 1}", "It belongs under `crop:`"),
        ("{python: steps.py}", "name a file and its function"),
    ],
)
def test_a_mistake_in_the_file_names_its_line_and_step(step, message):
    with pytest.raises(LoadError, match=message):
        read_settings(f"steps:\n  - model: a\n  - {step}".encode(), "p.yaml")
