import os

from deployments.snapshots.cache import Cache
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


def test_any_damage_shows(tmp_path):
    (tmp_path / "weights").write_bytes(b"1234")
    assert not is_whole(tmp_path)
    seal(tmp_path)
    assert is_whole(tmp_path)
    (tmp_path / "weights").write_bytes(b"1235")
    assert not is_whole(tmp_path)
