"""The preprocessing that well-known families of models were trained with."""

import re
from collections.abc import Iterable
from typing import Any

from deployments.contract.errors import LoadError, listing, suggestion

# The four conventions behind keras.applications. Means are in the model's own channel order.
CONVENTIONS: dict[str, dict[str, Any]] = {
    "caffe": {"color": "bgr", "scale": "0..255", "mean": (103.939, 116.779, 123.68)},
    "tf": {"scale": "-1..1"},
    "torch": {"scale": "0..1", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "builtin": {"scale": "0..255"},
}
_FAMILIES = {
    "caffe": "vgg vgg16 vgg19 resnet resnet50 resnet101 resnet152",
    "tf": "resnet_v2 resnet50_v2 resnet101_v2 resnet152_v2 xception inception_v3 "
    "inception_resnet_v2 mobilenet mobilenet_v2 nasnet",
    "torch": "densenet imagenet",
    "builtin": "efficientnet efficientnet_v2 mobilenet_v3 convnext regnet resnet_rs",
}
PRESETS = {
    **CONVENTIONS,
    **{name: CONVENTIONS[key] for key, names in _FAMILIES.items() for name in names.split()},
    "teachable_machine": {"scale": "-1..1", "resize": "crop", "filter": "lanczos"},
}


def preset(name: str) -> dict[str, Any]:
    """Returns a preset's `image` settings. `MobileNetV2`, `mobilenet-v2` and `mobilenet_v2` are one name."""
    by_letters = {_letters(key): values for key, values in PRESETS.items()}
    if _letters(name) not in by_letters:
        advice = suggestion(name.lower(), PRESETS) or f" Known: {listing(PRESETS, 40)}."
        raise LoadError(f"image.preset: there is no preset {name!r}.{advice}")
    return by_letters[_letters(name)]


def is_from_teachable_machine(layer_names: Iterable[str]) -> bool:
    """Whether TensorFlow.js named the dense layers but not the convolutions, which were trained elsewhere."""
    names = " ".join(layer_names)
    return bool(re.search(r"\bdense_Dense\d", names)) and not re.search(r"\bconv2d_Conv2D\d", names)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
