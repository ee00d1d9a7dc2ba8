"""`deploy` and `promote` change a folder or a bucket, with no server."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from s3fs import S3FileSystem

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.settings_file import merge_settings, read_settings
from serve_app import offline
from serve_app.launch.cluster import free_port
from serve_app.shipping import promote as promoting
from serve_app.shipping.deploy import deploy
from serve_app.shipping.folder import TagFolder
from serve_app.shipping.promote import check_in_folder
from tests.support import models, toy
from tests.support.buckets import bucket
from tests.support.data import ROOT
from tests.support.servers import tagserve
from tests.support.training_code import GENERATOR, OPENCV


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield str(tmp_path / "models")
        return
    with bucket("shipped") as (_, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield "s3://shipped/models"
        S3FileSystem.clear_instance_cache()  # or the next test would get this server's port


@pytest.fixture
def export(tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"):
        models.write(tmp_path / "export" / name, name)
    return tmp_path / "export"


def promote(folder, version, percent):
    return promoting.promote(folder, version, percent, check=lambda version: None)


def seen(place):
    return {
        number: sorted(each.files)
        for tag in offline.scan(place).values()
        for number, each in tag.versions.items()
    }


def test_no_scan_sees_a_part_of_a_version_and_a_failed_copy_leaves_none(place, export, monkeypatch):
    folder, scans = TagFolder(place, "pets"), []
    put = folder.store.upload

    def watched(*paths):
        if len(scans) == 7:
            raise OSError(28, "No space left on device")
        put(*paths)
        scans.append(seen(place))

    monkeypatch.setattr(folder.store, "upload", watched)
    assert [deploy([export], folder), deploy([export], folder)] == [1, 2]
    with pytest.raises(TagserveError, match="No space left"):
        deploy([export], folder)
    assert [len(each) for each in scans] == [0, 0, 0, 1, 1, 1, 2] and folder.versions() == [1, 2]
    assert [len(files) for files in seen(place).values()] == [3, 3]


def test_deploys_at_once_get_a_version_each(place, export, monkeypatch):
    monkeypatch.setattr(TagFolder, "versions", lambda self: [])  # each looks before any has written
    with ThreadPoolExecutor(1 if "://" in place else 4) as pool:  # moto's own check is not atomic
        versions = pool.map(lambda _: deploy([export], TagFolder(place, "pets")), range(4))
        assert sorted(versions) == sorted(seen(place)) == [1, 2, 3, 4]


def contents(folder):
    return {
        each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()
    }


GATE = "evaluation: {photos: holdout, max_drop: 0.01}\n"


@pytest.mark.parametrize(
    ("files", "tag", "message"),
    [
        (
            {"export/saved_model.pb": None, "export/variables": None, "export/notes.txt": ""},
            "new",
            "no model among",
        ),
        ({}, "../pets", "can't be a folder's name"),
        ({"export/model.yaml": GATE}, "pets", "can't bring its own gate"),
        (
            {"models/pets/1/m.h5": "", "models/pets/1/model.yaml": GATE},
            "pets",
            "as:\nevaluation: {max_drop: 0.01, photos: holdout}$",
        ),
        ({"models/pets/1/m.h5": "", "models/pets.yaml": GATE}, "pets", "photos: ../holdout}$"),
        ({"models/pets.h5": "", "models/pets.yaml": "gpu: lots"}, "pets", "version 1. pets.yaml, line 1"),
        ({"models/pets.yaml": "steps: [{model: a}]"}, "pets", "It is a pipeline"),
        (
            {"models/pets.h5": "", "models/pets.yaml": "output: {labels: ../a.txt}", "a.txt": ""},
            "pets",
            "no file '../a.txt'",
        ),
    ],
)
def test_a_deploy_that_is_refused_changes_no_file(tmp_path, export, files, tag, message):
    for name, text in files.items():
        path = tmp_path / name
        models.write(path, text) if text is not None else shutil.rmtree(
            path
        ) if path.is_dir() else path.unlink()
    before = contents(tmp_path)
    with pytest.raises(TagserveError, match=message):
        deploy([export], TagFolder(str(tmp_path / "models"), tag))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "files",
    [
        {"pets.h5": "weights", "class_names.txt": "cat"},
        {"pets.h5": "weights", "pets.yaml": GATE.replace("holdout", "../holdout")},
        {"pets.h5": "weights", "other.h5": "", "pets_labels.txt": "cat"},
        {"pets.h5": "weights", "pets.yaml": f"module: hooks.py\n{GATE}", "hooks.py": "", "holdout/a.png": ""},
        {"pets/keras_model.h5": "weights", "pets/labels.txt": "cat", "pets/model.yaml": GATE},
        {
            "pets/m.h5": "weights",
            "pets/model.yaml": "module: hooks.py",
            "pets/hooks.py": "",
            "pets/helper.py": "a",
        },
        {"pets.h5": "weights", "train.py": OPENCV},
        {"pets/m.h5": "weights", "pets/src/train.py": OPENCV},
        {"pets/saved_model.pb": "graph", "pets/variables/variables.index": "weights"},
    ],
)
def test_a_model_with_no_versions_becomes_version_1_with_all_that_it_had(place, export, files):
    folder = TagFolder(place, "pets")
    for name, text in files.items():
        folder.store.write(f"{folder.store.root}/{name}", text.encode())
    folder.store_verdicts([{"digest": "a", "version": 1, "passed": True}])

    def shapes_answers(source):
        files = [folder.store.read(source.files[name].path) for name in sorted(source.files)]
        return files, source.settings.shaping_answers(), source.hints.without_places()

    before = folder.scan()
    had = shapes_answers(before.versions[1])
    assert deploy([export], folder) == 2
    after = folder.scan()
    assert (shapes_answers(after.versions[1]), after.gate, after.versions[1].warnings) == (
        had,
        before.gate,
        (),
    )
    assert len(before.verdicts) == 1 and after.verdicts == before.verdicts
    assert list(after.versions) == [1, 2] and not after.versions[2].problem


def test_the_move_to_version_1_does_not_part_a_model_from_its_classes(tmp_path, export):
    for name in ("m.h5", "data/train/cat/a.png", "data/train/dog/a.png"):
        models.write(tmp_path / "models/pets" / name, "weights")
    models.write(tmp_path / "models/pets/train.py", GENERATOR)
    before = contents(tmp_path / "models")
    with pytest.raises(LoadError, match=f"tagserve calibrate {tmp_path}/models/pets --write"):
        deploy([export], TagFolder(str(tmp_path / "models"), "pets"))
    assert contents(tmp_path / "models") == before


def test_the_move_to_version_1_spares_what_links_lead_to(tmp_path, export):
    (tmp_path / "models/pets").mkdir()
    (tmp_path / "models/pets/export").symlink_to(export)
    before = contents(export)
    assert deploy([export], TagFolder(str(tmp_path / "models"), "pets")) == 2
    assert contents(export) == before and not (tmp_path / "models/pets/export").exists()

    models.write(own := tmp_path / "models/lone.h5", "weights")
    (alias := own.with_name("stable.h5")).symlink_to(own)
    with pytest.raises(TagserveError, match="The tag stable uses its files too"):
        deploy([own], folder := TagFolder(str(own.parent), "lone"))
    alias.unlink()
    assert deploy([own], folder) == 2 and (own.parent / "lone/2/lone.h5").read_text() == "weights"


def test_promotes_at_once_lose_no_edit(tmp_path, export, monkeypatch):
    for _ in range(3):
        deploy([export], folder := TagFolder(str(tmp_path / "models"), "pets"))
    promote(folder, 1, 100)
    write = TagFolder.replace
    monkeypatch.setattr(TagFolder, "replace", lambda *arguments: time.sleep(0.2) or write(*arguments))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: promote(folder, *each), [(2, 10), (3, None)]))
    policy = folder.scan().policy
    assert (policy.traffic, policy.shadow) == ({1: 90, 2: 10}, 3)


def test_with_no_server_promote_refuses_what_is_stopped_or_damaged(tmp_path):
    pets = shutil.copytree(ROOT / "tests/stored/3/gated", tmp_path / "models/pets")
    models.write(pets / "4/model.keras", "cut short")
    before = (pets / "model.yaml").read_text()

    def said(version):
        arguments = (
            "promote",
            "pets",
            version,
            "--to",
            pets.parent,
            "--url",
            f"http://127.0.0.1:{free_port()}",
        )
        return tagserve(*arguments, check=False, env=toy.ENVIRONMENT)

    for version, cause in {
        3: "The gate stopped it",
        4: "is not a Keras file",
        5: "no folder for version 5",
    }.items():
        assert (result := said(version)).returncode == 1 and cause in result.stderr
    assert (pets / "model.yaml").read_text() == before and said(2).returncode == 0


def test_promote_with_no_server_needs_the_scale_that_a_verdict_was_reached_with(
    tmp_path, monkeypatch, no_scale
):
    monkeypatch.setenv("TAGSERVE_PLUGINS", toy.__name__)
    pets = shutil.copytree(ROOT / "tests/stored/3/gated", tmp_path / "models/pets")
    (pets / "model.yaml").write_text((pets / "model.yaml").read_text().replace("image: {scale: 0..1}\n", ""))
    with pytest.raises(LoadError, match=r"preprocessing is unknown.*If the server has `--scale`"):
        check_in_folder(TagFolder(str(pets.parent), "pets"), 3)


def test_promote_steps_from_shadow_to_canary_to_all_and_back(place, export):
    folder = TagFolder(place, "pets")
    for _ in range(3):
        deploy([export], folder)

    def after(version, percent):
        promote(folder, version, percent)
        policy = offline.scan(place)["pets"].policy
        return policy.traffic, policy.shadow

    with pytest.raises(TagserveError, match="don't say which version is to take the rest"):
        promote(folder, 2, 10)
    assert after(1, 100) == ({1: 100}, None)
    with pytest.raises(TagserveError, match="Promote that one first"):
        promote(folder, 1, None)
    assert after(2, None) == ({1: 100}, 2)
    assert after(2, 10) == ({1: 90, 2: 10}, None)
    assert after(3, 50) == ({1: 45, 2: 5, 3: 50}, None)
    assert after(3, 100) == ({3: 100}, None)
    assert after(1, 100) == ({1: 100}, None)
    with pytest.raises(TagserveError, match=r"no folder for version 4. Its numbered folders are: 1, 2, 3"):
        promote(folder, 4, 100)


@pytest.mark.parametrize(
    "versions",
    [
        "versions: all  # one\n# two\n",
        "versions:  # one\n  - 1\n  - 2\n# two\n",
        "versions: {serve: all, # one\n  traffic: {1: 100}}  # two\n",
        "versions:\r\n    traffic:  # one\r\n      1: 100  # two\r\n    shadow: 2\r\n    serve: all\r\n",
    ],
)
def test_promote_keeps_every_comment_and_every_other_setting(tmp_path, export, versions):
    for _ in range(2):
        deploy([export], folder := TagFolder(str(tmp_path / "models"), "pets"))
    before = f"# top\n{versions}output: {{labels: [no, 007]}}  # end\n".encode()
    (path := tmp_path / "models/pets/model.yaml").write_bytes(before)
    promote(folder, 2, 10)
    promote(folder, 2, 100)
    old, new = (merge_settings(read_settings(data, "")) for data in (before, path.read_bytes()))
    assert (new.output, new.versions.serve, new.versions.traffic) == (
        old.output,
        old.versions.serve,
        {2: 100},
    )
    assert all(path.read_text().count(f"# {word}") == 1 for word in ("top", "one", "two", "end"))
