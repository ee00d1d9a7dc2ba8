"""Models change under load. `Traffic` keeps 16 clients sending, and fails on any failed request."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from serve_app import TagserveError
from tests.support import models
from tests.support.images import png
from tests.support.servers import alive, tagserve, wait_until
from tests.support.traffic import Traffic


@pytest.fixture
def server(changing):
    return changing


@pytest.fixture
def tag(server, numbered, request):
    """A new tag with version 1 serving, removed again afterwards."""
    folder = server.models / re.sub(r"\W", "_", request.node.name[5:40])
    numbered(1, folder / "1")
    server.wait_for(folder.name, (1, "ready"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def reason(server, tag):
    return wait_until(lambda: server.model(tag.name)["reason"])


@pytest.mark.parametrize("last", [2, pytest.param(11, marks=pytest.mark.slow)], ids=["one", "ten"])
def test_version_swaps(server, tag, numbered, last):
    with Traffic(server.url, tag.name) as traffic:
        for version in range(2, last + 1):
            old = [psutil.Process(pid) for pid in server.pids(tag.name)]
            numbered(version % 3 + 1, tag / str(version))
            wait_until(lambda version=version: server.model(tag.name)["version"] == version)
            assert set(traffic.next_answers(8)) == {(version, version % 3 + 1)}
        server.wait_for(tag.name, (last, "ready"))
        wait_until(lambda: not alive(old))
    assert all(number == (version % 3 + 1 if version > 1 else 1) for version, number in traffic.answers)


@pytest.mark.slow
def test_predict_resumes_tensors_only_with_the_model_that_began_them(server, tag, numbered, tmp_path):
    def predict(name, *flags):
        arguments = ["predict", tag.name, photos, "-o", tmp_path / name, "--url", server.url, *flags]
        return tagserve(*arguments, check=False)

    def replace_with(number):
        revision = server.model(tag.name)["revision"]
        numbered(number, tag / "1")
        wait_until(lambda: server.model(tag.name)["revision"] not in (revision, None))

    (photos := tmp_path / "photos").mkdir()
    (photos / "0.png").write_bytes(png(0))
    assert predict("a.npy").returncode == 0
    (photos / "1.png").write_bytes(png(1))
    replace_with(2)
    assert "other files or settings" in predict("a.npy", "--resume").stderr
    replace_with(1)  # the same contents, with a new time
    assert predict("a.npy", "--resume").returncode == 0
    assert np.load(tmp_path / "a.npy").astype(int).tolist() == [[1], [1]]


@pytest.mark.slow
def test_a_saved_model_copied_file_by_file(server, tag, tmp_path):
    models.numbered(tmp_path / "m.keras", 5).export(tmp_path / "export", verbose=False)
    data = "variables/variables.data-00000-of-00001"

    def copy(name, part=1.0):
        (tag / "2" / name).parent.mkdir(parents=True, exist_ok=True)
        content = (tmp_path / "export" / name).read_bytes()
        (tag / "2" / name).write_bytes(content[: int(len(content) * part)])

    with Traffic(server.url, tag.name) as traffic:
        copy("saved_model.pb")
        assert "lacks variables/variables.index" in reason(server, tag)
        copy("variables/variables.index")
        copy(data, 0.01)
        wait_until(lambda: "cut short" in (server.model(tag.name)["reason"] or ""))
        assert set(traffic.next_answers()) == set(traffic.answers) == {(1, 1)}
        copy(data)
        server.wait_for(tag.name, (2, "ready"))
        assert set(traffic.next_answers()) == {(2, 5)}


@pytest.mark.slow
def test_a_corrupt_version_and_then_a_rollback(server, tag, numbered):
    # A brisker pace takes the cores from the three loads that this waits for.
    with Traffic(server.url, tag.name, pause=0.3) as traffic:
        numbered(2, tag / ".2")
        os.truncate(tag / ".2/model.keras", 5000)
        (tag / ".2").rename(tag / "2")
        server.wait_for(tag.name, (2, "failed"), (1, "ready"))
        assert "damaged or cut short" in reason(server, tag)
        assert set(traffic.next_answers()) == set(traffic.answers) == {(1, 1)}
        numbered(2, tag / "2")
        server.wait_for(tag.name, (2, "ready"))
        assert set(traffic.next_answers()) == {(2, 2)}
        shutil.rmtree(tag / "2")
        server.wait_for(tag.name, (1, "ready"))
        assert set(traffic.next_answers()) == {(1, 1)}


@pytest.mark.slow
def test_a_canary_splits_as_stated_and_labels_pick_versions(server, tag, numbered):
    pids = server.pids(tag.name)
    with Traffic(server.url, tag.name, pause=0.02) as traffic:
        models.write(
            tag / "model.yaml", "versions: {labels: {stable: 1, canary: 2}, traffic: {1: 90, 2: 10}}"
        )
        assert "name version 2, which is not in the folder" in reason(server, tag)
        numbered(2, tag / "2")
        server.wait_for(tag.name, (2, "ready"), (1, "ready"))
        split = traffic.next_answers(1000)
    assert split.keys() == {(1, 1), (2, 2)} and split[2, 2] == pytest.approx(100, abs=5)
    model = server.client[tag.name]
    assert [model.predict(png(0), version_label=label).version for label in ("stable", "canary")] == [1, 2]
    assert model.predict(png(0), version=2).version == 2 and set(pids) < set(server.pids(tag.name))


@pytest.mark.slow
def test_the_supervisor_is_killed_in_the_middle_of_a_rollout(server, tag, numbered):
    with Traffic(server.url, tag.name) as traffic:
        numbered(2, tag / "2")
        wait_until(
            lambda: server.model(tag.name)["versions"][0]["app"] and (2, "loading") in server.states(tag.name)
        )
        (supervisor,) = server.find("Supervisor")
        server.kill(supervisor.pid)
        server.wait_for(tag.name, (2, "ready"))
        assert set(traffic.next_answers()) == {(2, 2)}
    wait_until(lambda: len(server.find(tag.name)) == 1)


@pytest.mark.slow
def test_a_file_replaced_in_place_and_a_bad_settings_edit(server, tag, numbered):
    with Traffic(server.url, tag.name) as traffic:
        numbered(2, tag / "1")
        wait_until(lambda: set(traffic.next_answers()) == {(1, 2)})
        server.wait_for(tag.name, (1, "ready"))
        models.write(tag / "model.yaml", "\nbatch: {max_sise: 4}")
        assert f"{tag.name}/model.yaml, line 2: unknown setting" in reason(server, tag)
        assert server.model(tag.name)["state"] == "ready"
        models.write(tag / "model.yaml", "replicas: {min: 2}")
        wait_until(lambda: server.states(tag.name) == [(1, "ready")] and len(server.pids(tag.name)) == 2)
        assert set(traffic.next_answers()) == {(1, 2)}


@pytest.mark.slow
def test_new_labels_take_effect_unless_an_example_then_fails(server, tag):
    (tag / "a.png").write_bytes(png(0))
    models.write(tag / "labels.txt", "no\nyes")
    models.write(tag / "model.yaml", "examples: {a.png: 'yes'}")
    wait_until(lambda: server.client[tag.name].predict(png(0)).label == "yes")
    models.write(tag / "labels.txt", "yes\nno")
    assert "should give 'yes', but gives 'no'" in reason(server, tag)
    assert server.client[tag.name].predict(png(0)).label == "yes"


@pytest.mark.slow
def test_a_restarted_replica_runs_the_model_that_it_ran_before(server, tag):
    with Traffic(server.url, tag.name) as traffic:
        (tag / "1/model.keras").write_bytes(b"overwritten")
        (pid,) = server.pids(tag.name)
        server.kill(pid)
        wait_until(lambda: server.pids(tag.name) not in ([], [pid]))
        assert set(traffic.next_answers()) == {(1, 1)}


@pytest.mark.slow
def test_an_unreadable_folder_unloads_nothing_and_a_removal_does(server, tag):
    pids = server.pids(tag.name)
    with Traffic(server.url, tag.name) as traffic:
        away = server.models.rename(server.models.with_name("away"))
        try:
            wait_until(lambda: "can't be read" in str(server.get("/models").json().get("warnings")))
            traffic.next_answers(600)  # longer than a removal takes
        finally:
            away.rename(server.models)
        wait_until(lambda: "warnings" not in server.get("/models").json())
    assert server.pids(tag.name) == pids
    shutil.rmtree(tag)
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    with pytest.raises(TagserveError, match="There is no model"):
        server.client[tag.name].predict(png(0))


@pytest.mark.slow
def test_an_idle_model_unloads_and_comes_back_even_from_a_damaged_cache(server, tmp_path):
    models.numbered(tmp_path / "model.keras", 8)
    models.write(tmp_path / "model.yaml", "replicas: {min: 0, idle_seconds: 1}")
    before = set(Path(os.environ["TAGSERVE_CACHE"], "snapshots").iterdir())
    shutil.copytree(tmp_path, server.models / "lazy")
    for damage in (False, True):
        server.wait_for("lazy", (1, "idle"))
        wait_until(lambda: not server.find("lazy"))
        if damage:
            (snapshot,) = set(Path(os.environ["TAGSERVE_CACHE"], "snapshots").iterdir()) - before
            (snapshot / "manifest.json").write_text("{")
        with Traffic(server.url, "lazy") as traffic:
            assert set(traffic.answers) == {(1, 8)}
