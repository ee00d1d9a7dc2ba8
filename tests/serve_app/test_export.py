"""An export holds only people's labels, in files that Keras and `evaluate` read as they are."""

import csv
import json

import keras
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from deployments.evaluation.photos import Photos
from deployments.evaluation.truth import Classes, read_truth
from tests.support.captures import id_of, label, sight
from tests.support.images import encoded, opened, pixels, png, turned
from tests.support.servers import tagserve

HOSTILE = [
    "../up",
    "a/b",
    "a_b",
    "=1+1",
    "'tis",
    "-",
    ".",
    "A",
    "a",
    "labels.csv",
    "__MACOSX",
    "é" * 300,
    'x,"y"',
]


@pytest.fixture
def kept(tmp_path):
    (folder := tmp_path / "captures/pets").mkdir(parents=True)
    describe(folder)
    return folder


def describe(folder, kind="classes", gate=None):
    about = {"kind": kind, "background": "blue", "gate_photos": gate and str(gate)}
    (folder / "about.json").write_text(json.dumps(about))


def export(kept, *flags, to="out", check=True):
    target = kept.parents[1] / to
    result = tagserve("export", "pets", "--from", kept.parent, "--to", target, *flags, check=check)
    return target, result.stdout + result.stderr


def exported(target):
    return {path.stem: path.parent.name for path in target.glob("*/*")}


def test_only_a_person_s_label_is_exported_and_review_overrules_a_caller(kept):
    sight(kept, png(0))
    ours, overruled = label(kept, png(1), "cat"), label(kept, png(2), "cat")
    label(kept, png(2), "dog", "caller")
    theirs, old = label(kept, png(3), "dog", "caller"), label(kept, png(4), "cat", days_ago=8)
    label(kept, png(5), "cat")
    label(kept, png(5), None)
    target, said = export(kept)
    assert exported(target) == {ours: "cat", overruled: "cat", theirs: "dog", old: "cat"}
    assert "1 not labelled" in said and "1 discarded" in said
    assert exported(export(kept, "--no-feedback", "--since", "7d", to="b")[0]) == {
        ours: "cat",
        overruled: "cat",
    }
    assert "is not empty" in export(kept, check=False)[1]
    target, said = export(kept, "--since", "1m", to="c", check=False)
    assert "nothing to export" in said and not target.exists()


def test_an_empty_folder_is_filled_and_not_replaced(kept):
    id = label(kept, png(0), "cat")
    (target := kept.parents[1] / "out").mkdir()
    inode = target.stat().st_ino
    export(kept)
    assert exported(target) == {id: "cat"} and target.stat().st_ino == inode
    assert sorted(path.name for path in target.iterdir()) == ["cat", "labels.csv", "labels.json"]


def test_keras_gets_the_upright_pixels_of_every_format(kept):
    pillow_heif.register_heif_opener()
    upright, clear = pixels(0), Image.new("RGBA", (16, 16))
    smooth = np.full((16, 16, 3), (200, 90, 20), np.uint8)
    files = {
        "turned png": (turned(upright, "PNG"), upright),
        "turned webp": (turned(upright[::-1], "WEBP"), upright[::-1]),
        "tiff": (encoded(pixels(1), "TIFF"), pixels(1)),
        "heic": (encoded(smooth, "HEIF"), smooth),
        "cmyk": (encoded(Image.fromarray(smooth).convert("CMYK"), "JPEG"), smooth),
        "jpeg": (encoded(smooth, "JPEG"), smooth),
        "clear": (encoded(clear), np.full((16, 16, 3), (0, 0, 255))),
        "deep": (encoded(np.full((16, 16), 257 * 99, np.uint16)), np.full((16, 16, 3), 99)),
    }
    for name, (data, _) in files.items():
        label(kept, data, name)
    broken = label(kept, png(7)[:200], "jpeg")
    target, said = export(kept)
    photos = keras.utils.image_dataset_from_directory(target, image_size=(16, 16), batch_size=None)
    got = {photos.class_names[number]: np.asarray(image) for image, number in photos}
    assert got.keys() == files.keys() and f"{broken}.png: The PNG image is damaged" in said
    for name, (_, expected) in files.items():
        np.testing.assert_allclose(got[name], expected, atol=4, err_msg=name)
    assert [path.read_bytes() for path in (target / "jpeg").iterdir()] == [files["jpeg"][0]]


@pytest.mark.parametrize("kind", ["classes", "text"])
def test_a_label_is_never_a_path_or_a_formula_and_comes_back_whole(kept, kind):
    describe(kept, kind)
    given = {label(kept, png(at), text): text for at, text in enumerate(HOSTILE + [""] * (kind == "text"))}
    target, _ = export(kept)
    assert sorted(path.name for path in target.parent.iterdir()) == ["captures", "out"]
    with (target / "labels.csv").open(encoding="utf-8") as table:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(table) for cell in row)
    photos = Photos(str(target))
    truth = read_truth(photos, Classes(dict(enumerate(HOSTILE)), len(HOSTILE)) if kind == "classes" else None)
    assert {name[-36:-4]: truth(name) for name in photos} == given
    if kind == "classes":
        names = keras.utils.image_dataset_from_directory(target).class_names
        by_folder = dict(zip(names, json.loads((target / "labels.json").read_text()), strict=True))
        assert {id: by_folder[folder] for id, folder in exported(target).items()} == given
        assert len({name.casefold() for name in names}) == len(HOSTILE)


def test_the_gate_s_photos_are_left_out_in_any_format_or_nothing_is_exported(kept, tmp_path):
    (gate := tmp_path / "holdout/cat").mkdir(parents=True)
    (gate / "a.jpg").write_bytes(jpeg := encoded(pixels(0), "JPEG"))
    (gate / "b.png").write_bytes(png(1))
    for image in (jpeg, encoded(opened(jpeg), "TIFF"), turned(pixels(1), "PNG"), png(2)):
        label(kept, image, "cat")
    describe(kept, gate=gate.parent)
    target, said = export(kept)
    assert list(exported(target)) == [id_of(png(2))] and "3 among the gate's photos" in said
    moved = gate.parent.rename(tmp_path / "moved")
    target, said = export(kept, to="b", check=False)
    assert "--gate-photos" in said and not target.exists()
    assert len(exported(export(kept, "--gate-photos", moved, to="b")[0])) == 1
    assert len(exported(export(kept, "--no-gate", to="c")[0])) == 4


def test_an_image_whose_correction_is_damaged_is_named_and_left_out(kept):
    fine, doubtful = label(kept, png(0), "cat"), label(kept, png(1), "cat")
    (kept / f"labelled/{doubtful}.later.json").write_text('{"by": "rev')
    target, said = export(kept)
    assert list(exported(target)) == [fine] and f"{doubtful}.later.json is damaged" in said


def test_boxes_go_out_as_coco_and_as_the_model_s_own(kept):
    describe(kept, "boxes")
    box = {"x1": 1, "y1": 2, "x2": 11, "y2": 7, "score": 0.4, "label": "berry"}
    id = sight(kept, png(0, 10, 20), None, prediction={"boxes": [box]})
    sight(kept, png(1), None, prediction={"boxes": []})
    target, _ = export(kept)
    coco = json.loads((target / "coco.json").read_text())
    assert coco["images"][0] == {"id": 1, "file_name": f"images/{id}.png", "width": 20, "height": 10}
    (only,) = coco["annotations"]
    assert (only["image_id"], only["bbox"], only["area"], only["score"]) == (1, [1, 2, 10, 5], 50, 0.4)
    assert coco["categories"] == [{"id": only["category_id"], "name": "berry"}] and len(coco["images"]) == 2
    assert "Model-labelled" in coco["info"]["description"] and not (target / "labels.csv").exists()
