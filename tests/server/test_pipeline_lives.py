"""A pipeline comes and goes with its file, and its models change under it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app import TagserveError
from tests.support import models, toy
from tests.support.images import png
from tests.support.servers import Server, wait_until
from tests.support.traffic import Traffic

pytestmark = pytest.mark.slow

FUNCTIONS = """
def quarters(image, prediction):
    return {"boxes": [{"x1": x, "y1": y, "x2": x + 8, "y2": y + 8} for x in (0, 8) for y in (0, 8)]}

def only_answer(image, prediction):
    (answer,) = {round(box["models"]["part"]["outputs"]["output_0"][0], 4) for box in prediction["boxes"]}
    return {"outputs": {"output_0": [answer]}}
"""
GATE = """
import os, pathlib, time

def postprocess(outputs):
    gate = pathlib.Path(os.environ["GATE"])
    with gate.with_name("seen").open("a") as seen:
        seen.write(".")
    while gate.exists():
        time.sleep(0.02)
    return "passed"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lives") / "models"
    models.write(toy.write(folder / "gated", 0, "module: gate.py\nbatch: {max_size: 1}") / "gate.py", GATE)
    models.write(folder / "steps.py", FUNCTIONS)
    models.write(folder / "held.yaml", "steps: [{python: 'steps.py:quarters'}, crop, {model: gated}]")
    environment = toy.ENVIRONMENT | {"GATE": str(folder.with_name("gate"))}
    with Server(folder, "--poll-seconds", 0.2, "--max-queue-rows", 24, env=environment) as server:
        yield server


def test_a_pipeline_waits_for_its_model_and_follows_its_versions_under_load(server):
    folder = server.models
    models.write(folder / "parts.yaml", "steps: [{python: 'steps.py:quarters'}, crop, {model: part}]")
    server.wait_for("parts", (1, "failed"))
    assert "Step 3 (model part): There is no model 'part'" in server.model("parts")["reason"]
    toy.write(folder / "part/1", 1)
    # It fails a request whose crops were answered by two versions.
    models.write(folder / "whole.yaml", "steps: [{model: parts}, {python: 'steps.py:only_answer'}]")
    server.wait_for("whole", (1, "ready"))
    with Traffic(server.url, "whole", clients=8) as traffic:
        models.write(folder / "part/model.yaml", "versions: {traffic: {1: 50, 2: 50}}")
        toy.write(folder / "part/2", 2)
        server.wait_for("part", (2, "ready"), (1, "ready"))
        split = traffic.next_answers(100)
        assert split[1, 1] == pytest.approx(50, abs=10) and split[1, 1] + split[1, 2] == 100
        (folder / "part/model.yaml").unlink()
        server.wait_for("part", (2, "ready"))
        assert set(traffic.next_answers()) == {(1, 2)}
    shutil.rmtree(folder / "part")
    (folder / "whole.yaml").unlink()
    wait_until(lambda: server.model("parts")["state"] == "failed" and not server.model("whole"))


def test_a_pipeline_wakes_its_idle_model(server):
    toy.write(server.models / "dozy", 1, "replicas: {min: 0, idle_seconds: 1}")
    models.write(server.models / "waker.yaml", "steps: [{model: dozy}]")
    server.wait_for("waker", (1, "ready"))
    server.wait_for("dozy", (1, "idle"))
    assert server.client["waker"].predict(png(0)).versions == {"dozy": 1}


def test_overload_is_refused_and_a_deadline_reaches_the_steps(server):
    gate, seen = server.models.with_name("gate"), server.models.with_name("seen")

    def ask(timeout):
        try:
            return len(server.client["held"].predict(png(0), timeout=timeout).boxes)
        except TagserveError as error:
            return error.code

    seen.write_text("")
    gate.touch()
    try:
        with ThreadPoolExecutor(40) as pool:
            assert set(pool.map(ask, [5] * 40)) == {"overloaded", "deadline_exceeded"}
    finally:
        gate.unlink()
    assert ask(60) == 4
    assert len(seen.read_text()) < 12  # of the 64 crops that waited


def test_a_bad_image_and_a_failed_example_are_named(server):
    bad, good = server.client["held"].predict_many([b"junk", png(0)])
    assert bad.code == "bad_image" and good.boxes[0].models["gated"].data == {"result": "passed"}
    (server.models / "a.png").write_bytes(png(0))
    models.write(server.models / "checked.yaml", "steps: [{model: gated}]\nexamples: {a.png: cat}")
    server.wait_for("checked", (1, "failed"))
    assert "a.png" in server.model("checked")["reason"]
