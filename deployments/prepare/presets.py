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

# Layer names that only one family has. The first match wins, so the more specific come first.
_MARKS = {
    "teachable_machine": ("dense_Dense1", "dense_Dense2"),
    "resnet_v2": ("conv2_block1_preact_bn",),
    "densenet": ("conv2_block1_concat",),
    "resnet": ("conv1_conv", "conv2_block1_3_conv"),
    "xception": ("block2_sepconv1",),
    "vgg": ("block1_conv1", "block1_conv2", "block3_conv3"),
    "inception_resnet_v2": ("block35_1_conv",),
    "inception_v3": ("mixed0", "mixed3"),
    "mobilenet_v2": ("expanded_conv_depthwise", "block_1_expand"),
    "mobilenet": ("conv_dw_1", "conv_pw_1"),
    "nasnet": ("stem_conv1", "stem_bn1"),
}


def preset(name: str) -> dict[str, Any]:
    """Returns a preset's `image` settings. `MobileNetV2`, `mobilenet-v2` and `mobilenet_v2` are one name."""
    by_letters = {_letters(key): values for key, values in PRESETS.items()}
    if _letters(name) not in by_letters:
        advice = suggestion(name.lower(), PRESETS) or f" Known: {listing(PRESETS, 40)}."
        raise LoadError(f"image.preset: there is no preset {name!r}.{advice}")
    return by_letters[_letters(name)]


def recognise(node_names: Iterable[str]) -> str | None:
    """Returns the preset of the family whose layers these nodes belong to."""
    scopes = {scope for name in node_names for scope in name.split("/")}
    scopes |= {re.sub(r"_\d+$", "", scope) for scope in scopes}  # tracing numbers some scopes
    return next((name for name, marks in _MARKS.items() if scopes.issuperset(marks)), None)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
