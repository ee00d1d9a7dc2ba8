"""Files beside a model that no setting names, but that say something of it."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deployments.contract.findings import Hints
from deployments.contract.settings import Activation
from deployments.prepare.presets import preset

FOLDER = "extra/beside"
"""The companions' folder, in a private copy and in a snapshot."""

LABEL_FILES = ("labels.txt", "labels.json")
"""The label files that, in a model's folder, count as named in its settings."""

_LABELS = re.compile(
    r"(?i)(.*[-_. ])?(labels?|label_?map|classes|class_?(names?|indices|index|list)|categories|names|synsets?"
    r"|vocab(ulary)?|alphabet|charset|characters)([-_].*)?\.(txt|json|pbtxt|csv)|.*\.names"
)
# Teachable Machine's and Hugging Face's files, which may or may not hold labels or preprocessing.
_DESCRIPTIONS = ("metadata.json", "config.json", "preprocessor_config.json")
_PICTURE = re.compile(r"(?i).*\.(jpe?g|png|bmp|webp)")
_MOST_OF_A_KIND = 8


def choose_companions(names: Iterable[str], labels: bool = True, pictures: bool = True) -> list[str]:
    names = sorted(names)
    kinds = [pattern for pattern, wanted in ((_LABELS, labels), (_PICTURE, pictures)) if wanted]
    chosen = [name for pattern in kinds for name in list(filter(pattern.fullmatch, names))[:_MOST_OF_A_KIND]]
    return chosen + [name for name in names if name in _DESCRIPTIONS]


@dataclass
class Companions:
    labels: list[Path] = field(default_factory=list)
    pictures: list[Path] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)
    """The `image` settings that the model's author states."""
    activation: Activation | None = None
    """The activation that its saved loss applies to its outputs."""
    hints: Hints = field(default_factory=Hints)

    @classmethod
    def read(cls, snapshot_folder: Path) -> "Companions":
        found = cls()
        for path in sorted((snapshot_folder / FOLDER).glob("*")):
            if _PICTURE.fullmatch(path.name):
                found.pictures.append(path)
            elif path.name not in _DESCRIPTIONS:
                found.labels.append(path)
            else:
                with suppress(
                    ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError
                ):  # then the file is some other tool's
                    about = json.loads(path.read_bytes())
                    found.labels += [path] if about.keys() & {"labels", "id2label"} else []
                    found.recipe |= _stated_recipe(about)
        return found


def _stated_recipe(about: dict[str, Any]) -> dict[str, Any]:
    if "tmVersion" in about:
        return preset("teachable_machine")
    if "image_mean" not in about:
        return {}
    factor = float(about.get("rescale_factor", 1 / 255)) if about.get("do_rescale", True) else 1
    mean, std = (
        about[f"image_{key}"] if about.get("do_normalize", True) else [plain]
        for key, plain in (("mean", 0), ("std", 1))
    )
    offset = 1 if about.get("rescale_offset") else 0
    recipe: dict[str, Any] = {
        "scale": "0..255",
        "mean": [(each + offset) / factor for each in mean],
        "std": [each / factor for each in std],
    }
    return recipe | _stated_size(about)


def _stated_size(about: dict[str, Any]) -> dict[str, Any]:
    def sides(value: Any) -> tuple[int, int]:
        named = value if isinstance(value, dict) else {"shortest_edge": value}
        height, width = (int(named.get(key) or named["shortest_edge"]) for key in ("height", "width"))
        return height, width

    size = about.get("size")
    if not size or "longest_edge" in str(size):
        return {}
    if about.get("do_center_crop") and about.get("crop_size"):
        fraction = min(1, sides(about["crop_size"])[0] / sides(size)[0])
        return {"size": sides(about["crop_size"]), "resize": "crop", "crop_fraction": fraction}
    crop = {"resize": "crop", "crop_fraction": float(about["crop_pct"])} if about.get("crop_pct") else {}
    return {"size": sides(size)} | crop
