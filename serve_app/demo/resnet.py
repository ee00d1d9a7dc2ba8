"""ResNets in Keras, filled with the ImageNet weights that timm publishes on Hugging Face."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

RESNET_18 = "timm/resnet18.a1_in1k"
_CLASS_NAMES = "microsoft/resnet-50"

SETTINGS = """\
image:
  resize: crop
  filter: bicubic
  color: rgb
  scale: 0..1
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
output:
  labels: labels.txt
"""


def download_weights(repository: str = RESNET_18) -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(repository, "model.safetensors"))


def download_labels() -> list[str]:
    """Downloads ImageNet's class names, each cut to its first synonym."""
    config = json.loads(Path(hf_hub_download(_CLASS_NAMES, "config.json")).read_bytes())
    names = config["id2label"]
    return [names[str(index)].split(",")[0] for index in range(len(names))]


def build_resnet(weights: dict[str, np.ndarray]) -> Any:
    """Builds the network that `weights` describes: its keys tell the depth and the kind of block."""

    def convolve(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        kernel = weights[f"{conv}.weight"]
        filters, _, size, _ = kernel.shape
        # PyTorch pads both sides alike; Keras's "same" does not once it strides.
        if stride > 1 and size > 1:
            x = keras.layers.ZeroPadding2D(size // 2)(x)
        padding = "same" if stride == 1 else "valid"
        convolution = keras.layers.Conv2D(filters, size, stride, padding, use_bias=False)
        normalization = keras.layers.BatchNormalization(epsilon=1e-5)
        x = normalization(convolution(x))
        convolution.set_weights([kernel.transpose(2, 3, 1, 0)])
        parts = ("weight", "bias", "running_mean", "running_var")
        normalization.set_weights([weights[f"{norm}.{part}"] for part in parts])
        return x

    def block(x: Any, name: str, stride: int) -> Any:
        shortcut = x
        if f"{name}.downsample.0.weight" in weights:
            shortcut = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
        for number, step in enumerate(strides, 1):
            x = convolve(x, f"{name}.conv{number}", f"{name}.bn{number}", step)
            if number < len(strides):
                x = keras.layers.ReLU()(x)
        return keras.layers.ReLU()(keras.layers.Add()([x, shortcut]))

    image = keras.Input((224, 224, 3), name="image")
    x = keras.layers.ReLU()(convolve(image, "conv1", "bn1", 2))
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for stage in range(1, 5):
        index = 0
        while f"layer{stage}.{index}.conv1.weight" in weights:
            x = block(x, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1)
            index += 1
    head = keras.layers.Dense(len(weights["fc.bias"]), activation="softmax")
    scores = head(keras.layers.GlobalAveragePooling2D()(x))
    head.set_weights([weights["fc.weight"].T, weights["fc.bias"]])
    return keras.Model(image, scores)
