"""What users stored with each release still opens."""

import os
import shutil

import pytest

from deployments.contract.settings_file import merge_settings, read_settings
from serve_app.bulk.formats import Csv, JsonLines
from serve_app.bulk.ledger import Seen, open_output, recover
from tests.support.data import ROOT

STORED = ROOT / "tests/stored/1"


def test_settings_which_is_also_what_calibrate_writes():
    settings = merge_settings(read_settings((STORED / "model.yaml").read_bytes(), "model.yaml"))
    assert (settings.image.color, settings.image.mean) == ("bgr", [0.485, 0.456, 0.406])
    assert list(settings.output.labels) == ["no", "yes"] and settings.versions.traffic == {1: 90, 2: 10}


def test_settings_for_detectors_and_lambdas():
    settings = merge_settings(read_settings((STORED.parent / "2/model.yaml").read_bytes(), "model.yaml"))
    assert (settings.lambdas, settings.image.filter) == ({"lambda_1": "normalize"}, "nearest")
    assert (settings.output.layout, settings.output.nms, settings.output.landmark_format) == (
        "yolov8",
        0.3,
        "yyxx",
    )


@pytest.mark.parametrize(
    ("name", "form"), [("answers.csv", Csv("pets", "classes", 2)), ("answers.jsonl", JsonLines("pets"))]
)
def test_answers_resume(tmp_path, name, form):
    shutil.copyfile(STORED / name, path := tmp_path / name)
    with open_output(path, keep=True, overwrite=False) as output:
        assert recover(output, form, "pets", seen := Seen()) == 1
    files = ["./photos/a.jpg", os.path.abspath("=b.jpg"), "photos/c.jpg", "photos/d.jpg"]
    assert list(map(seen.add, files)) == [False, False, False, True]
    assert path.read_bytes() == (STORED / name).read_bytes()
