"""The review page, used as people would."""

import pytest
from playwright.sync_api import expect

from tests.support import captures, retraining, toy
from tests.support.captures import id_of
from tests.support.guarded import ADMIN_KEY
from tests.support.images import encoded, png
from tests.support.pipelines import draw_line
from tests.support.servers import wait_until


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def open_review(page, server, tag, count):
    page.add_init_script(f"sessionStorage['tagserve-key'] = {ADMIN_KEY!r}")
    page.goto(f"{server.url}/review?tag={tag}")
    expect(page.locator("#grid li")).to_have_count(count)


def test_the_keyboard_alone_labels_adds_a_class_undoes_and_turns_the_page(zoo, keeping, page):
    kept = keeping("shapes.yaml", "shapes")
    ids = [captures.sight(kept, png(seed), "b") for seed in range(62)][::-1]
    open_review(page, zoo, "shapes", 60)
    expect(page.locator("#grid canvas").first).to_be_visible()
    press(page, "a", "4", "d", "Shift+ArrowRight", "Shift+ArrowRight", "3", "1", "u")
    expect(page.locator("#said")).to_have_text("Undone: 1 image.")
    press(page, "t", *"<i>x", "Enter")
    expect(page.locator("#said")).to_contain_text('There is no class "<i>x"')
    press(page, "Tab", "Tab", "Enter", "5")
    expected = dict(zip(ids, ["b", "<d>", None, "c", "c", "c", "<i>x", "<i>x"], strict=False))
    wait_until(
        lambda: page.wait_for_timeout(20) or captures.labels(kept) == expected,
        explain=lambda: captures.labels(kept),
    )
    expect(page.locator("#grid .verdict").nth(6)).to_have_text("✓ <i>x")

    press(page, "e")
    expect(page.locator("#viewer pre")).to_contain_text('"request_id": "q"')
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Escape", "x")
    expect(page.locator("#said")).to_have_text("Deleted: 1 image.")
    press(page, "Home", "2", "1", "s", "a", "4")  # neither of the last two may touch what has a label
    expect(page.locator("#grid .unreviewed")).to_have_count(0)
    expected = dict.fromkeys(ids[10:60], "b") | expected | {ids[9]: "a"}
    assert captures.labels(kept) == expected
    press(page, "Enter")
    expect(page.locator("#grid li")).to_have_count(2)
    page.get_by_label("Show").select_option("Labelled")
    expect(page.locator("#total")).to_contain_text("58 images")
    assert not list(kept.glob(f"*/{ids[8]}*")) and not page.errors


def test_two_people_see_each_other_s_labels_and_a_phone_needs_no_keys(zoo, keeping, page):
    kept = keeping("shapes.yaml", "shapes")
    ids = [captures.sight(kept, png(seed), "b") for seed in range(4)][::-1]
    phone = page.context.browser.new_page(
        viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True
    )
    for each in (page, phone):
        open_review(each, zoo, "shapes", 4)
    phone.route("**/captures/*ids=*", lambda route: route.fulfill(status=503))  # so that it stays behind
    press(page, "3")
    expect(page.locator("#grid .labelled")).to_have_count(1)
    for name in ("Select all", "Accept"):
        phone.get_by_role("button", name=name, exact=True).tap()
    expect(page.locator("#grid .labelled")).to_have_count(4)
    assert captures.labels(kept) == dict(zip(ids, "cbbb", strict=True))
    expect(phone.locator("#said")).to_contain_text("Somebody else had changed 1 image")
    held = []
    page.route("**/captures/*ids=*", lambda route: held.append(route))
    wait_until(lambda: page.wait_for_timeout(20) or held)
    phone.unroute("**/captures/*ids=*")
    expect(phone.locator("#grid .labelled")).to_have_count(4)
    phone.locator("#grid li").first.tap()
    phone.get_by_role("button", name="Discard").tap()
    expect(phone.locator("#grid .discarded")).to_have_count(1)
    press(page, "Home", "1")  # before the reply that will tell of the discard
    page.unroute("**/captures/*ids=*")
    expect(page.locator("#said")).to_contain_text("Somebody else had changed 1 image")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 360


def test_with_many_classes_the_keys_offer_each_image_s_best_and_a_digit_has_its_own(zoo, keeping, page):
    kept = keeping("shapes.yaml", "shapes")
    for seed in range(20):
        captures.label(kept, png(seed), f"class {seed}")
    ids = [
        captures.sight(kept, png(seed), prediction={"classes": [{"label": each} for each in best]})
        for seed, best in ((20, "ab1"), (21, "ac"))
    ]
    open_review(page, zoo, "shapes", 2)
    for buttons, key in ((["1a", "2c"], "2"), (["2a", "3b", "11"], "1")):
        expect(page.locator("#class-keys button")).to_have_text(buttons)
        press(page, key)
    expect(page.locator("#grid .labelled")).to_have_count(2)
    assert [captures.labels(kept)[id] for id in ids] == ["1", "c"]


def test_a_text_is_corrected_from_the_model_s_reading(zoo, keeping, page):
    kept, image = keeping("letters/model.yaml", "letters", sample=1), encoded(draw_line("rgb"))
    zoo.client["letters"].predict(image)
    wait_until(lambda: captures.records(kept))
    open_review(page, zoo, "letters", 1)
    press(page, "t", "End", "y", "Enter")
    expect(page.locator("#grid .labelled")).to_have_count(1)
    assert captures.labels(kept) == {id_of(image): "rgby"}


def test_the_console_leads_to_the_shadow_s_differences_and_shows_the_live_accuracy(changing, page, tmp_path):
    capture = f"capture: {{to: {tmp_path}, sample: 1, disagreements: true}}\n"
    for version, centres in ((1, retraining.GOOD), (2, retraining.WORSE)):
        toy.write(tmp_path / f"new/{version}", 0, centres=centres)
    (tmp_path / "new/model.yaml").write_text(
        retraining.SETTINGS + capture + "versions: {traffic: {1: 100}, shadow: 2}"
    )
    (tmp_path / "new").rename(changing.models / "dusk")
    changing.wait_for("dusk", (2, "ready"), (1, "ready"))
    for level in (20, 45, 60, 100):  # 45 lies between the two versions' first borders
        retraining.draw(tmp_path / f"{level}.png", level)
    changing.client["dusk"].predict_many(sorted(tmp_path.glob("*.png")))
    wait_until(lambda: len(captures.records(tmp_path / "dusk")) == 5)

    page.goto(changing.url)
    page.get_by_role("link", name="1 differed").click()
    expect(card := page.locator("#grid li")).to_contain_text(["v1 dark grey"])
    expect(card).to_contain_text(["Shadow v2 night"])
    press(page, "1")
    expect(page.locator("#said")).to_contain_text("Saved")
    page.goto(changing.url)
    page.locator('a[href*="tag=dusk"]', has_text="Review the sample").click()
    expect(page.locator("#grid li")).to_have_count(3)
    press(page, "s", "a")
    expect(page.locator("#grid .labelled")).to_have_count(3)
    assert changing.model("dusk")["live_accuracy"]["accuracy"] == pytest.approx(0.75)
    assert "right on 75.0% of images in use (95% interval 30.1% to 95.4%" in retraining.run(
        changing, "status", "dusk"
    )
