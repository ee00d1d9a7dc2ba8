"""Arrays, Parquet and pictures: what they hold, and how they resume from any moment."""

import base64
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from deployments.contract.signature import TensorSpec
from serve_app import Prediction, TagserveError
from serve_app.bulk.arrays import ArrayOutput
from serve_app.bulk.drawing import draw
from serve_app.bulk.files import File, common_folder
from serve_app.bulk.formats import Columns, Csv
from serve_app.bulk.ledger import Ledger, Run
from serve_app.bulk.outputs import open_outputs, refuse_early
from serve_app.bulk.parquet import ParquetOutput
from serve_app.bulk.photos import Photo
from serve_app.bulk.pictures import PictureOutput, refuse_folder
from tests.support.images import encoded, png, turned

VALUES = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)
SPECS = {"y": TensorSpec(dtype="float32", shape=(None, 2, 3), graph_name="y")}
BAD = TagserveError("bad_image", "no")
ANSWERS = {"bad": BAD} | {
    f"={at}": Prediction("m", 1, {"outputs": {"y": each.tolist()}}) for at, each in enumerate(VALUES)
}
OPEN = {
    "a.npy": lambda path, run: ArrayOutput(path, SPECS, run),
    "a.parquet": lambda path, run: ParquetOutput(path, Columns("raw", 1), SPECS, run),
}


def write(path, count=None, finish=True, open_it=None, answers=ANSWERS, tag="m", **flags):
    with (run := Run(tag, **flags)).stack:
        output = (open_it or OPEN[path.name])(path, run)
        for name, answer in list(answers.items())[:count]:
            if name not in output.seen:
                output.add(Photo.of(File(name)), answer)
        if finish:
            output.finish()
    return run


def columns(path):
    return (pyarrow.csv.read_csv if path.suffix == ".csv" else pyarrow.parquet.read_table)(path).to_pydict()


def check(path):
    if path.suffix == ".npy":
        np.testing.assert_array_equal(np.load(path), VALUES, strict=True)
        assert columns(path.with_suffix(".files.csv"))["file"] == [f"'={at}" for at in range(4)]
        assert columns(path.with_suffix(".bad.csv"))["error"] == ["bad_image: no"]
    else:
        table = columns(path)
        assert table["file"] == list(ANSWERS) and table["error"][0] == "bad_image: no"
        rows = [np.reshape(*pair) for pair in zip(table["y"][1:], table["y_shape"][1:], strict=True)]
        np.testing.assert_array_equal(np.stack(rows), VALUES)


@pytest.mark.parametrize("name", OPEN)
@pytest.mark.parametrize("finish", [False, True])
@pytest.mark.parametrize("count", range(6))
def test_a_run_that_ended_after_any_file_resumes(tmp_path, name, count, finish):
    write(tmp_path / name, count, finish)
    assert len(write(tmp_path / name, resume=True).failed) == bool(count)
    check(tmp_path / name)
    write(tmp_path / name, overwrite=True)
    check(tmp_path / name)


def test_an_array_that_is_ahead_of_its_list_is_cut_back(tmp_path):
    write(path := tmp_path / "a.npy")
    listed, array = path.with_suffix(".files.csv").read_bytes(), path.read_bytes()
    for cut in range(len(listed)):
        path.with_suffix(".files.csv").write_bytes(listed[:cut])
        path.write_bytes(array + b"half a row")
        write(path, resume=True)
        check(path)


@pytest.mark.parametrize("harm", ["a row deleted", "no list", "array cut", "another tag"])
def test_an_array_that_its_list_does_not_describe_is_left_whole(tmp_path, harm):
    write(path := tmp_path / "a.npy")
    lines = (listed := path.with_suffix(".files.csv")).read_text().splitlines(keepends=True)
    if harm == "a row deleted":
        listed.write_text("".join(lines[:2] + lines[3:]))
    elif harm == "no list":
        listed.unlink()
    elif harm == "array cut":
        path.write_bytes(path.read_bytes()[:-1])
    before = path.read_bytes()
    with pytest.raises(TagserveError, match="can't be resumed"):
        write(path, resume=True, tag="other" if harm == "another tag" else "m")
    assert path.read_bytes() == before


def test_answers_of_another_shape_are_sent_to_parquet(tmp_path):
    answers = ANSWERS | {"odd": Prediction("m", 1, {"outputs": {"y": [[1.0]]}})}
    with pytest.raises(TagserveError, match=r"odd has the shape \(1, 1\).*parquet"):
        write(tmp_path / "a.npy", answers=answers)
    check(tmp_path / "a.npy")


def test_an_array_holds_one_version_s_rows(tmp_path):
    write(path := tmp_path / "a.npy")
    with pytest.raises(TagserveError, match="Pass --version 1"):
        write(path, answers={"new": Prediction("m", 2, ANSWERS["=0"].data)}, resume=True)
    check(path)


def by_model(digest):
    return {name: each if each is BAD else replace(each, digest=digest) for name, each in ANSWERS.items()}


def as_predict_opens(path, run, **about):
    tensors = {"s": {"outputs": {"y": {"dtype": "float32", "shape": [None, 2, 3]}}}}
    about = {"output": {"kind": "raw"}, "signature": "s", "signatures": tensors} | about
    return open_outputs(path, path.suffix[1:], None, path.parent, about, {"raw": False, "top_k": 1}, run)[0]


@pytest.mark.parametrize("name", [*OPEN, "a.csv", "a.jsonl"])
@pytest.mark.parametrize("finish", [False, True])
def test_tensors_of_two_models_with_one_version_number_are_not_joined(tmp_path, name, finish):
    write(path := tmp_path / name, 3, finish, as_predict_opens, by_model("first"))
    with pytest.raises(TagserveError, match="other files or settings"):
        write(path, None, True, as_predict_opens, by_model("second"), resume=True)
    for digest, how in (("first", "resume"), ("second", "overwrite")):
        write(path, None, True, as_predict_opens, by_model(digest), **{how: True})
        if name in OPEN:
            check(path)
        else:
            assert len(path.read_text().splitlines()) == len(ANSWERS) + (name == "a.csv")


FIVE = {"classes": [{"index": at, "label": "abcde"[at], "score": 0.2} for at in range(5)]}
TABLES = {
    "a.csv": lambda path, run: Ledger(path, Csv("m", "classes", 2), run),
    "a.parquet": lambda path, run: ParquetOutput(path, Columns("classes", 2), {}, run),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_row_has_as_many_classes_as_its_header_and_never_no_answer(tmp_path, name):
    answers = dict.fromkeys("xy", Prediction("m", 1, FIVE))
    write(path := tmp_path / name, 1, open_it=TABLES[name], answers=answers)
    write(path, open_it=TABLES[name], answers=answers, resume=True)
    assert columns(path)["label_2"] == ["b", "b"] and not any(columns(path)["error"])
    with pytest.raises(TagserveError, match="Version 2 gives no `classes`"):
        write(
            path,
            open_it=TABLES[name],
            answers={"z": Prediction("m", 2, {"text": "z"}, digest="d")},
            resume=True,
        )


@pytest.mark.parametrize(
    ("about", "data", "column", "cell"),
    [
        ({"output": {"kind": "classes", "inferred": True}}, FIVE, "label", "a"),
        ({"output": {"kind": "boxes", "inferred": True}}, {"boxes": []}, "prediction", '{"boxes": []}'),
        ({"output": {"kind": "raw"}, "steps": ["models a"]}, {"models": {}}, "prediction", '{"models": {}}'),
    ],
)
def test_parquet_holds_an_inferred_answer_and_a_pipeline_s(tmp_path, about, data, column, cell):
    open_it = partial(as_predict_opens, **about)
    write(path := tmp_path / "a.parquet", open_it=open_it, answers={"x": Prediction("m", 1, data)})
    assert columns(path)[column] == [cell]


def test_an_unfinished_parquet_run_neither_makes_nor_harms_its_file(tmp_path):
    write(path := tmp_path / "a.parquet", 2, finish=False)
    assert not path.exists()
    write(path, resume=True)
    write(path, 2, finish=False, overwrite=True)
    check(path)
    write(path, 3, resume=True)
    assert len(columns(path)["file"]) == 3 and [each.name for each in tmp_path.iterdir()] == [path.name]


def test_rows_that_are_in_the_parquet_file_and_still_in_its_ledger_count_once(tmp_path):
    write(path := tmp_path / "a.parquet", finish=False)
    shutil.copyfile(partial := tmp_path / "a.parquet.partial", tmp_path / "kept")
    write(path, resume=True)
    (tmp_path / "kept").rename(partial)
    assert len(write(path, resume=True).failed) == 1 and not partial.exists()
    check(path)


def test_parquet_has_csv_s_columns_for_classes_and_keeps_to_its_own(tmp_path):
    def classes(path, run):
        return ParquetOutput(path, Columns("classes", 2), {}, run)

    answers = {"a": Prediction("m", 3, {"classes": [{"index": 0, "label": "=x", "score": 0.5}]})}
    write(path := tmp_path / "a.parquet", open_it=classes, answers=answers)
    with pytest.raises(TagserveError, match="its columns are not this run's"):
        write(path, resume=True)
    assert list(tmp_path.iterdir()) == [path]
    assert [each for (each,) in columns(path).values() if each is not None] == ["a", "m", 3, "=x", 0.5]


def test_a_damaged_parquet_file_is_named_and_left_as_it_is(tmp_path):
    write(path := tmp_path / "a.parquet")
    path.write_bytes(damaged := b"PAR1" + bytes(100) + path.read_bytes()[104:])
    with pytest.raises(TagserveError, match=r"a\.parquet can't be resumed"):
        write(path, resume=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == damaged


@pytest.mark.parametrize("form", ["npy", "parquet"])
def test_a_pipe_is_refused_where_it_would_be_replaced(tmp_path, form):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(TagserveError, match="pipe or a device"):
        refuse_early(pipe, form, None, tmp_path, Run("m"))


def test_a_file_that_is_bad_in_any_output_counts_once(tmp_path):
    bad = TagserveError("bad_image", "junk")
    for resume in (False, True):
        with (run := Run("m", resume)).stack:
            for name, files in (("a.csv", "x"), ("b.csv", "xy")):
                ledger = Ledger(tmp_path / name, Csv("m", "text"), run)
                for file in () if resume else files:
                    ledger.add(Photo.of(File(file)), bad)
    assert len(run.failed) == 2


def test_a_csv_of_json_keeps_its_columns_when_the_model_s_kind_is_now_known(tmp_path):
    (path := tmp_path / "a.csv").write_text("file,model,version,prediction,error\na,m,1,{},\n")
    answers = dict.fromkeys("ab", Prediction("m", 1, {"text": "x"}))
    write(path, open_it=lambda path, run: Ledger(path, Csv("m", "text"), run), answers=answers, resume=True)
    assert columns(path)["prediction"] == ["{}", '{"text": "x"}']


def test_pictures_mirror_the_photos_and_never_replace_each_other(tmp_path):
    names = [str(tmp_path / "in" / each) for each in ("a.jpg", "x/a.jpg", "a.png", "a-2.bmp")]
    answers = {
        name: Prediction("m", 1, {"mask": base64.b64encode(png(at)).decode()})
        for at, name in enumerate(names)
    }

    def pictures(path, run):
        return PictureOutput(path, tmp_path / "in", run)

    write(out := tmp_path / "out", 2, open_it=pictures, answers=answers)
    write(out, open_it=pictures, answers=answers, resume=True)
    listed = columns(out / "index.csv")["picture"]
    assert listed == ["a.png", "x/a.png", "a-2.png", "a-2-2.png"]
    assert [(out / name).read_bytes() for name in listed] == list(map(png, range(4)))
    with pytest.raises(TagserveError, match="--resume"):
        refuse_folder(out, may_exist=False)
    (tmp_path / "index.csv").write_text("photo,label\n")
    for folder, others in ((tmp_path, []), (out, [out / "x"])):
        with pytest.raises(TagserveError, match="holds other files"):
            refuse_folder(folder, True, others)
    write(out, 1, open_it=pictures, answers=answers, overwrite=True)
    assert list(out.rglob("*.png")) == [out / "a.png"]


def test_the_folder_that_is_mirrored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a/b").mkdir(parents=True)
    cases = {
        ("a/b/",): "a/b",
        ("a/b/1.jpg",): "a/b",
        ("a/**/*.jpg",): "a",
        ("a/b", "a/2.jpg"): "a",
        ("*.jpg",): "",
        ("s3://data/live/",): "/s3/data/live",
        ("s3://data/live/a.jpg", "s3://data/old/*.mp4"): "/s3/data",
        ("rtsp://me:secret@door/main",): "/rtsp/door",
    }
    assert {paths: common_folder(paths) for paths in cases} == {
        paths: tmp_path / top for paths, top in cases.items()
    }


def test_boxes_and_masks_are_drawn_on_the_upright_photo():
    file = turned(np.full((100, 200, 3), 50, np.uint8), "WEBP")
    mask = np.zeros((100, 200), np.uint8)
    mask[:, 150:] = 1
    box = {"x1": 20, "y1": 40, "x2": 120, "y2": 90, "label": "cat"}
    drawn = draw(file, Prediction("m", 1, {"boxes": [box], "mask": base64.b64encode(encoded(mask)).decode()}))
    edge, inside, masked = map(drawn.getpixel, [(70, 90), (70, 65), (175, 20)])
    assert drawn.size == (200, 100) and edge[0] > 200 > 80 > edge[2] and masked[2] > 150
    np.testing.assert_allclose(inside, 50, atol=3)
