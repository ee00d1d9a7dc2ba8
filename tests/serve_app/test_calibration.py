from pathlib import Path

import numpy as np
import pytest

from deployments.contract.errors import LoadError
from deployments.contract.settings_file import merge_settings, read_settings
from serve_app.calibration.ranking import Measurement, RecipeOption, rank
from serve_app.calibration.saving import write_recipe
from serve_app.calibration.truth import Classes, from_csv, from_folders

ROOT = Path("photos")
PHOTOS = [ROOT / name for name in ("a.jpg", "b 2.jpg", "more/c.png")]
CLASSES = Classes({0: "tabby cat", 1: "tench, Tinca", 2: "café"}, 3)


def read(tmp_path, text):
    (tmp_path / "l.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return from_csv(tmp_path / "l.csv", PHOTOS, ROOT, CLASSES)


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,café\nb 2.jpg,tabby cat\nmore/c.png,tench",
        'file,label\r\na.jpg,café\r\nb 2.jpg,Tabby_Cat\r\nc.png,"tench, Tinca"\r\n'.encode("utf-8-sig"),
        "Label\tFile\ncafé\ta\ntabby cat\tb 2\ntench\tc\n".encode("utf-16"),
        "sep=;\nMy photos;;\n\nfile;label;\na.jpg;2;\n;;\nb 2.jpg;0,0;\nC:\\photos\\more\\c.png;1.0;\nTotal: 3;;",
        ",file,y\n0,a.jpg,2\n1,b 2.jpg,0\n2,c.png,1",
    ],
)
def test_label_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == dict(zip(PHOTOS, [2, 0, 1], strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a.jpg,café\nc.png,tabby catt",
            "line 2: 'tabby catt' is not one of the model's classes. Did you mean 'tabby cat'",
        ),
        ("a.jpg,café\nd.jpg,café", "line 2: 'd.jpg' is not in photos"),
        ("a.jpg,café\nc.png,", "line 2: '' is not one"),
        ("a.jpg,café\na.jpg,tench", "line 2: 'a.jpg' already has another label"),
        ("x,y\n1,2", "line 1: no column names the photos"),
    ],
)
def test_a_wrong_table_names_its_line(tmp_path, text, message):
    with pytest.raises(LoadError, match=f"l.csv, {message}"):
        read(tmp_path, text)


def test_a_folder_per_class():
    photos = [ROOT / name for name in ("tench/1.jpg", "Tabby cat/1.jpg", "other/1.jpg")]
    assert list(from_folders(photos, ROOT, CLASSES).values()) == [1, 0]
    assert list(from_folders(photos, ROOT, Classes({}, 3)).values()) == [2, 0, 1]


def ranked(rows, batch_norm=True, labelled=False):
    """Rows of (scaling, colour, deviation at the batch norm, mean log-likelihood)."""
    random = np.random.default_rng(0)
    measurements = [
        Measurement(
            RecipeOption(scaling, f"{scaling} {colour}", {}),
            np.stack([np.zeros((40, 4)), (deviation * random.uniform(0.9, 1.1, (40, 4))) ** 2], axis=1),
            likelihood + random.normal(0, 0.1, 40),
        )
        for scaling, colour, deviation, likelihood in rows
    ]
    order = rank(measurements, (np.zeros(4), np.ones(4)) if batch_norm else None, labelled)
    return order[0].candidate.name, [each.candidate.name for each in order if each.tied]


ROWS = [("large", "rgb", 200, -0.01), ("right", "bgr", 1.2, -2), ("right", "rgb", 1.3, -1)]


def test_the_batch_norm_picks_the_scale_and_likelihood_the_colours():
    assert ranked(ROWS) == ("right rgb", [])


def test_photos_that_cannot_tell_say_so():
    assert len(ranked([("right", "rgb", 1.2, -1), ("right", "bgr", 1.2, -1)])[1]) == 1
    assert ranked(ROWS, batch_norm=False)[1]  # confidence alone is no evidence for a scale
    assert ranked(ROWS, batch_norm=False, labelled=True) == ("large rgb", [])


@pytest.mark.parametrize(
    "before",
    [
        "# mine\ngpu: 0.5 # half",
        "# mine\nimage:\ngpu: 0.5 # half\n",
        "# mine\nimage: {scale: 0..255, size: [8, 8], std: 2}\ngpu: 0.5 # half\n",
        "# mine\r\nimage:\r\n    mean:\r\n      - 1\r\n      - 2\r\n    size: [8, 8]\r\n    scale: 0..255\r\ngpu: 0.5 # half\r\n",
    ],
)
def test_writing_a_recipe_keeps_the_rest_of_the_file(tmp_path, before):
    (path := tmp_path / "m.yaml").write_bytes(before.encode())
    write_recipe(path, {"scale": "-1..1", "color": "bgr"})
    after = path.read_bytes()
    image = merge_settings(read_settings(after, "m.yaml")).image.model_dump(exclude_none=True)
    assert image == {"scale": "-1..1", "color": "bgr"} | ({"size": (8, 8)} if "size" in before else {})
    assert b"# mine" in after and b"gpu: 0.5 # half" in after and (b"\r\n" in after) == ("\r\n" in before)
