"""`predict` and `bench`."""

import csv
import json
import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from pyarrow import parquet

from tests.support import models, pipelines
from tests.support.data import OTHER_PYTHON, needs_other_python
from tests.support.images import pixels, png
from tests.support.servers import TAGSERVE, tagserve, tagserve_process, wait_until

LABELS = ["a", "b", "c", "<d>"]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/deep").mkdir(parents=True)
    for seed in range(40):
        (tmp_path / "photos" / ("deep" if seed % 2 else "") / f"{seed}.png").write_bytes(png(seed))
    (tmp_path / "photos/notes.txt").write_text("not a photo")
    return tmp_path / "photos"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_an_output_in_the_way_is_refused_before_any_model_is_sought(photos, tmp_path):
    (output := tmp_path / "a.csv").write_text("mine")
    result = tagserve("predict", "m", photos, "-o", output, "--models", tmp_path / "none", check=False)
    assert "--overwrite" in result.stderr and output.read_text() == "mine"


def test_every_file_gets_keras_s_answer_once_and_bad_ones_stop_nothing(zoo, zoo_models, photos, tmp_path):
    (tmp_path / "=bad.png").write_bytes(b"junk")
    paths = ["photos", "photos/deep/*.png", "=bad.png", "gone.png"]
    result = tagserve("predict", "shapes", *paths, "-o", "a.csv", "--url", zoo.url, cwd=tmp_path, check=False)
    assert result.returncode == 3 and "40 answered, 2 bad" in result.stderr and "gone.png" in result.stderr
    *good, bad, gone = rows_of(tmp_path / "a.csv")
    assert bad["file"] == "'=bad.png" and bad["error"].startswith("bad_image") and gone["error"]
    assert len({row["file"] for row in good}) == len(good) == 40
    for row in good:
        scores = zoo_models.shapes(pixels(int(os.path.basename(row["file"])[:-4]))[None] / 127.5 - 1).numpy()[
            0
        ]
        assert row["label"] == LABELS[scores.argmax()] and abs(float(row["score"]) - scores.max()) < 1e-4


def test_an_interrupted_run_resumes_without_a_gap_or_a_repeat(zoo, photos, tmp_path):
    os.mkfifo(gate := tmp_path / "gate.png")  # reading it waits, so the run can't end by itself
    output = tmp_path / "a.jsonl"
    arguments = ["predict", "shapes", photos, gate, "-o", output, "--url", zoo.url]
    with subprocess.Popen([*TAGSERVE, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: output.exists() and output.read_text().count("\n") == 32)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130 and "--resume" in process.stderr.read()
    gate.unlink()
    gate.write_bytes(png(0))
    assert "--overwrite" in tagserve(*arguments, check=False).stderr
    assert "9 answered" in tagserve(*arguments, "--resume").stderr
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert len({each["file"] for each in records if each["prediction"]["classes"]}) == len(records) == 41


@needs_other_python
@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_embeddings_outlast_sigkill_and_equal_direct_calls(zoo, zoo_models, tmp_path, name, count):
    (folder := tmp_path / "photos").mkdir()
    files = [folder / f"{seed:05}.png" for seed in range(count)]
    for seed, file in enumerate(files):
        file.write_bytes(png(seed))
    gate = files[count * 3 // 4]
    gate.unlink()
    os.mkfifo(gate)
    output = tmp_path / name
    listed = tmp_path / {"a.npy": "a.files.csv", "a.parquet": "a.parquet.partial"}[name]
    arguments = ["predict", "shapes", folder, "--raw", "-o", output, "--url", zoo.url]
    with subprocess.Popen([*TAGSERVE, *map(str, arguments)]) as process:
        wait_until(lambda: listed.exists() and listed.read_text().count("\n") > count // 2)
        process.kill()
    gate.unlink()
    gate.write_bytes(png(files.index(gate)))
    assert 0 < int(tagserve(*arguments, "--resume").stderr.split()[0]) <= count // 2
    read = {
        "a.npy": "table, rows = pd.read_csv('a.files.csv'), np.load('a.npy')",
        "a.parquet": "table = pd.read_parquet('a.parquet'); rows = np.stack(table.output_0)",
    }
    script = f"import numpy as np, pandas as pd; {read[name]}; np.savez('read', rows, list(table.file))"
    subprocess.run([OTHER_PYTHON, "-c", script], cwd=tmp_path, check=True)
    rows, names = np.load(tmp_path / "read.npz").values()
    expected = zoo_models.shapes(np.stack(list(map(pixels, range(count)))) / 127.5 - 1)
    assert list(names) == list(map(str, files)) and rows.dtype == np.float32
    np.testing.assert_allclose(rows, expected, atol=1e-4)


def test_a_parquet_file_of_tensors_goes_on_with_tensors(zoo, zoo_models, photos, tmp_path):
    arguments = "-o", tmp_path / "a.parquet", "--url", zoo.url
    tagserve("predict", "shapes", photos / "0.png", *arguments, "--raw")
    tagserve("predict", "shapes", photos / "0.png", photos / "2.png", *arguments, "--resume")
    expected = zoo_models.shapes(np.stack([pixels(0), pixels(2)]) / 127.5 - 1)
    np.testing.assert_allclose(
        parquet.read_table(tmp_path / "a.parquet")["output_0"].to_pylist(), expected, atol=1e-4
    )


def test_masks_and_drawings_mirror_the_photos_among_which_they_lie(zoo, photos):
    arguments = ["predict", models.MASK_TAG, photos, "-o", f"{photos}/masks/", "--url", zoo.url]
    (photos / "20.png").write_bytes(png(20, 20, 20))
    (photos / "bad.png").write_bytes(b"junk")

    def summary(*more):
        result = tagserve(*arguments, *more, check=False)
        assert result.returncode == 3
        return result.stderr.splitlines()[-1].partition(". See")[0]

    assert summary() == "40 answered, 1 bad"
    np.testing.assert_array_equal(Image.open(photos / "masks/20.png"), pixels(20, 20, 20).argmax(axis=2))
    for expected in ("40 answered, 1 bad", "0 answered, 0 bad, besides 1 from before"):
        assert summary("--draw", photos / "drawn", "--resume") == expected
    assert (
        Image.open(photos / "drawn/deep/1.jpg").size == (16, 16)
        and len(rows_of(photos / "masks/index.csv")) == 41
    )


def test_a_terminal_gets_a_table_or_a_progress_bar(zoo, photos, tmp_path):
    def on_a_terminal(*arguments):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        command = [*TAGSERVE, "predict", *map(str, arguments), "--url", zoo.url]
        with subprocess.Popen(command, stdout=theirs, stderr=theirs), open(ours, "rb", 0) as screen:
            os.close(theirs)
            shown = b""
            with suppress(OSError):  # which is how a terminal ends
                while chunk := screen.read(4096):
                    shown += chunk
        return shown.decode()

    pipelines.draw_line("rgby").save(line := tmp_path / "\x1b[2J.png")
    shown = on_a_terminal("letters", line)
    assert shown.splitlines()[-1].split() == ["rgby", rf"{tmp_path}/\x1b[2J.png"]
    assert "40/40" in on_a_terminal("shapes", photos, "-o", tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["shape", "photos"], 1, "Did you mean 'shapes'"),
        (["broken", "photos"], 1, "broken can't be loaded"),
        (["shapes", "photos/*.jpg"], 1, "There is no image"),
        (["shapes", "photos", "-o", "a.xlsx"], 2, ".csv or .jsonl"),
        (["shapes", "photos", "-o", "masks/"], 1, "is for masks and images"),
        (["shapes", "photos", "--raw", "--draw", "drawn"], 2, "--draw can't go with"),
        (["shapes", "photos", "-o", "a.npy", "--version", "9"], 1, "Version 9 of shapes is not being served"),
        (["shapes", "photos", "-o", "a.csv", "--version-label", "x"], 1, "no version label 'x'"),
        (["shapes", "photos", "--draw", "photos", "--overwrite"], 1, "holds other files"),
        (["shapes", "photos", "-o", "nowhere/a.npy"], 1, "nowhere/a.npy can't be written"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(zoo, photos, tmp_path, arguments, code, said):
    result = tagserve("predict", *arguments, "--url", zoo.url, cwd=tmp_path, check=False)
    assert result.returncode == code and said in result.stderr and os.listdir(tmp_path) == ["photos"]


@pytest.mark.slow
def test_with_a_models_folder_no_server_need_run(zoo_models, photos):
    result = tagserve_process("predict", "shapes", photos / "0.png", "--raw", "--models", zoo_models.folder)
    (row,) = csv.DictReader(result.stdout.splitlines())
    expected = zoo_models.shapes(pixels(0)[None] / 127.5 - 1)[0]
    np.testing.assert_allclose(json.loads(row["prediction"])["outputs"]["output_0"], expected, atol=1e-4)


def test_bench_reports_what_the_server_counted(zoo, photos):
    (photos / "bad.png").write_bytes(b"junk")
    arguments = ["bench", "shapes", photos, "--clients", "1,8", "--seconds", "0.5", "--url", zoo.url]
    before, result = zoo.metric("images_total", model="shapes"), tagserve(*arguments, "--json")
    report = json.loads(result.stdout)
    one, eight = report["measurements"]
    assert report["photos"] == 40 and "bad.png is left out" in result.stderr
    assert 0 < one["requests"] + eight["requests"] <= zoo.metric("images_total", model="shapes") - before - 40
    assert (one["clients"], one["batch_size"]) == (1, 1) and eight["batch_size"] > 1
    assert eight["latency_ms"]["p50"] <= eight["latency_ms"]["p99"] and one["stage_ms"]["engine"] > 0
    assert "IMAGES/S" in tagserve(*arguments).stdout


def test_help_imports_nothing_heavy():
    script = "from serve_app.cli import main; import sys; main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "predict" in loaded and not {"numpy", "pydantic", "httpx", "ray"} & set(loaded.split())
