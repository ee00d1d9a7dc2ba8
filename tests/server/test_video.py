"""`predict` on clips, pages, live sources and buckets."""

import csv
import json
import os
import signal
import subprocess
import time

import av
import numpy as np
import pytest
from PIL import Image
from pyarrow import parquet

from serve_app.launch.cluster import free_port
from tests.support import models, yolo
from tests.support.buckets import bucket
from tests.support.images import pixels, png
from tests.support.servers import TAGSERVE, tagserve, tagserve_process, wait_until
from tests.support.videos import LOGIN, camera, web_folder, write_clip

LABELS = ["a", "b", "c", "<d>"]
PLACES = [("clip.mp4", at, at / 30) for at in range(0, 60, 6)] + [("scan.tif", at, None) for at in (0, 1)]
SEEDS = [frame for _, frame, _ in PLACES]


@pytest.fixture
def predict(zoo, tmp_path):
    write_clip(tmp_path / "clip.mp4", map(pixels, range(60)))
    first, second = (Image.fromarray(pixels(seed)) for seed in range(2))
    first.save(tmp_path / "scan.tif", save_all=True, append_images=[second])
    return lambda *more, **options: tagserve("predict", *more, "--url", zoo.url, cwd=tmp_path, **options)


def scores_of(zoo_models, seeds):
    return zoo_models.shapes(np.stack(list(map(pixels, seeds))) / 127.5 - 1).numpy()


def rows_of(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    lines = path.read_text().splitlines()
    return list(map(json.loads, lines) if path.suffix == ".jsonl" else csv.DictReader(lines))


def places_in(rows):
    return [
        (row["file"], int(row["frame"]), None if row["time"] in ("", None) else float(row["time"]))
        for row in rows
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.npy"])
def test_each_frame_gets_keras_s_answer_once_in_every_format(predict, zoo_models, tmp_path, name):
    assert "2 answered" in predict("shapes", "clip.mp4", "--fps", 1, "-o", name).stderr
    assert (
        "10 answered" in predict("shapes", "clip.mp4", "scan.tif", "--fps", 5, "-o", name, "--resume").stderr
    )
    rows = rows_of(tmp_path / name.replace("npy", "files.csv"))
    places = places_in(rows)
    assert sorted(places) == PLACES
    expected = scores_of(zoo_models, [frame for _, frame, _ in places])
    if name == "a.npy":
        np.testing.assert_allclose(np.load(tmp_path / name), expected, atol=1e-4)
    else:
        best = [row["prediction"]["classes"][0] if "prediction" in row else row for row in rows]
        assert [each["label"] for each in best] == [LABELS[at] for at in expected.argmax(axis=1)]
        np.testing.assert_allclose([float(each["score"]) for each in best], expected.max(axis=1), atol=1e-4)


def test_masks_and_the_table_name_each_frame(predict, tmp_path):
    predict(models.MASK_TAG, "clip.mp4", "scan.tif", "--fps", 5, "-o", "masks/")
    rows = rows_of(tmp_path / "masks/index.csv")
    assert places_in(rows) == PLACES and rows[1]["picture"] == "clip.mp4/000006.png"
    assert all(Image.open(tmp_path / "masks" / row["picture"]).size == (16, 16) for row in rows)
    assert "0 answered" in predict(models.MASK_TAG, "scan.tif", "-o", "masks/", "--resume").stderr
    assert "clip.mp4, frame 30 at 1.000 s" in predict("shapes", "clip.mp4", "--format", "table").stdout


def test_an_output_that_began_with_photos_keeps_its_columns(predict, tmp_path):
    (tmp_path / "0.png").write_bytes(png(0))
    predict("shapes", "0.png", "-o", "a.csv")
    assert predict("shapes", "0.png", "clip.mp4", "-o", "a.csv", "--resume", check=False).returncode == 3
    photo, clip = rows_of(tmp_path / "a.csv")
    assert "frame" not in photo and "This is a video" in clip["error"]


def test_a_drawn_clip_is_upright_and_plays_in_a_browser(predict, tmp_path, page):
    scenes = (
        np.asarray(yolo.scene(321, 161, (20 + 8 * at, 40, 120 + 8 * at, 120), "ellipse")) for at in range(20)
    )
    write_clip(tmp_path / "phone.mov", map(np.rot90, scenes), rate=10, turn=-90)
    arguments = "pose", "phone.mov", "--fps", 5, "--draw", "drawn", "-o", "a.jsonl"
    predict(*arguments)
    index = (tmp_path / "drawn/index.csv").read_bytes()
    # As after a kill: the clip is not yet listed, so it is drawn again.
    (tmp_path / "drawn/index.csv").write_bytes(index.splitlines(keepends=True)[0])
    assert "10 answered" in predict(*arguments, "--resume").stderr
    assert "0 answered" in predict(*arguments, "--resume").stderr
    rows = rows_of(tmp_path / "a.jsonl")
    with av.open(str(tmp_path / "drawn/phone.mp4")) as clip:
        for row, frame in zip(rows, clip.decode(video=0), strict=True):
            (box,) = row["prediction"]["boxes"]
            assert frame.time == pytest.approx(row["time"]) and abs(box["x1"] - 20 - 8 * row["frame"]) < 12
            edge = frame.to_ndarray(format="rgb24")[
                round(box["y2"]) - 2 : round(box["y2"]) + 2, round(box["x1"]) + 9
            ]
            assert (edge[:, 1].astype(int) - edge[:, 2]).max() > 100  # yellow
    (tmp_path / "a.html").write_text("<video src=drawn/phone.mp4 muted autoplay></video>")
    page.goto(f"file://{tmp_path}/a.html")
    page.wait_for_function("document.querySelector('video').ended")
    assert page.locator("video").evaluate("video => [video.videoWidth, video.videoHeight]") == [320, 160]


def test_a_live_source_is_opened_again_and_its_password_stays_out(zoo, tmp_path):
    output, start = tmp_path / "a.parquet", time.time()
    with camera(map(pixels, range(200)), rate=1000) as source:
        arguments = "predict", "shapes", "-o", output, "--draw", tmp_path / "drawn", "--url", zoo.url
        wrong = tagserve_process(
            *arguments[:2], f"http://me:wrong2@{source.address}", *arguments[-2:], check=False
        )
        assert wrong.returncode == 1 and "401" in wrong.stderr and "wrong2" not in wrong.stderr
        command = [*TAGSERVE, *map(str, arguments), f"http://{LOGIN}@{source.address}?token=hunter2"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_until(lambda: source.calls >= 3 or process.poll() is not None)
            finally:
                process.send_signal(signal.SIGINT)
            said = process.stderr.read()
    assert process.returncode == 0 and "opened again" in said, said
    rows = rows_of(output)
    frames = [row["frame"] for row in rows]
    assert frames == sorted(set(frames)) and frames[-1] > 200 and len(frames) < frames[-1]
    assert all(row["label"] and start < row["time"] < time.time() for row in rows)
    (listed,) = rows_of(tmp_path / "drawn/index.csv")
    with av.open(str(tmp_path / "drawn" / listed["picture"])) as clip:
        assert len(list(clip.decode(video=0))) == len(rows)
    assert "hunter2" not in f"{said}{rows}{listed}" and rows[0]["file"].startswith(f"http://{source.address}")


def test_predict_and_evaluate_read_a_bucket(predict, zoo, zoo_models, tmp_path):
    best = [LABELS[at] for at in scores_of(zoo_models, range(8)).argmax(axis=1)]
    keys = [f"live/{label}/{seed}.png" for seed, label in enumerate(best)]
    with bucket("data") as (s3, variables):
        for seed, key in enumerate(keys):
            s3.put_object(Bucket="data", Key=key, Body=png(seed))
        s3.put_object(Bucket="data", Key="live/notes.txt", Body=b"")
        s3.upload_file(str(tmp_path / "clip.mp4"), "data", "clips/clip.mp4")

        def run(*arguments, **more):
            options = {"cwd": tmp_path, "env": os.environ | variables | more, "check": False}
            return tagserve_process(*arguments, "--url", zoo.url, **options)

        paths = "s3://data/live/", "s3://data/clips/*.mp4", "s3://data/gone.png"
        ran = run("predict", "shapes", *paths, "--fps", 1, "-o", "a.csv", "--draw", "drawn")
        assert ran.returncode == 3 and "s3://data/gone.png can't be read: It is not there" in ran.stderr
        *photos, _, second, _ = rows_of(tmp_path / "a.csv")
        assert {row["file"]: row["label"] for row in photos} == {
            f"s3://data/{key}": label for key, label in zip(keys, best, strict=True)
        }
        assert places_in([second]) == [("s3://data/clips/clip.mp4", 30, 1)]
        assert (tmp_path / "drawn" / keys[0]).with_suffix(".jpg").exists()
        figures = json.loads(run("evaluate", "shapes", "s3://data/live", "--json").stdout)
        assert (figures["photos"], figures["accuracy"]) == (8, 1)
    ran = run("predict", "shapes", "s3://data/live/", "-o", "b.csv", AWS_MAX_ATTEMPTS="1")
    assert ran.returncode == 1 and "s3://data/live/ can't be listed" in ran.stderr


def test_files_on_the_web_are_not_blamed_while_their_server_is_down(predict, zoo, tmp_path):
    for name in ("a.png", "123"):
        (tmp_path / name).write_bytes(png(0))
    url = f"http://127.0.0.1:{(port := free_port())}"
    arguments = (
        "shapes",
        f"{url}/a.png?token=hunter2",
        f"{url}/clip.mp4",
        f"{url}/gone.png",
        "--fps",
        1,
        "-o",
        "a.csv",
    )
    assert predict(*arguments, check=False).returncode == 1
    with web_folder(tmp_path, port):
        assert "3 answered, 1 bad" in predict(*arguments, "--resume", check=False).stderr
        assert "1 answered" in predict("shapes", f"{url}/123", "--no-live", "-o", "b.csv").stderr
        ran = tagserve_process(
            "predict",
            "shapes",
            f"{url}/123",
            "-o",
            tmp_path / "a.csv",
            "--overwrite",
            "--url",
            zoo.url,
            check=False,
        )
        assert "add --no-live" in ran.stderr
    assert len(rows := rows_of(tmp_path / "a.csv")) == 4 and "hunter2" not in str(rows)
    assert "differ only" in predict("shapes", f"{url}/a.png?key=1", f"{url}/a.png?key=2", check=False).stderr
    with camera([pixels(0)]) as source:
        assert "add --live" in predict("shapes", f"http://{LOGIN}@{source.address}.flv", check=False).stderr


def test_a_bucket_that_fails_midway_stops_the_run_and_blames_no_file(predict, tmp_path, monkeypatch):
    import fsspec

    files = fsspec.filesystem("memory")
    files.pipe({f"{tmp_path}/{seed}.png": png(seed) for seed in range(3)})
    with monkeypatch.context() as patch:
        patch.setattr(type(files), "_open", lambda *_, **__: (_ for _ in ()).throw(ConnectionResetError()))
        ran = predict("shapes", f"memory://{tmp_path}", "-o", "a.csv", check=False)
    assert ran.returncode == 1 and "--resume" in ran.stderr and rows_of(tmp_path / "a.csv") == []
    assert "3 answered" in predict("shapes", f"memory://{tmp_path}", "-o", "a.csv", "--resume").stderr
