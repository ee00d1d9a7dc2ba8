"""`deploy` and `promote` change a folder or a bucket, with no server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from s3fs import S3FileSystem

from deployments.contract.errors import TagserveError
from deployments.contract.settings_file import merge_settings, read_settings
from serve_app import offline
from serve_app.shipping.deploy import deploy
from serve_app.shipping.folder import TagFolder
from serve_app.shipping.promote import promote
from tests.support import models
from tests.support.buckets import bucket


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


def test_what_is_no_model_or_would_hide_one_is_refused(tmp_path, export):
    models.write(tmp_path / "notes.txt", "hello")
    models.write(tmp_path / "models/pets/model.keras", "weights")
    for files, tag, message in (
        (tmp_path / "notes.txt", "new", "no model among these files"),
        (export, "pets", "pets has no versions yet: its model is model.keras"),
        (export, "../pets", "can't be a folder's name"),
    ):
        with pytest.raises(TagserveError, match=message):
            deploy([files], TagFolder(str(tmp_path / "models"), tag))
    assert [each.name for each in (tmp_path / "models").rglob("*")] == ["pets", "model.keras"]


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
    assert after(2, None) == ({1: 100}, 2)
    assert after(2, 10) == ({1: 90, 2: 10}, None)
    assert after(3, 50) == ({1: 45, 2: 5, 3: 50}, None)
    assert after(3, 100) == ({3: 100}, None)
    assert after(1, 100) == ({1: 100}, None)
    with pytest.raises(TagserveError, match=r"no folder for version 4. Its versions are: 1, 2, 3"):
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
