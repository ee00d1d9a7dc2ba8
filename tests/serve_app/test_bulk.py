"""Writing answers, resuming from any byte, and streaming in bounded memory."""

import csv
import io
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from serve_app import Prediction, TagserveError
from serve_app.bulk.formats import Csv, JsonLines, name_of
from serve_app.bulk.ledger import Run, Seen, open_output, recover
from serve_app.bulk.stream import predict_files

NAMES = [
    "a.jpg",
    '=cmd,"x".jpg',
    "two\nlines.jpg",
    "'quoted",
    "é\u2028.png",
    name_of(Path(os.fsdecode(b"\xff"))),
]
FORMS = [Csv("-m", "text", 5), JsonLines("-m")]


def resumed(path, form, tag="-m"):
    with open_output(path, keep=True, overwrite=False) as output:
        recover(output, form, Run(tag), seen := Seen())
    return seen


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1", "'"])
def test_no_cell_runs_as_a_formula(text):
    answer = Prediction("m", 1, {"classes": [{"index": 0, "label": text, "score": -0.5}]})
    (cells,) = csv.reader(io.StringIO(Csv("m", "classes", 2).write(text, answer), newline=""))
    assert cells == [f"'{text}", "m", "1", f"'{text}", "-0.5", "", "", ""]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_cut_at_any_byte_resumes_from_its_last_whole_row(tmp_path, form):
    rows = [form.write(name, Prediction("m", 1, {"text": "a\r\nb"})).encode() for name in NAMES]
    whole, path = form.header.encode() + b"".join(rows), tmp_path / "out"
    ends = list(itertools.accumulate(map(len, rows), initial=len(form.header)))
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        seen = resumed(path, form)
        assert [not seen.add(name) for name in NAMES] == [end <= cut for end in ends[1:]]
        assert path.read_bytes() == whole[: max(end for end in (0, *ends) if end <= cut)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "content", [b"my notes", b"my\nnotes\n", b"\xff\xfe\n", b'"my\nnotes\n', b"[]\n", None]
)
def test_a_file_that_is_not_this_run_s_is_left_whole(tmp_path, form, content):
    content = content or (form.header + form.write("a", TagserveError("bad_image", "no"))).encode()
    (path := tmp_path / "out").write_bytes(content)
    with pytest.raises(TagserveError, match=r"out can't be resumed at line \d"):
        resumed(path, form, tag="another")
    assert path.read_bytes() == content


def test_a_stray_quote_in_the_middle_costs_no_row(tmp_path):
    content = FORMS[0].header + "\"a,'-m,1,x,\r\n" + "b,'-m,1,x,\r\n" * 3
    (path := tmp_path / "out").write_bytes(content.encode())
    with pytest.raises(TagserveError, match="line 2"):
        resumed(path, FORMS[0])
    assert path.read_bytes() == content.encode()


def test_a_file_saved_again_by_an_editor_resumes(tmp_path):
    (path := tmp_path / "out").write_text('\ufefffile,model,version,text,error\n\n"a.jpg",\'-m,1,x,\n')
    assert not resumed(path, FORMS[0]).add("a.jpg")


def test_an_existing_file_needs_a_flag_and_has_one_writer(tmp_path):
    (path := tmp_path / "out").write_text("kept")
    with pytest.raises(TagserveError, match="--resume"):
        open_output(path, keep=False, overwrite=False)
    with open_output(path, keep=True, overwrite=False), pytest.raises(TagserveError, match="Another run"):
        open_output(path, keep=False, overwrite=True)
    assert path.read_text() == "kept"


def test_endless_files_stream_in_order_with_few_read_ahead():
    numbers = itertools.count()
    model = SimpleNamespace(predict_many=lambda part: [int(file.name) for file in part])
    answers = predict_files(model, (Path(str(number)) for number in numbers), 2, {})
    assert [answer for _, answer in itertools.islice(answers, 1000)] == list(range(1000))
    assert next(numbers) < 1200


def test_files_go_singly_to_a_server_whose_bodies_are_small():
    def predict_many(part):
        if len(part) > 1:
            raise TagserveError("too_large", "")
        return part

    files = [Path(str(number)) for number in range(20)]
    answers = predict_files(SimpleNamespace(predict_many=predict_many), files, 2, {})
    assert [answer for _, answer in answers] == files
