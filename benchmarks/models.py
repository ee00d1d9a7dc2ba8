"""The models that the benchmarks serve, built once into the cache: usage: NAME FOLDER"""

import os
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

from deployments.snapshots.cache import default_folder
from serve_app.bulk.photos import find_photos

LARGE = ("resnet18", "resnet50", "mobilenetv2")
NAMES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "digits": "Digits CNN",
}

_MOST_PHOTOS = 256


def folder_of(name: str) -> Path:
    folder = default_folder() / "benchmarks" / name
    if not folder.exists():
        draft = folder.with_suffix(".partial")
        draft.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", __spec__.name, name, draft], check=True)
        draft.rename(folder)
    return folder


def copy(name: str, target: Path, more_settings: str = "") -> Path:
    shutil.copytree(folder_of(name), target)
    with (target / "model.yaml").open("a") as settings:
        settings.write(more_settings + "\n")
    return target


def photos_for(name: str, folder: str | None) -> list[Path]:
    if name == "digits":
        return sorted((folder_of(name) / "drawn").iterdir())
    found = list(find_photos([folder])) if folder else [Path(str(files("serve_app.demo") / "cat.jpg"))]
    return found[:_MOST_PHOTOS]


def _write_digits(folder: Path) -> None:
    from serve_app.demo import build, digits

    build.write_digits(folder)
    (folder / "drawn").mkdir(exist_ok=True)
    random = np.random.default_rng(2)
    for number in range(50):
        digits.draw_digit(number % 10, random).save(folder / f"drawn/{number}.png")


def _write_resnet(folder: Path, repository: str) -> None:
    from serve_app.demo import resnet

    resnet.build_resnet(resnet.download_weights(repository)).save(folder / "model.keras")
    (folder / "labels.txt").write_text("\n".join(resnet.download_labels()), "utf-8")
    (folder / "model.yaml").write_text(resnet.SETTINGS)


def _write_mobilenet(folder: Path) -> None:
    """Random weights cost the same. Batch norms that are fitted to them make answers differ by photo."""
    import keras
    from PIL import Image

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(weights=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    photo = Image.open(photos_for("", None)[0])
    turned = [np.asarray(photo.rotate(angle).resize((224, 224)), np.float32) for angle in range(0, 360, 45)]
    model(np.stack(turned) / 127.5 - 1, training=True)
    model.save(folder / "model.keras")
    (folder / "model.yaml").write_text("image: {scale: -1..1, resize: stretch, filter: bilinear}\n")


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    wanted, into = sys.argv[1], Path(sys.argv[2])
    if wanted.startswith("resnet"):
        _write_resnet(into, f"timm/{wanted}.a1_in1k")
    else:
        {"digits": _write_digits, "mobilenetv2": _write_mobilenet}[wanted](into)
