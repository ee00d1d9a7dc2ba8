"""The console, while its server starts, changes, hangs, stops and comes back."""

import pytest
from playwright.sync_api import expect

from tests.support import toy
from tests.support.console import hand_in, pick
from tests.support.images import png
from tests.support.servers import NO_SCALE, Server
from tests.support.simulated_card import Cards

pytestmark = pytest.mark.slow


def test_the_page_stays_true(tmp_path, page):
    (folder := tmp_path / "models").mkdir()
    notice, titles, states = page.locator("#notice"), page.locator(".result h4"), page.locator(".state")
    with Server(folder, "--no-dashboard", env=toy.ENVIRONMENT | NO_SCALE) as server:
        page.goto(server.url)
        expect(page.locator("#models")).to_contain_text("No model yet")
        hand_in(page, early=png(0))
        expect(page.locator("#try-note")).to_contain_text("No model takes images yet")
        toy.write(folder / "m/1", 1)
        expect(page.locator(".answer")).to_contain_text("its preprocessing is unknown")

        page.get_by_label("Copy the settings lines").first.click()
        (folder / "m/model.yaml").write_text(lines := page.evaluate("navigator.clipboard.readText()"))
        expect(page.locator("#advice")).to_be_empty()
        pick(page, "m", early=png(0))
        expect(titles).to_have_text(["m v1"])
        expect(page.locator(".problem:visible, #try-note:visible, .stale:visible")).to_have_count(0)
        (folder / "m/model.yaml").write_text(lines := lines.replace("}", ", filter: nearest}"))
        expect(page.locator(".stale")).to_contain_text("settings of m v1 have changed")

        (folder / "m/model.yaml").write_text(lines + "\nversions: {serve: all}")
        toy.write(folder / "m/2", 2)
        toy.write(folder / "a", 7, lines)
        page.get_by_label("Version", exact=True).select_option("1")
        page.get_by_label("Compare with").select_option("2")
        pick(page, "m", both=png(0))
        expect(titles).to_have_text(["m v1", "m v2"])
        left, right = (each.bounding_box() for each in titles.all())
        assert left["y"] == right["y"] and left["x"] < right["x"]
        expect(page.locator(".result pre")).to_contain_text(["[ 1.", "[ 2."])
        answers = page.locator("#answers").inner_text()

        expect(states).to_have_text(["ready"] * 3)
        (router,) = server.find("Router")
        router.suspend()
        expect(notice).to_contain_text("has not answered for 5 s")
        router.resume()
        expect(notice).to_be_hidden()

    expect(notice).to_contain_text("does not answer")
    expect(states).to_have_text(["unknown"] * 3)
    expect(page.locator("#live-title")).to_have_text("Not live: m")

    environment = toy.ENVIRONMENT | {"TAGSERVE_API_KEY": "k-51c2e07a"}
    with Server(folder, "--no-dashboard", "--http-port", server.port, env=environment, wait=False):
        expect(page.get_by_label("This server needs an API key")).to_be_visible()
        expect(page.locator(".problem:visible")).to_have_count(0)
        page.keyboard.type("k-51c2e07a\n")
        expect(states).to_have_text(["ready"] * 3)
        expect(page.get_by_label("Tag", exact=True)).to_have_value("m")
        assert page.locator("#answers").inner_text() == answers and not page.errors


def test_a_model_that_has_fallen_back_stands_out(tmp_path, page):
    toy.write(tmp_path / "models/m", 1, card_error=1)
    with Server(tmp_path / "models", "--no-dashboard", env=Cards(tmp_path / "cards").environment) as server:
        page.goto(server.url)
        expect(page.locator("#models .warning")).to_contain_text(
            ["cpu (fallback)", "has fallen back to the CPU"]
        )
