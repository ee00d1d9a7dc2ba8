"""The models that the benchmarks serve, built once into the cache: usage: NAME FOLDER"""

import os
import shutil
import subprocess
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from deployments.snapshots.cache import default_folder
from serve_app.bulk.files import find_files

LARGE = ("resnet18", "resnet50", "mobilenetv2")
NAMES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "digits": "Digits CNN",
}

_MOST_PHOTOS = 256


def folder_of(name: str) -> Path:
    folder = default_folder() / "benchmarks/models" / name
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
    found = (
        [Path(each.path) for each in find_files([folder])]
        if folder
        else [Path(str(files("serve_app.demo") / "cat.jpg"))]
    )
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
    import keras

    from serve_app.demo import resnet

    weights = resnet.download_weights("timm/mobilenetv2_100.ra_in1k")

    def convolve(x: Any, conv: str, norm: str, stride: int = 1, relu: bool = True) -> Any:
        kernel, layers = weights[f"{conv}.weight"], keras.layers
        filters, channels, size, _ = kernel.shape
        x, padding = (layers.ZeroPadding2D(1)(x), "valid") if stride > 1 else (x, "same")
        kind = layers.DepthwiseConv2D if channels == 1 else partial(layers.Conv2D, filters)
        convolution, normalization = (
            kind(size, stride, padding, use_bias=False),
            layers.BatchNormalization(epsilon=1e-5),
        )
        x = normalization(convolution(x))
        convolution.set_weights([kernel.transpose((2, 3, 0, 1) if channels == 1 else (2, 3, 1, 0))])
        normalization.set_weights(
            [weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")]
        )
        return layers.ReLU(6)(x) if relu else x

    x = convolve(image := keras.Input((224, 224, 3), name="image"), "conv_stem", "bn1", 2)
    x = convolve(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    x = convolve(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", relu=False)
    for stage, (blocks, stride) in enumerate([(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)], 1):
        for index in range(blocks):
            name = f"blocks.{stage}.{index}"
            y = convolve(x, f"{name}.conv_pw", f"{name}.bn1")
            y = convolve(y, f"{name}.conv_dw", f"{name}.bn2", 1 if index else stride)
            y = convolve(y, f"{name}.conv_pwl", f"{name}.bn3", relu=False)
            x = x + y if index else y
    head = keras.layers.Dense(1000, activation="softmax")
    scores = head(keras.layers.GlobalAveragePooling2D()(convolve(x, "conv_head", "bn2")))
    head.set_weights([weights["classifier.weight"].T, weights["classifier.bias"]])
    keras.Model(image, scores).save(folder / "model.keras")
    (folder / "labels.txt").write_text("\n".join(resnet.download_labels()), "utf-8")
    (folder / "model.yaml").write_text(resnet.SETTINGS)


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    wanted, into = sys.argv[1], Path(sys.argv[2])
    if wanted.startswith("resnet"):
        _write_resnet(into, f"timm/{wanted}.a1_in1k")
    else:
        {"digits": _write_digits, "mobilenetv2": _write_mobilenet}[wanted](into)
