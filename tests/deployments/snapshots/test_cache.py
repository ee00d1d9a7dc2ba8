import importlib.metadata
import os
import re

import pytest

from deployments.contract.settings import Settings
from deployments.prepare import launch
from deployments.snapshots.cache import Cache, CacheError
from deployments.snapshots.snapshot import is_whole, seal


def fill(cache, key, used_at):
    folder = cache.snapshot(key).folder
    folder.mkdir()
    (folder / "weights").write_bytes(bytes(1000))
    with cache.pin(key) as pin:
        os.utime(pin.fileno(), (used_at, used_at))
    return folder


def test_the_least_recently_used_snapshots_go_unless_they_are_pinned(tmp_path):
    cache = Cache(tmp_path)
    folders = [fill(cache, key, used_at) for used_at, key in enumerate("abcd")]
    with cache.pin("a") as pin:
        os.utime(pin.fileno(), (0, 0))
        cache.trim(2500)
    assert [folder.name for folder in folders if folder.exists()] == ["a", "d"]


def test_only_abandoned_scratch_folders_are_cleared(tmp_path):
    cache = Cache(tmp_path)
    with cache.scratch() as live:
        (abandoned := live.with_name("abandoned")).mkdir()
        cache.trim(0)
        assert live.exists() and not abandoned.exists()


def test_a_failure_is_the_cache_s_if_it_says_so_or_if_there_was_no_room(tmp_path):
    (cache := Cache(tmp_path)).rule_out("The file is damaged.", 1000)
    for said, size in (("write: No space left on device", 0), ("iostream error", 2**60)):
        with pytest.raises(CacheError, match=r"No space left on device.*Free some space"):
            cache.rule_out(said, size)


def test_a_wait_for_another_s_build_can_be_given_up(tmp_path):
    cache = Cache(tmp_path)
    with cache.building("a"), pytest.raises(ZeroDivisionError), cache.building("a", lambda: 1 / 0):
        pass


def test_the_key_has_every_library_that_makes_snapshots():
    files = (file for folder in launch.SNAPSHOT_CODE for file in (launch._PACKAGE / folder).rglob("*.py"))
    imported = {
        name
        for file in files
        for name in re.findall(r"(?m)^ *(?:import|from) (\w+)(?:$|[. ])", file.read_text())
    }
    shapes_nothing = {"deployments", "fsspec", "orjson", "psutil", "pydantic", "pynvml", "yaml"}
    known = importlib.metadata.packages_distributions()
    for name in imported & known.keys() - shapes_nothing:
        assert set(known[name]) & set(launch.SNAPSHOT_LIBRARIES), name


@pytest.mark.parametrize("library", ["tensorflow", "nncf"])
def test_the_key_follows_a_library_s_version(monkeypatch, tmp_path, library):
    before = launch.snapshot_key({}, Settings())
    monkeypatch.setattr(launch, "code_version", launch.code_version.__wrapped__)
    assert launch.snapshot_key({}, Settings()) == before
    (newer := tmp_path / f"{library}-9.9.dist-info").mkdir()
    (newer / "METADATA").write_text(f"Name: {library}\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert launch.snapshot_key({}, Settings()) != before


def test_only_the_code_that_makes_snapshots_voids_them(monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "code_version", launch.code_version.__wrapped__)
    monkeypatch.setattr(launch, "_PACKAGE", tmp_path)
    for folder, voids in (("router", False), ("engines/openvino", True)):
        key, whole = launch.snapshot_key({}, Settings()), launch.code_version()
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "new.py").write_text("changed = True")
        assert (launch.snapshot_key({}, Settings()) != key) == voids and launch.code_version() != whole


def test_any_damage_shows(tmp_path):
    (tmp_path / "weights").write_bytes(b"1234")
    assert not is_whole(tmp_path)
    seal(tmp_path)
    assert is_whole(tmp_path)
    (tmp_path / "weights").write_bytes(b"1235")
    assert not is_whole(tmp_path)
