"""A retrained model is evaluated, gated, shadowed and promoted, by the commands that a CI job runs."""

import json
import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn import metrics

from serve_app import TagserveError
from tests.support import models, toy
from tests.support.images import png
from tests.support.inprocess import prepare_all
from tests.support.retraining import GATE, GOOD, SETTINGS, SHUFFLED, WORSE, draw, run, serve, write_holdout
from tests.support.servers import tagserve_process, wait_until
from tests.support.traffic import Traffic

STUCK = """
import pathlib, time

def preprocess(image):
    while image.width == 17 and pathlib.Path({!r}).exists():
        time.sleep(0.02)
    if image.width == 17:
        raise ValueError("no luck")
    return [[[0.0] * 3] * 16] * 16
"""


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
            expect(page.locator("#models")).to_contain_text(text.replace("`", ""))  # shown as code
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

        assert "10% canary" in promote(2, "--percent", 10)
        console_shows("10% canary")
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
        assert f"tagserve evaluate pets {server.models}/pets/holdout --version 3" in said
        run(server, "status", "pets", "--check", code=1)
        with pytest.raises(TagserveError, match="The gate stopped it"):  # even for a caller who names it
            server.client["pets"].predict(png(0), version=3)

        before = settings.read_text()
        assert "The gate stopped it" in run(server, "promote", "pets", 3, *to, code=1)
        assert settings.read_text() == before and not server.model("pets")["unstored_verdicts"]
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


@pytest.mark.slow
def test_promote_takes_back_its_edit_when_the_server_then_stops_the_version(server, tmp_path):
    folder, to = tmp_path / "skipped", ("--to", server.models)
    for version, centres in enumerate([GOOD, SHUFFLED, GOOD], 1):
        toy.write(folder / str(version), version, centres=centres)
    write_holdout(folder / "holdout")
    models.write(folder / "model.yaml", before := SETTINGS + GATE + "versions: {traffic: {1: 100}}")
    folder = folder.rename(server.models / "skipped")
    run(server, "deploy", "--verdicts-only", *to, "--tag", "skipped")
    assert len(list(folder.glob(".verdicts/*.json"))) == 2  # version 2 was never loaded
    with Traffic(server.url, "skipped", clients=2, raw=True) as traffic:
        said = run(server, "promote", "skipped", 2, *to, code=1)
    assert "The settings are as they were" in said and "The gate stopped it" in said
    assert (folder / "model.yaml").read_text() == before and set(traffic.answers) == {(1, 1)}
    with patch.dict(os.environ, TAGSERVE_CACHE=str(tmp_path)):  # as on another machine
        said = run(server, "promote", "skipped", 2, *to, code=1)
    assert "The gate stopped it" in said and "The settings are" not in said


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
    shown = [each.get_attribute("alt") for each in page.locator("img").all()]
    assert page.locator("#wrong img").count() == 48 and len(set(shown)) == len(shown) > 48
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
def test_a_refusal_outlasts_a_restart_and_ends_when_the_labels_are_corrected(tmp_path):
    folder, cache = tmp_path / "models/pets", tmp_path / "cache"
    toy.write(folder / "1", 1, centres=GOOD)
    models.write(folder / "model.yaml", SETTINGS + "evaluation: {photos: holdout, min_accuracy: 0.9}")
    write_holdout(folder / "holdout")

    def swap_two_classes():
        for old, new in (("NIGHT", "x"), ("WHITE", "NIGHT"), ("x", "WHITE")):
            (folder / "holdout" / old).rename(folder / "holdout" / new)

    swap_two_classes()
    with serve(folder.parent, TAGSERVE_CACHE=str(cache)) as server:
        (before,) = server.model("pets")["versions"]
    (folder / "holdout").rename(tmp_path / "holdout")
    (folder / "1/weights").chmod(0o600)
    with serve(folder.parent, TAGSERVE_CACHE=str(cache)) as server:
        assert server.model("pets")["reason"] == before["reason"] and not before["evaluation"]["passed"]
        (tmp_path / "holdout").rename(folder / "holdout")
        swap_two_classes()
        assert "It passed the gate" in run(server, "status", "pets", "--wait", "--check")


@pytest.mark.slow
def test_new_files_under_a_shadow_s_number_start_its_figures_again(server):
    folder = server.models / "twin"
    for version in (1, 2):
        toy.write(folder / str(version), version, centres=GOOD)
    models.write(folder / "model.yaml", SETTINGS + "versions: {shadow: 2}")
    server.wait_for("twin", (2, "ready"), (1, "ready"))
    server.client["twin"].predict(png(0))
    run(server, "evaluate", "twin", server.models / "pets/holdout", "--version", 2, "--against", 1)
    wait_until(lambda: server.model("twin")["shadow"]["agreed"])
    assert sum(server.model("twin")["shadow"][key] for key in ("agreed", "differed", "dropped")) == 1
    assert [server.metric("answers_total", model="twin", version=each) for each in "12"] == [1, 1]

    toy.write(folder / "2", 2, centres=SHUFFLED)
    wait_until(lambda: "2 (outdated)" in run(server, "status", "twin"))
    run(server, "status", "twin", "--wait", "--check")
    server.client["twin"].predict(png(20))
    assert wait_until(lambda: (each := server.model("twin")["shadow"])["differed"] and each)["agreement"] == 0


@pytest.mark.slow
def test_deploy_makes_a_single_file_version_1_under_load(server, tmp_path):
    (toy.write(tmp_path / "old", 1, centres=WORSE) / "weights").rename(server.models / "lone.bin")
    models.write(server.models / "lone.yaml", SETTINGS + GATE.replace("holdout", "pets/holdout"))
    server.wait_for("lone", (1, "ready"))
    with Traffic(server.url, "lone", clients=6, raw=True) as traffic:
        said = run(
            server,
            "deploy",
            toy.write(tmp_path / "new", 2, centres=GOOD),
            "--to",
            server.models,
            "--tag",
            "lone",
        )
        assert "for version 1" in said and set(traffic.next_answers()) == {(2, 2)}
    assert (server.models / "lone/1/lone.bin").exists() and not list(server.models.glob("lone.*"))


@pytest.mark.slow
def test_a_canary_with_other_labels_breaks_no_pipeline(server, tmp_path):
    toy.write(server.models / "sorted/1", 1, SETTINGS, centres=GOOD)
    models.write(server.models / "sorted/model.yaml", "versions: {traffic: {1: 99, 2: 1}}")
    models.write(server.models / "sorter.yaml", "steps: [{model: sorted}, {when: {label: night}}]")
    server.wait_for("sorter", (1, "ready"))
    other = toy.write(tmp_path / "other", 2, SETTINGS.replace("night", "black"), centres=GOOD)
    to = "--to", server.models
    assert "break step 2 of the pipeline sorter" in run(
        server, "deploy", other, *to, "--tag", "sorted", code=1
    )
    assert "no label 'night'" in run(server, "promote", "sorted", 2, *to, code=1)
    assert {server.client["sorter"].predict(png(0)).versions["sorted"] for _ in range(110)} == {1}
    wait_until(lambda: server.metric("answers_total", model="sorted", version="1") == 110)
