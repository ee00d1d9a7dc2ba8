"""A read that fails changes nothing that is served, and a large folder is cheap to scan."""

import errno
import os
import shutil
import sys

import pytest

from deployments.contract.options import ServerOptions
from deployments.machine.store import LocalStore
from deployments.sources.catalog import Catalog, Control
from deployments.sources.settling import Settler, pause_after_scan, unread_warning
from tests.deployments.sources.test_scan import HDF5, SAVED_MODEL, layout

FILES = {
    "m/model.yaml": b"versions: all",
    "m/labels.txt": b"cat",
    "m/1/weights": HDF5,
    "m/2/weights": HDF5,
    "m/2/model.yaml": b"gpu: 0",
    "m/3/saved_model.pb": SAVED_MODEL,
    "m/3/variables/variables.index": b"",
    "flat/weights": HDF5,
    "loose.bin": HDF5,
    "loose.yaml": b"gpu: 0",
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


class Watcher:
    def __init__(self, **options):
        self.options, self.settler, self.now = ServerOptions(**options), Settler(), 0

    def look(self):
        """For longer than any change takes to count. A new catalog remembers no file, as after a restart."""
        for _ in range(3):
            self.now += 100
            catalog = Catalog(self.options, Control())
            catalog.follow_config_file(self.now)
            settled = self.settler.settle(catalog.scan(), self.now, unread=catalog.unread)
        self.warning = unread_warning(catalog.unread)
        return settled


def fail(monkeypatch, method, path, number):
    real = getattr(LocalStore, method)

    def failing(store, asked):
        if asked == str(path):
            raise OSError(number, os.strerror(number), asked)
        return real(store, asked)

    monkeypatch.setattr(LocalStore, method, failing)


FOLDERS = ["m", "m/2", "m/3/variables", "flat"]
READ = ["m/model.yaml", "m/2/weights", "m/2/model.yaml", "flat/weights", "loose.bin", "loose.yaml"]


@pytest.mark.parametrize(
    ("method", "paths", "errors"),
    [
        ("entries", FOLDERS, [errno.EIO, errno.EACCES, errno.ENOENT]),
        ("open", READ, [errno.EIO, errno.EACCES, errno.ENOENT]),
        ("entry", [*FOLDERS, *FILES], [errno.EIO, errno.EACCES]),
    ],
)
def test_no_failed_read_changes_what_is_wanted(tmp_path, method, paths, errors):
    write(tmp_path, FILES)
    watcher = Watcher(models=str(tmp_path))
    before = watcher.look()
    for path in paths:
        for number in errors:
            with pytest.MonkeyPatch.context() as monkeypatch:
                fail(monkeypatch, method, tmp_path / path, number)
                assert watcher.look() == before, (path, number)
            assert f"{path} can't be read" in watcher.warning and str(tmp_path) not in watcher.warning
    assert watcher.look() == before and watcher.warning is None


def test_an_unreadable_version_holds_up_no_other_change(tmp_path, monkeypatch):
    write(tmp_path, FILES)
    (watcher := Watcher(models=str(tmp_path))).look()
    fail(monkeypatch, "entries", tmp_path / "m/2", errno.EIO)
    write(tmp_path, {"m/4/weights": HDF5})
    shutil.rmtree(tmp_path / "m/1")
    assert {n: each.problem for n, each in watcher.look()["m"].versions.items()} == dict.fromkeys((2, 3, 4))


def test_a_tag_with_broken_settings_keeps_its_versions_too(tmp_path, monkeypatch):
    write(tmp_path, FILES | {"m/model.yaml": b"gpu: lots"})
    (watcher := Watcher(models=str(tmp_path))).look()
    fail(monkeypatch, "entries", tmp_path / "m", errno.EIO)
    assert watcher.look()["m"].versions.keys() == {1, 2, 3}


def test_a_base_path_that_drops_out_keeps_its_versions(tmp_path):
    write(tmp_path, FILES)
    (tmp_path / "c").write_text(f"model_config_list {{ config {{ name: 'x' base_path: '{tmp_path}/m' }} }}")
    watcher = Watcher(model_config_file=str(tmp_path / "c"))
    before = watcher.look()
    shutil.rmtree(tmp_path / "m")
    assert watcher.look() == before and "x: Its base path can't be read" in watcher.warning
    (tmp_path / "m").mkdir()
    assert watcher.look() == before and "x: There is no model" in watcher.warning


def test_a_config_file_is_tried_until_it_has_been_read_once(tmp_path):
    catalog = Catalog(ServerOptions(model_config_file=str(tmp_path / "c")), Control())
    assert not catalog.follow_config_file(0) and "c can't be read" in catalog.problem
    (tmp_path / "c").write_text("model_config_list { config { name: 'x' base_path: '/m' } }")
    assert catalog.follow_config_file(1) == {"x"}


def test_links_that_loop_are_passed_over(tmp_path):
    write(tmp_path, FILES)
    before = layout(Watcher(models=str(tmp_path)).look())
    for folder in ("", *FOLDERS):
        for name, target in {".loop": ".loop", "loop": "loop", "here": ".", "up": ".."}.items():
            (tmp_path / folder / name).symlink_to(target)
    assert layout(Watcher(models=str(tmp_path)).look()) == before


def calls_in_a_scan(folder, models, others):
    write(folder, {f"m{n}.h5": HDF5 for n in range(models)})
    write(folder, {f"{n}.{'jpg' if n % 2 else 'xml'}": b"" for n in range(others)})
    (catalog := Catalog(ServerOptions(models=str(folder)), Control())).scan()
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        assert len(catalog.scan()) == models
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_scan_s_work_is_the_sum_of_its_models_and_other_files_and_not_the_product(tmp_path):
    small, large = (calls_in_a_scan(tmp_path / str(n), 10 * n, 100 * n) for n in (1, 5))
    assert large < 5.5 * small


def test_scans_take_a_tenth_of_a_core_at_most():
    assert [pause_after_scan(1, cost) for cost in (0.01, 2)] == [1, 18]
