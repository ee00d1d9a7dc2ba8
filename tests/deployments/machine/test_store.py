"""The one walk of a store, and what each of its callers makes of the same folder."""

import os
from pathlib import Path

import pytest

from deployments.contract.errors import LoadError
from deployments.evaluation.photos import Photos
from deployments.machine.store import LocalStore, open_store
from serve_app.bulk.files import find_files
from serve_app.shipping.deploy import deploy
from serve_app.shipping.folder import TagFolder

NAMES = [".hidden/a.jpg", "a.jpg", "b/c/d.jpg", "b/e.jpg", "f.jpg"]


def filled(location):
    store = open_store(str(location))
    for name in reversed(NAMES):
        store.write(f"{store.root}/{name}", b"x")
    return store


def sent(folder):
    return [os.path.relpath(each.path, folder) for each in find_files([folder])]


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_walk_is_sorted_and_lists_a_folder_only_when_it_gets_there(tmp_path, scheme):
    store, listed = filled(f"{scheme}{tmp_path}"), []
    assert [each.path for each in store.walk(store.root)] == [f"{store.root}/{name}" for name in NAMES]

    def visible(folder):
        listed.append(folder)
        return [each for each in store.entries(folder) if each.name != ".hidden"]

    walk = store.walk(store.root, visible)
    assert (next(walk).name, listed) == ("a.jpg", [store.root])
    assert [each.name for each in walk] == ["d.jpg", "e.jpg", "f.jpg"]


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    filled(tmp_path)
    for name, target in {"b/up": "..", "g": "b/c", "dead.jpg": "nowhere"}.items():
        (tmp_path / name).symlink_to(target)
    assert list(Photos(str(tmp_path))) == [*NAMES[1:], "g/d.jpg"]
    # `predict` takes files before folders, each folder once, and a dead link so as to report it.
    assert sent(tmp_path) == ["a.jpg", "dead.jpg", "f.jpg", "b/e.jpg", "b/c/d.jpg"]


def test_an_unreadable_folder_is_never_passed_over(tmp_path, monkeypatch):
    filled(tmp_path)
    scandir = os.scandir

    def refusing(folder):
        if Path(folder).name == "b":
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        with pytest.raises(LoadError, match="The folder 'b' can't be read: Permission denied"):
            list(Photos(str(tmp_path)))
        assert sent(tmp_path) == ["a.jpg", "f.jpg", "b"]
        with pytest.raises(LoadError, match="/b can't be read"):
            deploy([tmp_path], TagFolder(str(tmp_path), "pets"))


def test_deploy_leaves_out_hidden_files_and_refuses_a_dead_link(tmp_path):
    filled(export := tmp_path / "export").write(f"{export}/model.yaml", b"")
    deploy([export], folder := TagFolder(str(tmp_path), "pets"))
    store = LocalStore(f"{folder.path}/1")
    copied = [each.path.removeprefix(f"{store.root}/") for each in store.walk(store.root)]
    assert copied == [".deploy-begun", ".deploy-done", *NAMES[1:], "model.yaml"]
    (export / "b/dead").symlink_to("nowhere")
    with pytest.raises(LoadError, match="dead can't be read"):
        deploy([export], folder)
