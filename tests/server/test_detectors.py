"""A YOLO export's masks and landmarks reach the client, the console and `--draw`."""

import numpy as np
import pytest
from PIL import Image

from tests.support import yolo
from tests.support.console import pick, saved
from tests.support.images import encoded, opened
from tests.support.servers import tagserve

BOX = (160, 96, 416, 352)
PHOTO = yolo.scene(1024, 512, BOX, "ellipse")


def check_drawing(task, drawing):
    def colour(x, y):
        return np.array(
            drawing.convert("RGB").getpixel(tuple(drawing.width * each // 1024 for each in (x, y)))
        )

    if task == "segment":
        assert colour(288, 224)[1] > 80 and np.ptp(colour(175, 337)) < 9  # tinted, but not the box's corner
    else:
        assert colour(290, 224)[1] > 100 and colour(330, 224)[1] < 20  # a yellow point on red


def test_the_client_gets_them(zoo):
    (masked,), (posed,) = (zoo.client[task].predict(PHOTO).boxes for task in ("segment", "pose"))
    assert (masked.label, masked.x1, masked.y2) == (
        "berry",
        pytest.approx(160, abs=2),
        pytest.approx(352, abs=2),
    )
    assert np.mean(opened(masked.mask)) == pytest.approx(np.pi / 4, abs=0.05)
    np.testing.assert_allclose(posed.landmarks, [[288, 224], [416, 224]], atol=2)
    assert posed.landmark_scores == pytest.approx([0.8, 0.1])


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_predict_draws_them(zoo, tmp_path, task):
    PHOTO.save(tmp_path / "a.png")
    tagserve("predict", task, tmp_path / "a.png", "--draw", tmp_path / "drawn", "--url", zoo.url)
    check_drawing(task, Image.open(next((tmp_path / "drawn").rglob("*.jpg"))))


def test_the_console_draws_them(zoo, page):
    page.goto(zoo.url)
    for task in ("segment", "pose"):
        pick(page, task, photo=encoded(PHOTO))
        check_drawing(task, opened(saved(page, "Save: Your image")))
    assert not page.errors
