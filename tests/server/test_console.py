"""The web console and Ray's dashboard, in Chromium."""

import base64
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import models
from tests.support.guarded import KEY
from tests.support.images import encoded, opened, pixels, png
from tests.support.servers import ray_token

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=60_000)

HAND_OVER = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], kind + ".png"));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, {dataTransfer: data, bubbles: true})
        : new ClipboardEvent(kind, {clipboardData: data, bubbles: true}));
}"""


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        # No name resolves, so neither a page nor the browser itself reaches beyond loopback.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[rules, "--no-proxy-server"])
        page = browser.new_page(ignore_https_errors=True, permissions=["clipboard-read", "clipboard-write"])
        page.set_default_timeout(60_000)
        page.asked, page.errors = [], []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and page.errors.append(said.text))
        yield page


def pick(page, tag, **files):
    page.get_by_label("Tag").select_option(tag)
    page.locator("#files").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator(".answer h3")).to_have_text(list(files))
    expect(page.get_by_text("Waiting…")).to_have_count(0)


def test_the_console_shows_models_and_answers_as_text_and_loads_only_from_the_server(zoo, zoo_models, page):
    page.goto(zoo.url)
    row = page.get_by_role("row").filter(has=page.get_by_role("cell", name="exported", exact=True))
    expect(row.get_by_role("cell")).to_contain_text(["7 (stable)", "ready", "tensorflow", "cpu", "1"])
    expect(page.locator("#models")).to_contain_text(zoo.model("broken")["reason"])
    expect(page.get_by_role("link", name="Ray dashboard")).to_have_attribute("href", zoo.printed("Dashboard"))

    pick(page, "shapes", **{"<b>one<b>.png": png(1), "bad.png": b"<b>junk"})
    scores = zoo_models.shapes(pixels(1)[None] / 127.5 - 1).numpy()[0]
    expect(page.locator(".scores .label")).to_have_text(
        [["a", "b", "c", "<d>"][at] for at in np.argsort(-scores)]
    )
    assert abs(page.locator("meter").first.evaluate("bar => bar.value") - scores.max()) < 1e-4
    received = page.get_by_alt_text("The model's input").get_attribute("src").partition(",")[2]
    np.testing.assert_array_equal(opened(base64.b64decode(received)), pixels(1))
    expect(page.locator(".answer .problem")).to_contain_text("<b>junk")
    expect(page.locator(".chart b").last).to_have_text("1.0")

    pick(page, "reader", line=encoded(models.rendered("4071")))
    expect(page.locator(".text")).to_have_text("4071")
    for kind, text in (("drop", "8152"), ("paste", "3396")):
        page.evaluate(HAND_OVER, [kind, list(encoded(models.rendered(text)))])
        expect(page.locator(".text")).to_have_text(text)

    halves = np.full((40, 40, 3), 100, np.uint8)
    halves[:, :20, 0] = halves[:, 20:, 1] = 200
    pick(page, models.MASK_TAG, halves=encoded(halves))
    at = "(canvas, x) => [...canvas.getContext('2d').getImageData(x, 99, 1, 1).data.slice(0, 3)]"
    left, right = (page.locator(".original canvas").evaluate(at, x) for x in (99, 540))
    assert left == [200, 100, 100] and right[2] > 150  # class 0 stays clear, and class 1 is blue

    assert page.locator("main b:not(.chart b), main i, main d").count() == 0
    page.goto(f"{zoo.url}/docs")
    expect(page.get_by_role("heading", name="POST /predict/{tag}")).to_be_visible()
    assert not page.errors and all(url.startswith((zoo.url, "data:")) for url in page.asked)


def test_the_lines_to_copy_run(zoo, page, tmp_path):
    page.goto(zoo.url)
    page.get_by_label("Tag").select_option(models.MASK_TAG)
    (tmp_path / "photo.jpg").write_bytes(png(0))
    for title, program in (("curl", "sh"), ("Python", sys.executable)):
        page.get_by_label(f"Copy the {title} lines").click()
        copied = page.evaluate("navigator.clipboard.readText()")
        assert (
            "mask"
            in subprocess.check_output([program, "-c", copied], cwd=tmp_path, text=True).partition("iVBOR")[
                0
            ][-9:]
        )


def test_a_key_and_a_keyboard_are_enough(guarded, page):
    page.goto(guarded.url)
    for key, then in (("wrong", page.locator("#key-problem")), (KEY, page.get_by_label("Tag"))):
        expect(page.get_by_label("This server needs an API key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        expect(then).to_be_visible()
    expect(page.get_by_label("Tag")).to_be_focused()
    with page.expect_file_chooser() as choosing:
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
    choosing.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png(0)})
    expect(page.locator(".answer pre")).to_contain_text(f"{1 + pixels(0).mean() / 255:.6f}"[:4])
    assert KEY not in page.content() + "".join(page.asked) and not page.errors


def test_ray_s_dashboard_takes_its_token_and_shows_each_model_with_its_logs(zoo, page):
    page.goto(f"{zoo.printed('Dashboard')}/#/serve")
    page.get_by_role("dialog").locator("input").first.fill(ray_token())
    page.get_by_role("button", name="Submit").click()
    page.get_by_label("Page Size").fill("100")
    app = zoo.model("digits")["app"]
    assert app.startswith("tagserve.digits.v1.")
    expect(page.get_by_role("link", name=app).first).to_be_visible()
    page.goto(f"{zoo.printed('Dashboard')}/#/serve/applications/{app}/Model")
    expect(page.get_by_text(re.compile("digits.* serves on the CPU with openvino")).first).to_be_attached()
