"""A retrained model is evaluated, gated, shadowed and promoted, by the commands that a CI job runs."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from sklearn import metrics

from serve_app import TagserveError
from tests.support import models, toy
from tests.support.images import png
from tests.support.inprocess import prepare_all
from tests.support.servers import Server, tagserve, tagserve_process, wait_until
from tests.support.traffic import Traffic

LABELS = ["night", "dark grey", "mid", "<b>pale", "light", "white"]
GOOD = [20, 60, 100, 140, 180, 220]
WORSE, SHUFFLED = [each + 12 for each in GOOD], GOOD[1:] + GOOD[:1]
SETTINGS = f"image: {{scale: 0..1}}\noutput: {{tensor: scores, labels: {LABELS}}}\n"
GATE = "evaluation: {photos: holdout, min_accuracy: 0.1, max_drop: 0.01}  # every Monday\n"
STUCK = """
import pathlib, time

def preprocess(image):
    while image.width == 17 and pathlib.Path({!r}).exists():
        time.sleep(0.02)
    if image.width == 17:
        raise ValueError("no luck")
    return [[[0.0] * 3] * 16] * 16
"""


def draw(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (16, 16), int(np.clip(level, 0, 255))).save(path)


def write_holdout(folder):
    random = np.random.default_rng(0)
    for label, centre in zip(LABELS, GOOD, strict=True):
        for number in range(30):
            draw(folder / label.upper().replace(" ", "_") / f"{number}.png", random.normal(centre, 11))
    (folder / "MID/cut.png").write_bytes(b"junk")


def run(server, *arguments, code=0):
    environment = toy.ENVIRONMENT | {"TAGSERVE_URL": server.url}
    result = tagserve(*arguments, check=False, env=environment)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout if "--json" in arguments else result.stdout + result.stderr


def serve(folder, **environment):
    return Server(folder, "--poll-seconds", 0.2, env=toy.ENVIRONMENT | environment)


@pytest.fixture(scope="module")
def server(changing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weekly")
    for version, centres in ((1, WORSE), (2, GOOD)):
        toy.write(folder / f"both/{version}", version, centres=centres)
    models.write(folder / "both/model.yaml", SETTINGS + "versions: all")
    toy.write(folder / "pets/1", 1, centres=WORSE)
    models.write(folder / "pets/model.yaml", SETTINGS)
    write_holdout(folder / "pets/holdout")
    prepare_all(folder, toy.ENVIRONMENT)
    for tag in ("both", "pets"):
        (folder / tag).rename(changing.models / tag)
    changing.wait_for("both", (2, "ready"), (1, "ready"))
    changing.wait_for("pets", (1, "ready"))
    return changing


def test_a_week_in_the_life_of_a_model(server, tmp_path, page):
    def console_shows(*texts):
        page.goto(server.url)
        for text in texts:
            expect(page.locator("#models")).to_contain_text(text)
        page.goto("about:blank")  # or it would keep asking

    to, settings = ("--to", server.models), server.models / "pets/model.yaml"

    def promote(version, *how):
        run(server, "promote", "pets", version, *to, *how)
        return run(server, "status", "pets", "--version", version, "--wait", "--check")

    with Traffic(server.url, "pets", clients=6, pause=0.1, raw=True) as traffic:
        settings.write_text(SETTINGS + GATE)
        promote(1)
        said = run(server, "deploy", toy.write(tmp_path / "better", 2, centres=GOOD), *to, "--tag", "pets")
        passed = server.model("pets")["versions"][0]["evaluation"]
        assert passed["accuracy"] > passed["baseline_accuracy"] and passed["photos"] == 180
        assert f"{passed['accuracy']:.2%}" in said and "pets v2 serves, and takes 0%" in said

        assert "shadow" in promote(2, "--shadow")
        wait_until(lambda: min(server.model("pets")["shadow"][key] for key in ("agreed", "differed")) > 3)
        assert "As the shadow, it agrees on" in run(server, "status")
        console_shows("As the shadow, it agrees on", passed["summary"])
        assert server.metric("shadow_images_total", model="pets", version="2", outcome="agreed") > 3
        assert server.metric("answers_total", model="pets", version="2", label="night")
        requests = [server.metric("requests_total", model="pets", version=each) for each in "12"]
        assert set(traffic.answers) == {(1, 1)} and requests[0] > requests[1] == 0

        promote(2, "--percent", 10)
        assert traffic.next_answers(100)[2, 2] == pytest.approx(10, abs=3)
        promote(2)
        assert set(traffic.next_answers()) == {(2, 2)}

        said = run(
            server, "deploy", toy.write(tmp_path / "bad", 3, centres=SHUFFLED), *to, "--tag", "pets", code=1
        )
        stopped = server.model("pets")["versions"][0]["evaluation"]
        assert (stopped["passed"], stopped["baseline_accuracy"]) == (False, passed["accuracy"])
        assert (
            f"{stopped['accuracy']:.2%}" in said and f"against {passed['accuracy']:.2%} for version 2" in said
        )
        console_shows(stopped["summary"])
        run(server, "status", "pets", "--check", code=1)
        with pytest.raises(TagserveError, match="The gate stopped it"):  # even for a caller who names it
            server.client["pets"].predict(png(0), version=3)

        assert "lacks" in run(server, "deploy", tmp_path / "bad", "--to", tmp_path, "--tag", "pets", code=1)
    assert "# every Monday" in settings.read_text()


@pytest.mark.slow
def test_a_rollback_skips_the_gate_and_new_files_under_an_old_number_do_not(server):
    folder = server.models / "back"
    toy.write(folder / "1", 1, centres=WORSE)
    write_holdout(folder / "holdout")
    models.write(folder / "model.yaml", SETTINGS + GATE)
    server.wait_for("back", (1, "ready"))
    toy.write(folder / "2", 2, centres=GOOD)
    server.wait_for("back", (2, "ready"))
    with Traffic(server.url, "back", clients=6, raw=True) as traffic:
        run(server, "promote", "back", 1, "--to", server.models)  # which is worse by far more than max_drop
        run(server, "status", "back", "--version", 1, "--wait", "--check")
        assert set(traffic.next_answers()) == {(1, 1)}
        toy.write(folder / "2", 4, centres=SHUFFLED)
        assert "against" in run(server, "status", "back", "--version", 2, "--wait", "--check", code=1)


def test_the_figures_equal_scikit_learn_s(server):
    holdout = server.models / "pets/holdout"
    files = sorted(holdout.glob("*/[0-9]*.png"))
    truth = [file.parent.name.lower().replace("_", " ") for file in files]
    answers = {each: server.client["both"].predict_many(files, version=each, top_k=6) for each in (1, 2)}
    right = {each: np.array([one.label for one in answers[each]]) == truth for each in answers}
    figures = json.loads(run(server, "evaluate", "both", holdout, "--against", 1, "--json"))
    for own, given in ((figures, answers[2]), (figures["against"], answers[1])):
        said = [each.label for each in given]
        scores = [[each.score for each in sorted(one.classes, key=lambda each: each.label)] for one in given]
        assert own["accuracy"] == pytest.approx(metrics.accuracy_score(truth, said))
        assert own["top5"] == pytest.approx(metrics.top_k_accuracy_score(truth, scores, k=5))
        precision, recall, _, photos = metrics.precision_recall_fscore_support(truth, said)
        found = [[each[key] for each in own["classes"]] for key in ("precision", "recall", "photos")]
        np.testing.assert_allclose(found, [precision, recall, photos])
    changes = [figures["against"][key] for key in ("fixed", "broke")]
    assert changes == [(right[2] & ~right[1]).sum(), (right[1] & ~right[2]).sum()] and min(changes) > 0
    assert (figures["photos"], figures["examples"]["unusable"]) == (180, ["MID/cut.png"])

    offline = run(server, "evaluate", "both", holdout, "--against", 1, "--json", "--models", server.models)
    assert json.loads(offline) == figures
    said = run(server, "evaluate", "both", holdout, "--version", 1, "--min-accuracy", 0.99, code=4)
    assert f"{figures['against']['accuracy']:.2%}" in said and "PRECISION" in said
    agreement = np.mean([one.label == two.label for one, two in zip(*answers.values(), strict=True)][:30])
    assert f"agree on {agreement:.2%}" in run(server, "evaluate", "both", files[0].parent, "--against", 1)
    assert "match no class: holdout" in run(server, "evaluate", "both", holdout.parent, code=1)


@pytest.mark.slow
def test_the_report_is_readable_with_1000_classes_on_a_phone(tmp_path, page):
    labels = [f"<i>class {number} with a rather long name" for number in range(1000)]
    for version in (1, 2):
        toy.write(tmp_path / f"models/many/{version}", 0, centres=list(np.arange(1000) / 4 + version % 2))
    models.write(tmp_path / "models/many/model.yaml", f"output: {{tensor: scores, labels: {labels}}}")
    for number, label in enumerate(labels):
        draw(tmp_path / "photos" / label / "<u>.png", number // 4)
    arguments = "--against", 1, "--models", tmp_path / "models", "--report", tmp_path / "report.html"
    # Playwright's event loop runs in this thread.
    tagserve_process("evaluate", "many", tmp_path / "photos", *arguments, env=os.environ | toy.ENVIRONMENT)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#headlines")).to_contain_text("25.00%")
    assert (
        page.locator("#matrix tbody tr").count() == 20 and page.locator("#classes tbody tr").count() == 1000
    )
    assert page.locator("#wrong img").count() == page.locator("#differ img").count() == 48
    page.locator("summary").click()
    assert page.evaluate("[...document.images].every(each => each.naturalWidth === 16)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("i, u").count() == 0 and "<i>class" in page.locator("#pairs").inner_text()
    assert not page.errors and all(url.startswith(("data:", "file:")) for url in page.asked)


@pytest.mark.slow
def test_a_shadow_that_hangs_or_fails_costs_callers_nothing(server, tmp_path):
    (stuck := tmp_path / "stuck").touch()
    folder = server.models / "haunted"
    models.write(folder / "model.yaml", "versions: {shadow: 2, labels: {old: 1}}")
    toy.write(folder / "1", 1)
    assert "missing" in run(server, "status", "haunted", "--wait", "--check", code=1)
    assert server.states("haunted") == [(2, "missing"), (1, "ready")]
    assert 'tagserve_load_failures_total{model="haunted",version="2"} 0.0' in server.get("/metrics").text
    assert "can only compare versions" in run(server, "evaluate", "haunted", server.models / "pets", code=1)

    models.write(toy.write(tmp_path / "2", 2, "module: stuck.py") / "stuck.py", STUCK.format(str(stuck)))
    run(server, "deploy", tmp_path / "2", "--to", server.models, "--tag", "haunted")
    assert {server.client["haunted"].predict(png(0, 17, 17), timeout=20).version for _ in range(10)} == {1}
    stuck.unlink()
    counts = {"version": 2, "agreement": 0, "agreed": 0, "differed": 0, "failed": 2, "dropped": 8}
    wait_until(lambda: server.model("haunted")["shadow"] == counts)

    shutil.rmtree(folder / "1")
    run(server, "status", "haunted", "--wait")
    assert server.states("haunted") == [(2, "ready"), (1, "ready")]
    assert "files have left the folder" in str(server.model("haunted")["warnings"])


@pytest.mark.slow
def test_a_restart_with_the_same_cache_keeps_the_gate_s_verdicts(tmp_path):
    folder, cache = tmp_path / "models/pets", tmp_path / "cache"
    for version, centres in ((1, GOOD), (2, WORSE)):
        toy.write(folder / str(version), version, centres=centres)
    models.write(folder / "model.yaml", SETTINGS + GATE)
    write_holdout(folder / "holdout")
    verdicts = []
    for _ in ("with an empty cache", "with no photos to judge by"):
        with serve(folder.parent, TAGSERVE_CACHE=str(cache)) as server:
            assert server.states("pets") == [(2, "failed"), (1, "ready")]
            verdicts.append([each["evaluation"] for each in server.model("pets")["versions"]])
            if len(verdicts) == 1:
                (folder / "holdout").rename(tmp_path / "holdout")
                continue
            models.write(folder / "model.yaml", SETTINGS + GATE.replace("0.01", "0.5"))
            wait_until(lambda: "The folder 'holdout' can't be read" in str(server.model("pets")["reason"]))
            (tmp_path / "holdout").rename(folder / "holdout")
            server.wait_for("pets", (2, "ready"))
    assert verdicts[0] == verdicts[1] and verdicts[0][0]["baseline_version"] == 1


@pytest.mark.slow
def test_with_no_verdicts_every_version_is_compared_with_the_one_that_is_pinned(tmp_path):
    for version, centres in ((1, GOOD), (2, WORSE), (3, WORSE)):
        toy.write(tmp_path / f"pets/{version}", version, centres=centres)
    models.write(tmp_path / "pets/model.yaml", SETTINGS + GATE + "versions: {traffic: {1: 100}}")
    write_holdout(tmp_path / "pets/holdout")
    with serve(tmp_path) as server:
        server.wait_for("pets", (3, "failed"), (2, "failed"), (1, "ready"))
