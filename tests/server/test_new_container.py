"""A server that has no checkpoint and no verdicts in its cache gives traffic only to what has earned it."""

from collections import Counter

import pytest

from serve_app import TagserveError
from tests.support import models, toy
from tests.support.images import png
from tests.support.inprocess import prepare_all
from tests.support.retraining import GOOD, SETTINGS, SHUFFLED, run, serve, write_holdout

GATE = "evaluation: {photos: ../../holdout, max_drop: 0.01}"
TAGS = {
    "stopped": ([GOOD, SHUFFLED, SHUFFLED], GATE),
    "alone": ([None, SHUFFLED], GATE),
    "canary": ([None, SHUFFLED], "versions: {traffic: {1: 99, 2: 1}}"),
    "unnamed": ([None, SHUFFLED], "versions: {traffic: {1: 100}}"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("container") / "models"
    write_holdout(folder.with_name("holdout"))
    for tag, (versions, settings) in TAGS.items():
        models.write(folder / tag / "model.yaml", SETTINGS + settings)
        for version, centres in enumerate(versions, 1):
            toy.write(folder / tag / str(version), version, centres=centres)
            if not centres:
                (folder / tag / str(version) / "weights").unlink()
    prepare_all(folder, toy.ENVIRONMENT)
    with serve(folder) as server:
        yield server


def outcomes(server, tag):
    found = Counter()
    for _ in range(100):
        try:
            found[server.client[tag].predict(png(0)).version] += 1
        except TagserveError as error:
            found[error.code] += 1
    return found


def test_a_stopped_version_is_no_baseline_and_can_t_be_promoted(server):
    verdicts = [each["evaluation"] for each in server.model("stopped")["versions"]]
    assert [(each["passed"], each["baseline_version"]) for each in verdicts] == [
        (False, 1),
        (False, 1),
        (True, None),
    ]
    assert "only in this server's cache" in run(server, "status", "stopped")
    for version in (2, 3):
        assert "The gate stopped it" in run(
            server, "promote", "stopped", version, "--to", server.models, code=1
        )
    assert outcomes(server, "stopped") == {1: 100}
    assert len(list(server.models.glob("stopped/.verdicts/*.json"))) == 3


def test_no_baseline_is_no_pass(server):
    assert "version 1, which `max_drop` compares it with, has failed" in server.model("alone")["reason"]
    assert outcomes(server, "alone") == {"load_failed": 100}
    assert "There is no model" in run(server, "promote", "alone", 1, "--to", server.models, code=1)
    assert "`max_drop` compares it with" in run(server, "promote", "alone", 2, "--to", server.models, code=1)


def test_a_broken_version_s_traffic_goes_to_no_other(server):
    assert outcomes(server, "canary") == {2: 1, "load_failed": 99}
    assert outcomes(server, "unnamed") == {"load_failed": 100}
    assert server.model("unnamed")["reason"].endswith("as in `versions: {traffic: {2: 100}}`.")
