"""Room is made, labels are given, and no race between the two costs a label."""

import errno
import os

import pytest

from deployments.captures import index as indexing
from deployments.captures import retention, views
from deployments.captures.folder import CaptureFolder
from deployments.captures.index import Index
from deployments.captures.records import Label, new_stamp, now
from tests.support import captures
from tests.support.buckets import bucket
from tests.support.captures import id_of, index_of, sight
from tests.support.images import png

BLOCK = 4096


def give(index, id, text, seen=None):
    return index.label({id: (seen, Label(now(), "review", text))}, new_stamp())


def test_the_discarded_go_first_then_those_longest_unseen_and_never_the_labelled(tmp_path):
    ids = [sight(tmp_path, png(seed)) for seed in range(6)]
    sight(tmp_path, png(1))
    index = index_of(tmp_path)
    assert give(index, ids[0], "cat") and give(index, ids[5], None)
    index.tidy(10 * BLOCK)
    assert {path.stem for path in captures.images(tmp_path)} == {ids[0], ids[1], ids[3], ids[4]}
    index.tidy(0)
    assert [path.stem for path in captures.images(tmp_path)] == ids[:1] == list(index.captures)
    assert captures.labels(tmp_path) == {ids[0]: "cat"} and len(captures.records(tmp_path)) == 2


def test_a_labelled_image_keeps_its_sightings_and_the_folder_tells_how_far_room_was_made(tmp_path):
    index, lost = index_of(tmp_path), sight(tmp_path, png(1))
    sight(tmp_path, png(0), request_id="before the index knew of it")
    id = index.add_labelled(png(0), Label(now(), "caller", "cat"))
    index.look()
    time = index.captures[lost].time
    index.tidy(0)
    assert not list(tmp_path.glob("unlabelled/*")) and index.captures == index_of(tmp_path).captures
    assert views.came_in(index.captures[id], "before the index knew of it")
    assert index_of(tmp_path).evicted_until == time


def test_tiny_images_are_bounded_by_their_number(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MOST_UNLABELLED_FILES", 4)
    ids = [sight(tmp_path, png(seed)) for seed in range(5)]
    index_of(tmp_path).tidy(1e9)
    assert {path.stem for path in captures.images(tmp_path)} == set(ids[3:])


def test_a_server_with_an_old_listing_neither_removes_a_label_nor_gives_one_to_nothing(tmp_path):
    kept, lost = sight(tmp_path, png(0)), sight(tmp_path, png(1))
    one, two, three = (index_of(tmp_path) for _ in range(3))
    assert give(one, kept, "cat") == [kept]
    two.tidy(0)
    assert give(one, lost, "cat") == [] and captures.labels(tmp_path) == {kept: "cat"}
    assert give(three, kept, "dog") == [kept]
    assert [(each.id, each.label.label) for each in index_of(tmp_path).whole()] == [(kept, "dog")]


def test_a_label_given_during_a_listing_stays_in_the_index(tmp_path, monkeypatch):
    id, index = sight(tmp_path, png(0)), index_of(tmp_path)
    sizes = index.folder.store.sizes

    def label_after_listing(folder):
        listed = sizes(folder)
        assert folder.endswith("unlabelled") or give(index, id, "cat")
        return listed

    monkeypatch.setattr(index.folder.store, "sizes", label_after_listing)
    index.look()
    assert index.captures == index_of(tmp_path).captures and index.captures[id].label.label == "cat"


def test_a_label_is_not_given_over_one_that_the_person_has_not_seen(tmp_path):
    id, index = sight(tmp_path, png(0)), index_of(tmp_path)
    assert give(index, id, "cat") and not give(index, id, "dog")
    assert give(index, id, "dog", seen=index.captures[id].label.time)
    index.add_labelled(png(0), Label(now(), "caller", "fox"))
    assert index.captures[id].label.label == "dog"


def test_an_image_that_keeps_coming_is_stored_once_and_keeps_its_rare_sightings(tmp_path):
    id = sight(tmp_path, png(0), reasons=["sample"], request_id="rare")
    for number in range(30):
        sight(tmp_path, png(0), request_id=str(number))
    (tmp_path / "labelled").mkdir()
    captures.label(tmp_path, png(0), "cat")
    index_of(tmp_path).tidy(1e9)
    assert captures.images(tmp_path) == [tmp_path / f"labelled/{id}.png"]
    assert [each.get("request_id") for each in captures.records(tmp_path)] == [
        "rare",
        *map(str, range(10, 30)),
        None,
    ]


def test_what_a_killed_writer_left_goes_once_it_is_old_and_other_people_s_files_stay(tmp_path, monkeypatch):
    sight(tmp_path, png(0))
    left = [tmp_path / "unlabelled" / name for name in (f".{'a' * 32}.png.1f", f"{'b' * 32}.png")]
    others = [tmp_path / "unlabelled" / name for name in (".DS_Store", "notes.txt")]
    for path in left + others:
        path.write_bytes(b"x")
    (index := index_of(tmp_path)).tidy(1e9)
    assert all(path.exists() for path in left) and len(index.whole()) == 1
    monkeypatch.setattr(indexing, "_LEFTOVER_SECONDS", 0)
    index.tidy(1e9)
    assert [path.exists() for path in left + others] == [False, False, True, True] and index.whole()


def test_a_failed_write_leaves_no_file_and_only_the_owner_may_look(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "broken")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError):
        index_of(tmp_path).add_labelled(png(0), Label(now(), "caller", "cat"))
    assert not list((tmp_path / "labelled").iterdir()) and not (tmp_path / "labelled").stat().st_mode & 0o077


def test_pages_follow_each_other_while_images_are_labelled_and_filters_combine(tmp_path):
    ids = [sight(tmp_path, png(at), "ab"[at % 2], version=1 + at % 3, days_ago=at < 5) for at in range(130)]
    shadow = {"version": 7, "revision": "s", "digest": "e", "label": "b", "score": 0.9}
    sight(tmp_path, png(8), reasons=["disagreement"], shadow=shadow, request_id="x")
    fed, index = captures.label(tmp_path, png(200), "c", "caller"), index_of(tmp_path)

    def page(**filters):
        return views.page_of(index.whole(), views.Filters(**filters))

    def found(**filters):
        return [each["id"] for each in page(**filters)["images"]]

    assert found(version=7) == found(reason="disagreement") == found(request_id="x") == [ids[8]]
    assert found(reason="feedback") == found(label="c") == [fed] and page()["versions"] == [1, 2, 3, 7]
    assert found(day=index.captures[ids[0]].time[:10], label="a", version=2) == [ids[4]]
    seen, filters = [], {"state": "unreviewed"}
    while not seen or filters["before"]:
        filters["before"] = (shown := page(**filters))["next"]
        seen += [each["id"] for each in shown["images"]]
        give(index, seen[-1], "a")
    assert seen == [fed, *ids[::-1]] and page(state="labelled")["total"] == 3
    index.add_labelled(png(201), Label(now(), "caller", "nobody has checked this class"))
    assert give(index, ids[100], "A") and page()["labels"] == ["a", "A"]


@pytest.mark.slow
def test_a_bucket_works_as_a_folder_does():
    with bucket("kept") as (s3, environment):
        os.environ.update(environment)
        index = Index(folder := CaptureFolder("s3://kept/captures", "pets"))
        index.look()
        served = {"version": 1, "revision": "r", "digest": "d", "label": "a", "score": 0.5}
        for seed in range(3):
            id, _ = folder.put_image("unlabelled", png(seed))
            sighting = {"time": now(), "request_id": "q", "reasons": ["unsure"], "served": served}
            folder.put_json(f"unlabelled/{id}.1.json", sighting)
        stale, _ = Index(folder), index.look()
        stale.look()
        assert give(index, id_of(png(0)), "cat") and index.add_labelled(png(9), Label(now(), "caller", "dog"))
        stale.tidy(0)
        assert not give(index, id_of(png(1)), "cat")
        keys = [each["Key"] for each in s3.list_objects_v2(Bucket="kept")["Contents"]]
        keys.remove("captures/pets/evicted.json")
        assert len(keys) == 5 and all(key.startswith("captures/pets/labelled/") for key in keys)
        stale.look()
        assert {folder.read(each.image): each.label.label for each in stale.whole()} == {
            png(0): "cat",
            png(9): "dog",
        }
