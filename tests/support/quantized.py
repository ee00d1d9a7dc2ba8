"""A small classifier at int8, already in the cache."""

from unittest.mock import patch

from deployments.engines import int8
from serve_app import offline
from tests.support import models
from tests.support.images import png
from tests.support.inprocess import snapshot_of


def write_quantized(folder, seed=0, photos=200, settings="", least_speedup=0):
    """Gives the Keras model and its source. It is too small to gain from int8, so no gain is asked of it."""
    model, own = models.classifier(seed), "precision: int8\ncalibration: photos\nengine: openvino"
    models.save(model, folder / "model.keras", f"image: {{scale: 0..1}}\n{own}\n{settings}")
    (folder / "photos").mkdir()
    for number in range(photos):
        (folder / f"photos/{number}.png").write_bytes(png(number))
    with patch.object(int8, "_LEAST_SPEEDUP", least_speedup):
        snapshot_of(source := offline.find_source(str(folder)))
    return model, source
