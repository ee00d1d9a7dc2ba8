"""Writing answers, resuming from any byte, and streaming in bounded memory."""

import csv
import io
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from serve_app import Prediction, TagserveError
from serve_app.bulk.files import File
from serve_app.bulk.formats import Csv, JsonLines
from serve_app.bulk.ledger import Run, Seen, open_output, recover
from serve_app.bulk.names import Place, is_live, name_of, without_secrets
from serve_app.bulk.photos import Photo
from serve_app.bulk.stream import predict_photos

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
    (cells,) = csv.reader(io.StringIO(Csv("m", "classes", 2).write(Place(text), answer), newline=""))
    assert cells == [f"'{text}", "m", "1", f"'{text}", "-0.5", "", "", ""]


@pytest.mark.parametrize("form", [*FORMS, Csv("-m", "text", 5, has_frames=True)])
def test_a_file_cut_at_any_byte_resumes_from_its_last_whole_row(tmp_path, form):
    frames = [Place("a.mp4", 0, 0.0), Place("a.mp4", 6, 0.2), Place("a.tif", 1)]
    places = [*map(Place, NAMES), *frames * form.takes_frames]
    rows = [form.write(place, Prediction("m", 1, {"text": "a\r\nb"})).encode() for place in places]
    whole, path = form.header.encode() + b"".join(rows), tmp_path / "out"
    ends = list(itertools.accumulate(map(len, rows), initial=len(form.header)))
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        seen = resumed(path, form)
        assert [not seen.add(place) for place in places] == [end <= cut for end in ends[1:]]
        assert path.read_bytes() == whole[: max(end for end in (0, *ends) if end <= cut)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "content", [b"my notes", b"my\nnotes\n", b"\xff\xfe\n", b'"my\nnotes\n', b"[]\n", None]
)
def test_a_file_that_is_not_this_run_s_is_left_whole(tmp_path, form, content):
    content = content or (form.header + form.write(Place("a"), TagserveError("bad_image", "no"))).encode()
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
    model = SimpleNamespace(predict_many=lambda part: [int(photo.source) for photo in part])
    answers = predict_photos(model, (Photo.of(File(str(number))) for number in numbers), 2, {})
    assert [answer for _, answer in itertools.islice(answers, 1000)] == list(range(1000))
    assert next(numbers) < 1200


def test_files_go_singly_to_a_server_whose_bodies_are_small():
    def predict_many(part):
        if len(part) > 1:
            raise TagserveError("too_large", "")
        return part

    files = [Photo.of(File(str(number))) for number in range(20)]
    answers = predict_photos(SimpleNamespace(predict_many=predict_many), files, 2, {})
    assert [answer for _, answer in answers] == files


@pytest.mark.parametrize(
    ("name", "live", "shown"),
    [
        ("rtsp://me:hunter2@door:554/main", True, "rtsp://door:554/main"),
        ("rtsp://me:hun@ter/2@door/main", True, "rtsp://door/main"),
        ("rtsp://me:123/ter2@door/main", True, "rtsp://door/main"),
        ("rtsp://door/user=me&password=hunter2&size=3", True, "rtsp://door/user=me&password=***&size=3"),
        ("https://hunter2@door/video.cgi?loginpas=hunter2", True, "https://door/video.cgi"),
        (
            "https://hunter2@shop/a.jpg?design=1&author=2&pw=3",
            False,
            "https://shop/a.jpg?design=1&author=2&pw=***",
        ),
        ("az://box@account/a.jpg?sig=hunter2", False, "az://box@account/a.jpg?sig=***"),
        ("https://shop:8443/a@2x.png", False, None),
        ("https://shop/a.mp4?Signature=hunter2", False, "https://shop/a.mp4?Signature=***"),
        ("ftp://me:hunter2@host/a@2x.png", False, "ftp://host/a@2x.png"),
        ("s3://data/key=1/a.jpg", False, None),
        ("/dev/video0", True, None),
    ],
)
def test_what_is_live_and_what_of_its_name_is_shown(name, live, shown):
    assert (is_live(name), without_secrets(name)) == (live, shown or name)
