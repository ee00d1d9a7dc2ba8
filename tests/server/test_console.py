"""The web console and Ray's dashboard, in Chromium."""

import base64
import json
import re
import subprocess
import sys

import numpy as np
import pillow_heif
from playwright.sync_api import expect

from tests.support import models, pipelines
from tests.support.console import drop, pick, saved
from tests.support.guarded import KEY
from tests.support.images import encoded, opened, pixels, png, turned
from tests.support.servers import ray_token, wait_until

HAND_OVER = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], kind + ".png"));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, {dataTransfer: data, bubbles: true})
        : new ClipboardEvent(kind, {clipboardData: data, bubbles: true}));
}"""


def test_the_console_shows_models_and_answers_as_text_and_loads_only_from_the_server(zoo, zoo_models, page):
    page.goto(zoo.url)
    row = page.get_by_role("row").filter(has=page.get_by_role("cell", name="exported", exact=True))
    expect(row.get_by_role("cell")).to_contain_text(["7 (stable)", "ready", "tensorflow", "cpu", "1"])
    expect(page.locator("#models")).to_contain_text(zoo.model("broken")["reason"].replace("`", ""))
    page.get_by_label("Tag", exact=True).select_option("unscaled")
    expect(page.locator("#advice")).to_contain_text(zoo.model("unscaled")["question"].replace("`", ""))
    expect(page.locator("#advice code").first).to_be_visible()
    page.get_by_label("Copy the settings lines").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == "image: {scale: 0..1}"
    expect(page.get_by_role("link", name="Ray dashboard")).to_have_attribute("href", zoo.printed("Dashboard"))

    pick(page, "shapes", **{"<b>one<b>.png": png(1), "bad.png": b"<b>junk"})
    scores = zoo_models.shapes(pixels(1)[None] / 127.5 - 1).numpy()[0]
    expect(page.locator(".scores .label")).to_have_text(
        [["a", "b", "c", "<d>"][at] for at in np.argsort(-scores)]
    )
    assert abs(page.locator("meter").first.evaluate("bar => bar.value") - scores.max()) < 1e-4
    received = page.get_by_alt_text("The model's input").get_attribute("src").partition(",")[2]
    np.testing.assert_array_equal(opened(base64.b64decode(received)), pixels(1))
    expect(page.locator(".answer .problem")).to_contain_text('start with "<b>junk"')
    # The charts leave out what a late look at /metrics finds, so one request may never show.
    wait_until(lambda: page.locator(".chart b").last.inner_text() == "1.0" or pick(page, "shapes", a=png(1)))
    expect(page.locator("#live-title")).to_have_text("Live: shapes")
    expect(page.locator(".chart").last.locator("text")).to_have_text(
        ["0", "0.5", "1", "60 s ago", "30 s ago", "now"]
    )

    pick(page, "letters", line=encoded(pipelines.draw_line("rgby")))
    expect(page.locator(".text")).to_have_text("rgby")
    for kind, text in (("drop", "cmyr"), ("paste", "bbgc")):
        page.evaluate(HAND_OVER, [kind, list(encoded(pipelines.draw_line(text)))])
        expect(page.locator(".text").first).to_have_text(text)

    picture, text = pipelines.draw_page(3)
    pick(page, "page", lines=encoded(picture))
    expect(page.locator(".text")).to_have_text(text)
    expect(page.locator(".boxes .read")).to_have_text(text.split())

    halves = np.full((40, 40, 3), 100, np.uint8)
    halves[:, :20, 0] = halves[:, 20:, 1] = 200
    pick(page, models.MASK_TAG, halves=encoded(halves))
    expect(page.locator(".legend li")).to_have_text(["050.0%", "150.0%"])
    shown = opened(saved(page, "Save: Your image"))
    np.testing.assert_allclose(shown.getpixel((99, 99))[:3], [200, 100, 100], atol=3)  # class 0 stays clear
    assert shown.getpixel((540, 99))[2] > 150  # and class 1 is blue
    np.testing.assert_array_equal(opened(saved(page, "Save: mask")), halves.argmax(axis=2))

    assert page.locator("main b:not(.chart b), main i, main d").count() == 0
    assert not page.errors and all(url.startswith((zoo.url, "data:", "blob:")) for url in page.asked)


def test_the_api_page_sends_a_file_with_the_key_and_loads_only_from_the_server(guarded, page):
    page.goto(f"{guarded.url}/docs/")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".modal-ux input").fill(KEY)
    page.get_by_role("button", name="Apply credentials").click()
    page.locator(".close-modal").click()
    page.locator("#operations-default-predict .opblock-summary-control").click()
    page.get_by_placeholder("tag", exact=True).fill("m")
    page.locator("input[type=file]").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": png(0)}
    )
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text(f"{1 + pixels(0).mean() / 255:.6f}"[:4])
    assert not page.errors and all(url.startswith((guarded.url, "data:", "blob:")) for url in page.asked)


def test_the_page_keeps_its_tag_and_its_links_at_hand_and_shows_what_is_dropped(zoo, page):
    page.goto(zoo.url)
    pick(page, "shapes", **{f"{seed}.png": png(seed) for seed in range(8)})
    page.mouse.wheel(0, 1500)
    page.wait_for_function("scrollY >= 1500")
    expect(link := page.get_by_role("link", name="Models")).to_be_in_viewport()
    link.click()
    expect(page.get_by_role("heading", name="Models")).to_be_in_viewport()
    page.evaluate(HAND_OVER, ["drop", list(png(0))])
    expect(page.get_by_role("heading", name="drop.png")).to_be_in_viewport()
    expect(page.locator("#snippets")).to_contain_text("@drop.png")
    page.reload()
    expect(page.get_by_label("Tag", exact=True)).to_have_value("shapes")


def test_a_model_of_tensors_has_charts_and_lines_to_copy_and_its_failures_show(zoo, page):
    page.goto(f"{zoo.url}/?tag=plain")
    expect(page.locator("#advice")).to_contain_text("plain takes tensors")
    page.get_by_label("Copy the Python lines").click()
    subprocess.run([sys.executable, "-c", page.evaluate("navigator.clipboard.readText()")], check=True)
    assert page.locator(".failing").count() == 0
    wait_until(
        lambda: zoo.http.post("/predict/plain", content=png(0)).is_error and page.locator(".failing").count()
    )
    expect(page.locator("#live-title")).to_have_text("Live: plain")


def test_boxes_lie_on_the_upright_image_in_any_format_and_can_be_enlarged_and_saved(zoo, page):
    pillow_heif.register_heif_opener()
    upright = np.asarray(pipelines.draw_page(3)[0].convert("RGB"))
    files = {
        "heic": encoded(upright, "HEIF", quality=-1),
        "tiff": encoded(upright, "TIFF"),
        "webp": turned(upright, "WEBP"),
    }
    page.goto(zoo.url)
    for name, file in files.items():
        pick(page, "page", **{name: file})
        expect(page.locator(".original canvas")).to_be_visible()
        expect(page.locator(".result .row")).to_contain_text("letters v1")
        boxes = json.loads(saved(page, "Save JSON"))["predictions"][0]["boxes"]
        shown = opened(saved(page, "Save: Your image")).convert("RGB")
        scale = shown.width / upright.shape[1]
        assert len(boxes) == 3 and abs(shown.height - scale * upright.shape[0]) <= 1
        for x, y in (np.mean(box["corners"][2:], axis=0) * scale for box in boxes):
            near = np.asarray(shown.crop((x - 2, y - 2, x + 3, y + 3)), int)
            assert (near[..., 0] - near[..., 2]).max() > 150  # yellow
    page.get_by_role("button", name="Enlarge: Your image").click()
    assert (
        page.locator("dialog canvas").bounding_box()["width"]
        > page.locator("main .original canvas").bounding_box()["width"]
    )
    assert not page.errors


def test_a_dropped_folder_gives_its_images(zoo, page, tmp_path):
    for name in ("a/10.png", "a/9.PNG", "a/b/1.png", "a/.hidden.png", "a/notes.txt", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(png(0))
    page.goto(zoo.url)
    page.get_by_label("Tag", exact=True).select_option("shapes")
    drop(page, tmp_path / "a")
    expect(page.locator(".answer:has(.scores) h3")).to_have_text(["a/9.PNG", "a/10.png", "a/b/1.png"])
    drop(page, tmp_path / "empty")
    expect(page.locator("#try-note")).to_contain_text("no image")


def test_it_fits_a_phone_on_another_machine(zoo, page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(zoo.url.replace("127.0.0.1", "server.test"))
    pick(page, "page", **{"long" * 40: encoded(pipelines.draw_page(3)[0])})
    page.get_by_text("Ray dashboard").click()
    port = zoo.printed("Dashboard").rpartition(":")[2]
    expect(page.locator("nav pre")).to_have_text(f"ssh -L {port}:127.0.0.1:{port} server.test")
    outside = "[...document.querySelectorAll('body *')].filter(each => each.getBoundingClientRect().right > 340).length"
    assert page.evaluate(outside) == 0 and page.evaluate("document.documentElement.scrollWidth") == 340
    page.goto(f"{zoo.url}/docs")
    expect(page.get_by_text("Authorization: Bearer KEY")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_lines_to_copy_run(zoo, page, tmp_path):
    page.goto(zoo.url)
    page.get_by_label("Tag", exact=True).select_option(models.MASK_TAG)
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
    field = page.get_by_label("This server needs an API key")
    expect(field).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.locator("#key-problem")).to_be_visible()
    expect(field).to_be_focused()
    page.route("**/*", lambda route: route.abort())
    expect(page.locator("#notice")).to_contain_text("does not answer")
    page.unroute("**/*")
    expect(page.locator("#notice")).to_be_hidden()
    page.route("**/models", lambda route: route.abort(), times=1)  # the page must try again by itself
    page.keyboard.type(f"{KEY}\n")
    expect(page.get_by_label("Tag", exact=True)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Pick images")).to_be_focused()
    with page.expect_file_chooser() as choosing:
        page.keyboard.press("Enter")
    choosing.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png(0)})
    expect(page.locator(".answer pre")).to_contain_text(f"{1 + pixels(0).mean() / 255:.6f}"[:4])
    assert KEY not in page.content() + "".join(page.asked) and not page.errors


def test_a_late_refusal_harms_neither_typing_nor_a_newer_key(guarded, page):
    def refuse(route):
        with page.expect_event("requestfinished", lambda request: request == route.request):
            route.continue_()
        page.evaluate("fetch('healthz').then(() => {})")  # by then the page has dealt with the refusal

    page.add_init_script("AbortSignal.timeout = () => undefined")  # a busy machine may hold a request long
    page.goto(guarded.url)
    field, held = page.get_by_label("This server needs an API key"), []
    expect(field).to_be_focused()
    page.route("**/models", lambda route: held.append(route) if len(held) < 2 else route.continue_())
    page.keyboard.type("wrong\n\n")
    wait_until(lambda: page.title() and len(held) == 2)  # routes are handled only during a call
    field.fill(KEY[:3])
    refuse(held[0])
    page.keyboard.type(KEY[3:])
    expect(field).to_have_value(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Tag", exact=True)).to_be_focused()
    page.route("**/models", lambda route: None)  # so that no later look can undo a lock
    refuse(held[1])
    assert not field.is_visible()


def test_ray_s_dashboard_takes_its_token_and_shows_each_model_with_its_logs(zoo, page):
    # Whichever Ray came second to its agent's usual port would show no logs.
    assert 52365 not in {each.laddr.port for process in zoo.family() for each in process.net_connections()}
    page.goto(f"{zoo.printed('Dashboard')}/#/serve")
    page.get_by_role("dialog").locator("input").first.fill(ray_token())
    page.get_by_role("button", name="Submit").click()
    page.get_by_label("Page Size").fill("100")
    app = zoo.model("shapes")["app"]
    assert app.startswith("tagserve.shapes.v1.")
    expect(page.get_by_role("link", name=app).first).to_be_visible()
    page.goto(f"{zoo.printed('Dashboard')}/#/serve/applications/{app}/Model")
    expect(page.get_by_text(re.compile("shapes.* serves on the CPU with openvino")).first).to_be_attached()
