"""The console draws every shape of pipeline, and takes models with other inputs."""

import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from playwright.sync_api import expect

from tests.support import models, pipelines
from tests.support.console import hand_in, pick, saved
from tests.support.images import encoded, png
from tests.support.inprocess import prepare_all
from tests.support.servers import Server

pytestmark = pytest.mark.slow

PAGE, TEXT = pipelines.draw_page(3)
STEPS = {
    "tiled": "{tile: {size: [128, 128]}}, {model: colours}",
    "both": "{models: [shapes, colours, lines]}",
    "mean": "{models: [shapes, twin], combine: mean}",
    "each": "{model: lines}, {crop: {max_boxes: 2}}, {models: [shapes, negative]}, {python: 'steps.py:width'}",
    "deep": "{model: lines}, {crop: {margin: 0.3}}, {model: page}",
    "counted": "{model: lines}, {python: 'steps.py:count'}",
    "only": "{model: letters}, {when: {label: [rgb]}}, {model: shapes}",
}
FUNCTIONS = """
def count(image, prediction):
    return prediction | {"count": len(prediction["boxes"]), "notes": {"by": "<b>me", "classes": 7, "small": [image.reduce(4)]}}

def width(image, box):
    return box | {"width": image.width}
"""


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    pipelines.write_reader(folder)
    for seed, tag in enumerate(("shapes", "twin")):
        settings = "image: {scale: 0..1}\noutput: {labels: [round, square, flat, pointed]}"
        models.save(models.classifier(seed), folder / f"{tag}.keras", settings)
    settings = "image: {scale: 0..1}\noutput: {kind: mask, labels: [red, green, blue]}"
    models.export(folder / "colours", lambda x: {"y": tf.nn.softmax(x)}, settings, x=[None, 128, 128, 3])
    settings = "image: {scale: 0..1}\noutput: {kind: image}"
    models.export(folder / "negative", lambda x: {"y": 1 - x}, settings, x=[None, 16, 64, 3])
    models.export(
        folder / "aged",
        lambda x, age: {"y": age + 0 * tf.reduce_mean(x, [1, 2])},
        "image: {scale: 0..1}\noutput: {kind: raw}",
        x=[None, 8, 8, 3],
        age=[None, 1],
    )
    models.write(folder / "steps.py", FUNCTIONS)
    for tag, steps in STEPS.items():
        models.write(folder / f"{tag}.yaml", f"steps: [{steps}]")
    prepare_all(folder)
    with Server(folder, "--no-dashboard") as server:
        yield server


@pytest.fixture
def show(shapes, page):
    """With $SCREENSHOTS set to a folder, each answer is also saved there, in light and dark and for a phone."""

    def ask(tag, image=PAGE):
        pick(page, tag, **{"page.png": encoded(image)})
        assert "iVBOR" not in (text := page.locator(".result").inner_text()) and '{"' not in text.replace(
            " ", ""
        )
        for width, scheme in ((360, "dark"), (360, "light"), (1100, "dark"), (1100, "light")):
            page.set_viewport_size({"width": width, "height": 1400})
            page.emulate_media(color_scheme=scheme)
            page.wait_for_function("document.documentElement.scrollWidth === innerWidth")
            if folder := os.environ.get("SCREENSHOTS"):
                page.locator(".answer").screenshot(path=f"{folder}/{tag}-{width}-{scheme}.png")
        return json.loads(saved(page, "Save JSON"))

    page.goto(shapes.url)
    yield ask
    assert not page.errors


def test_a_tiled_mask_is_drawn_and_can_be_saved_at_its_true_size(show, page):
    thirds = np.repeat(np.eye(3, dtype=np.uint8) * 200, 600, axis=0)[None].repeat(200, axis=0)
    show("tiled", thirds)
    expect(page.locator(".legend li")).to_contain_text(["33."] * 3)
    assert set(page.locator(".legend .label").all_inner_texts()) == {"red", "green", "blue"}
    np.testing.assert_array_equal(Image.open(io.BytesIO(saved(page, "Save: mask"))), thirds.argmax(axis=2))
    assert Image.open(io.BytesIO(saved(page, "Save: Your image"))).getpixel((800, 99))[2] > 100  # tinted


def test_each_of_several_models_gets_its_own_kind_of_drawing(show, page):
    show("both")
    expect(page.locator(".model h5")).to_have_text(["shapes v1", "colours v1", "lines v1"])
    sections = page.locator(".model").all()
    assert [
        each.locator(part).count() for each, part in zip(sections, ("meter", "img", "li"), strict=True)
    ] == [4, 1, 3]
    assert "with its mask" not in page.locator(".original").inner_text()
    show("mean")
    expect(page.locator("meter")).to_have_count(4)


def test_a_box_shows_all_that_later_steps_said_of_it(show, page):
    (prediction,) = show("each")["predictions"]
    expect(page.locator(".reading > .warning")).to_contain_text("left out: 1")
    for row, box in zip(page.locator(".boxes li").all(), prediction["boxes"], strict=True):
        assert row.locator("img").count() == ("models" in box)
        if "models" in box:
            expect(row).to_contain_text(box["models"]["shapes"]["classes"][0]["label"])
            expect(row).to_contain_text(f"width: {box['width']}")
    show("page")
    expect(page.locator(".boxes .read")).to_have_text(TEXT.split())
    show("deep")
    expect(page.locator(".number")).to_have_text([f"#{number}" for number in range(1, 7)])
    expect(page.locator(".boxes .boxes .read")).to_have_text(TEXT.split())


def test_what_a_function_adds_is_shown_as_it_is(show, page):
    show("counted")
    expect(page.locator(".field")).to_contain_text(["count: 3", "notes", "by: <b>me", "classes: 7"])
    assert page.locator(".nested img").count() == 1 and page.locator(".boxes li").count() == 3


def test_only_the_models_that_ran_are_named(show, page):
    for text, ran in (("rgb", ["letters", "shapes"]), ("cmy", ["letters"])):
        assert list(show("only", pipelines.draw_line(text))["versions"]) == ran
        assert ("shapes v1" in page.locator(".result .row").inner_text()) == ("shapes" in ran)


def test_a_second_input_can_be_tried_and_copied(shapes, page, tmp_path):
    page.goto(f"{shapes.url}/?tag=aged")
    expect(age := page.get_by_label("age", exact=True)).to_be_visible()
    hand_in(page, **{(name := "it's a $mole.png"): png(0)})
    expect(page.locator("#try-note")).to_contain_text("also needs age")
    age.fill("54")
    page.get_by_role("button", name="Ask again").click()
    expect(page.locator(".result pre")).to_have_text("[ 54, 54, 54 ]")
    (tmp_path / name).write_bytes(png(0))
    for title, program in (("curl", shutil.which("sh")), ("Python", sys.executable)):
        page.get_by_label(f"Copy the {title} lines").click()
        copied = page.evaluate("navigator.clipboard.readText()")
        assert "[54" in subprocess.check_output([program, "-c", copied], cwd=tmp_path, text=True)
    assert "pip install" in copied
