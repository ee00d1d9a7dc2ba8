"""A small classifier with a quick form, already in the cache."""

from unittest.mock import patch

from deployments.engines import timing
from serve_app import offline
from tests.support import models
from tests.support.images import png
from tests.support.inprocess import snapshot_of

SECONDS = {"int8": 0.01, "reduced": 0.5, "full": 0.4}


def write_quantized(folder, seed=0, photos=200, settings="precision: int8", seconds=SECONDS):
    """Gives the Keras model and its source. It is too small to gain from a quick form, so its times are told."""
    model, own = models.classifier(seed), "calibration: photos\nengine: openvino"
    models.save(model, folder / "model.keras", f"image: {{scale: 0..1}}\n{own}\n{settings}")
    write_photos(folder / "photos", photos)
    with patch.object(timing, "seconds_a_call", lambda executor, *_: seconds[executor._precision]):
        snapshot_of(source := offline.find_source(str(folder)))
    return model, source


def write_photos(folder, count):
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.png").write_bytes(png(number))
