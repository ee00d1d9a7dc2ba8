"""What users stored with each release still opens."""

import asyncio
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.findings import Hints
from deployments.contract.settings import Settings
from deployments.contract.settings_file import merge_settings, read_settings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.evaluation.holdout import Holdout
from deployments.sources.verdicts import Verdicts
from serve_app import offline
from serve_app.bulk.formats import Csv, JsonLines
from serve_app.bulk.ledger import Run, Seen, open_output, recover
from serve_app.bulk.names import Place
from serve_app.bulk.photos import Photo
from serve_app.bulk.pictures import PictureOutput
from tests.serve_app.test_outputs import ANSWERS, as_predict_opens, by_model, check, write
from tests.support import toy
from tests.support.captures import index_of
from tests.support.data import ROOT
from tests.support.inprocess import Loaded, digest_of
from tests.support.launches import launch
from tests.support.servers import tagserve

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


def test_settings_for_yolo_s_tasks():
    settings = merge_settings(read_settings((STORED.parent / "3/detector.yaml").read_bytes(), "model.yaml"))
    assert settings.image.resize == "stretch-crop"
    assert settings.output.model_dump(exclude_none=True) == {
        "layout": "end2end",
        "task": "pose",
        "landmark_format": "xyv",
    }


def test_a_pipeline():
    steps = merge_settings(read_settings((STORED.parent / "2/pipeline.yaml").read_bytes(), "a.yaml")).steps
    assert [step.model_dump(exclude_defaults=True) for step in steps] == [
        {"tile": {"size": (640, 480), "overlap": 0.25}},
        {"model": "faces", "version_label": "stable", "threshold": 0.7},
        {"when": {"label": ["face"]}},
        {"crop": {"margin": 0.1, "labels": ["face"], "max_boxes": 20}},
        {"models": ["emotion", "emotion-2"], "combine": "mean", "top_k": 2},
        {"python": "steps.py:blur_faces"},
    ]


def test_a_gate_and_the_verdict_that_was_left_in_the_cache(tmp_path):
    settings = merge_settings(read_settings((STORED.parent / "2/gated.yaml").read_bytes(), "a.yaml"))
    source = Source("pets", 2, {"model/m": SourceFile("m", "1-2-3")}, Settings(image={"scale": "0..1"}))
    tag = TagSources({2: source}, settings.versions, settings.evaluation, folder="models/pets")
    shutil.copytree(STORED.parent / "2/verdicts", tmp_path / "verdicts")
    verdict = Verdicts(tmp_path).find(tag, source, "abc", "photos")
    assert (verdict.passed, verdict.accuracy, verdict.baseline_accuracy) == (False, 0.91, 0.95)
    assert settings.versions.shadow == 2
    # From now on it follows the contents of the model and of the photos, and `deploy` can store it.
    touched = replace(source, files={"model/m": SourceFile("m", "4-5-6")})
    assert Verdicts(tmp_path).unstored(tag) == (verdict,)
    assert [Verdicts(tmp_path).find(tag, touched, "abc", each) for each in ("photos", "new")] == [
        verdict,
        None,
    ]


def test_verdicts_in_the_models_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TAGSERVE_PLUGINS", toy.__name__)
    tag = offline.scan(str(STORED.parent / "3/gated"), one_model=True)["gated"]
    asyncio.run((holdout := Holdout(tag.gate)).look())
    found = [
        Verdicts(tmp_path).find(tag, each, digest_of(each), holdout.digest) for each in tag.versions.values()
    ]
    assert [(each.passed, each.accuracy) for each in found] == [(True, None), (True, 1), (False, 0.5)]


def test_a_verdict_is_voided_only_by_a_scale_that_is_used(monkeypatch):
    monkeypatch.setenv("TAGSERVE_PLUGINS", toy.__name__)
    tag = offline.scan(str(STORED.parent / "3/with_code"), one_model=True)["with_code"]
    source, (verdict,) = tag.versions[1], tag.verdicts
    code = source.hints.findings
    hints = [Hints(findings=code), Hints(findings=code, scale="0..255"), Hints(findings=code, scale="0..1")]
    assert {digest_of(replace(source, hints=each)) for each in hints} == {verdict.digest}
    others = [Hints(), Hints(scale="0..255"), Hints(scale="-1..1")]
    assert len({verdict.digest, *(digest_of(replace(source, hints=each)) for each in others)}) == 4


def test_a_deployed_version_and_one_that_was_cut_off():
    assert list(offline.scan(str(STORED.parent / "2/deployed"))["deployed"].versions) == [1]


def test_a_server_s_config():
    result = launch("--config", STORED.parent / "2/config.yaml")
    assert result.launch.name == "007"
    assert result.options.model_dump(exclude_defaults=True) == {
        "models": str(STORED.parent / "2/models"),
        "host": "0.0.0.0",
        "http_port": 9501,
        "grpc_port": 0,
        "api_key_file": "/etc/tagserve/keys",
        "access_log": str(STORED.parent / "2/logs/access.jsonl"),
        "allow_model_control": True,
        "replay_warmup": False,
        "cors_origin": ("https://app.example.com", "https://admin.example.com"),
        "gpu_memory": 16 * 2**30,
        "timeout": 7.5,
    }


@pytest.mark.parametrize(
    ("name", "form"), [("answers.csv", Csv("pets", "classes", 2)), ("answers.jsonl", JsonLines("pets"))]
)
def test_answers_resume(tmp_path, name, form):
    shutil.copyfile(STORED / name, path := tmp_path / name)
    with open_output(path, keep=True, overwrite=False) as output:
        recover(output, form, run := Run("pets"), seen := Seen())
    assert len(run.failed) == 1
    files = ["./photos/a.jpg", os.path.abspath("=b.jpg"), "photos/c.jpg", "photos/d.jpg"]
    assert list(map(seen.add, files)) == [False, False, False, True]
    assert path.read_bytes() == (STORED / name).read_bytes()


@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
def test_tensors_resume(tmp_path, name):
    """Each was stored with three files done, and Parquet with a fourth still in its ledger."""
    path = shutil.copytree(STORED.parent / "2/outputs", tmp_path / "outputs") / name
    stale = dict.fromkeys(list(ANSWERS)[: 3 + (name == "a.parquet")], None)  # which can't be written
    write(path, answers=ANSWERS | stale, resume=True)
    check(path)


def test_the_digests_beside_tensors_still_name_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TAGSERVE_PLUGINS", toy.__name__)
    digest = Loaded(toy.write(tmp_path / "m", 1, "image: {scale: 0..1}")).manifest.digest
    folder = shutil.copytree(STORED.parent / "2/outputs", tmp_path / "outputs")
    shutil.copy(STORED.parent / "3/a.npy.digests", folder)
    with pytest.raises(TagserveError, match="other files or settings"):
        write(folder / "a.npy", open_it=as_predict_opens, answers=by_model("another"), resume=True)
    write(folder / "a.npy", open_it=as_predict_opens, answers=by_model(digest), resume=True)
    check(folder / "a.npy")


def test_a_csv_whose_rows_are_wider_than_its_header_resumes(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"file,model,version,label,score,error\r\na,p,1,x,0.6,y,0.4\r\n")
    with open_output(path, keep=True, overwrite=False) as output:
        recover(output, Csv("p", "classes", 1), run := Run("p"), seen := Seen())
    assert "a" in seen and not len(run.failed)


def test_pictures_resume(tmp_path):
    folder = shutil.copytree(STORED.parent / "2/outputs/masks", tmp_path / "masks")
    with (run := Run("m", resume=True)).stack:
        output = PictureOutput(folder, Path.cwd(), run)
        assert [name in output.seen for name in ("x/a.jpg", "bad", "x/b.jpg")] == [True, True, False]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.npy", "a.parquet", "masks"])
def test_frames_resume(tmp_path, name):
    """Parquet was stored with the page still in its ledger."""
    path = shutil.copytree(STORED.parent / "3/frames", tmp_path / "frames") / name
    stored = [Place("clip.mp4", 0, 0.0), Place("clip.mp4", 7, 0.233), Place("scan.tif", 1), Place("a.jpg")]
    new = [Place("clip.mp4", 14, 0.467), Place("scan.tif", 0)]
    with (run := Run("m", resume=True, has_frames=True)).stack:
        output = PictureOutput(path, Path.cwd(), run) if name == "masks" else as_predict_opens(path, run)
        assert [each for each in stored + new if output.has(Photo(each, each.file, bytes))] == stored
        assert output.takes_frames and len(run.failed) == 1


@pytest.mark.parametrize(("number", "precision"), [(2, "int8"), (3, "fast")])
def test_settings_for_quick_forms(number, precision):
    stored = (STORED.parent / f"{number}/{precision}.yaml").read_bytes()
    settings = merge_settings(read_settings(stored, "a.yaml"))
    assert (settings.precision, settings.calibration) == (precision, "photos/")


def test_captures_with_their_settings(tmp_path):
    settings = merge_settings(read_settings((STORED.parent / "3/capture.yaml").read_bytes(), "a.yaml"))
    assert list(settings.capture.model_dump().values()) == ["/data/captures", 0.7, 0.01, True, 2000]
    kept = STORED.parent / "3/captures"
    found = sorted(index_of(kept / "pets").whole(), key=lambda each: each.time)
    assert sum(len(each.files) for each in found) == 15
    assert [([one.reasons for one in each.sightings], each.label and each.label.by) for each in found] == [
        ([("disagreement",), ("unsure", "sample")], "review"),
        ([("sample",)], "review"),
        ([("sample",)], None),
        ([("unsure", "sample")], "review"),
        ([], "caller"),
    ]
    assert index_of(kept / "pets").evicted_until == "2027-01-01T10:02:09.412733+00:00"
    assert found[0].sightings[0].shadow.label == "dog" and found[3].is_discarded
    tagserve("export", "pets", "--from", kept, "--to", tmp_path / "train")
    exported = {path.stem: path.parent.name for path in tmp_path.glob("train/*/*")}
    assert exported == {found[0].id: "dog", found[1].id: "cat", found[4].id: "dog"}
