"""What `config.json` and `preprocessor_config.json` state, as Transformers and timm read them."""

import re
from typing import Any

import numpy as np

from deployments.prepare.metadata.stated import Stated

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
# In older files `size` is one number, which these take for both sides and the others for the shorter.
_SQUARE = re.compile("(?i)deit|beit")
# From this size on, ConvNeXt's processor stretches and ignores its `crop_pct`.
_WARPED_FROM = 384
_LEVIT_FRACTION = 224 / 256


def stated_by(about: dict[str, Any]) -> Stated:
    if "pretrained_cfg" in about:
        return Stated(_timm(about["pretrained_cfg"]))
    if "image_mean" in about or "do_flip_channel_order" in about or "do_flip_channels" in about:
        return Stated(_numbers(about) | _resizing(about))
    if about.get("problem_type") == "regression":
        return Stated(output={"kind": "raw"})
    return Stated(activation="sigmoid" if about.get("problem_type") == "multi_label_classification" else None)


def _filter(stated: int | str) -> str:
    return {key: name for number, name in enumerate(_FILTERS) for key in (number, name)}[stated]


def _timm(about: dict[str, Any]) -> dict[str, Any]:
    numbers = {"scale": "0..1", "mean": about["mean"], "std": about["std"]}
    resize = {"center": "crop", "squash": "stretch-crop"}[about.get("crop_mode", "center")]
    crop = {"resize": resize, "crop_fraction": min(1, about["crop_pct"]), "crop_rounding": "nearest"}
    return (
        numbers | crop | {"size": tuple(about["input_size"][1:]), "filter": _filter(about["interpolation"])}
    )


def _numbers(about: dict[str, Any]) -> dict[str, Any]:
    factor = float(about.get("rescale_factor", 1 / 255)) if about.get("do_rescale", True) else 1
    flipped = about.get("do_flip_channel_order", about.get("do_flip_channels"))
    is_normalised = about.get("do_normalize", flipped is None)  # MobileViT's lists a mean that it never uses
    mean, std = (about["image_mean"], about["image_std"]) if is_normalised else ([0], [1])
    if about.get("include_top"):  # EfficientNet's divides once more
        std = np.multiply(std, about["image_std"]).tolist()
    offset = 1 if about.get("rescale_offset") else 0
    return {
        "scale": "0..255",
        "mean": [(each + offset) / factor for each in mean],
        "std": [each / factor for each in std],
    } | ({"color": "bgr"} if flipped else {})


def _resizing(about: dict[str, Any]) -> dict[str, Any]:
    def sides(value: Any) -> tuple[int, int]:
        named = value if isinstance(value, dict) else {"shortest_edge": value}
        height, width = (int(named.get(key) or named["shortest_edge"]) for key in ("height", "width"))
        return height, width

    size, fraction = about.get("size"), about.get("crop_pct")
    maker = str(about.get("image_processor_type") or about.get("feature_extractor_type"))
    found: dict[str, Any] = {} if about.get("resample") is None else {"filter": _filter(about["resample"])}
    if (
        not size
        or "longest_edge" in str(size)
        or not (about.get("do_resize", True) or about.get("do_center_crop"))
    ):
        return found
    found |= {"size": sides(size), "crop_rounding": "down"}
    if about.get("do_center_crop") and about.get("crop_size"):
        found["size"] = sides(about["crop_size"])
        is_square = "height" in size if isinstance(size, dict) else _SQUARE.match(maker)
        first = fraction or (_LEVIT_FRACTION if maker.startswith("Levit") and not is_square else 1)
        resize = "stretch-crop" if is_square and not fraction else "crop"
        return found | {"resize": resize, "crop_fraction": min(1, first * found["size"][0] / sides(size)[0])}
    if fraction and not (maker.startswith("ConvNext") and sides(size)[0] >= _WARPED_FROM):
        return found | {"resize": "crop", "crop_fraction": float(fraction)}
    return found
