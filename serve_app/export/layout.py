"""The names and tables of an export."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from deployments.captures.records import Capture
from deployments.contract.cells import csv_line

LABELS_CSV, LABELS_JSON, COCO = "labels.csv", "labels.json", "coco.json"
IMAGES = "images"

_LONGEST_NAME = 60  # of up to four bytes each


@dataclass(frozen=True)
class Exported:
    capture: Capture
    file: str
    size: tuple[int, int]
    label: str | None
    boxes: list[dict[str, Any]] | None


def class_folders(labels: Collection[str]) -> dict[str, str]:
    """Gives each label a folder of its own on any file system. A plain label is its own folder's name."""
    spellings = Counter(each.casefold() for each in (*labels, LABELS_CSV, LABELS_JSON, COCO, "__MACOSX"))

    def folder(label: str) -> str:
        safe = re.sub(r"^\W|[^\w ,.'()&+-]|[ .]$", "_", label[:_LONGEST_NAME])
        if safe == label and label and spellings[label.casefold()] == 1:
            return label
        return f"{safe.removeprefix('__')}~{hashlib.sha256(label.encode()).hexdigest()[:8]}"

    return {label: folder(label) for label in labels}


def labels_table(exported: list[Exported]) -> str:
    rows = [(each.file, label.label, label.by) for each in exported if (label := each.capture.label)]
    return "".join(map(csv_line, [("file", "label", "labelled_by"), *sorted(rows)]))


def coco(tag: str, exported: list[Exported]) -> dict[str, Any]:
    boxes = [(at, box) for at, each in enumerate(exported, 1) for box in each.boxes or ()]
    categories = {name: at for at, name in enumerate(sorted({_category(box) for _, box in boxes}), 1)}
    annotations = []
    for number, (image, box) in enumerate(boxes, 1):
        width, height = box["x2"] - box["x1"], box["y2"] - box["y1"]
        annotations.append(
            {
                "id": number,
                "image_id": image,
                "category_id": categories[_category(box)],
                "bbox": [box["x1"], box["y1"], width, height],
                "area": width * height,
                "iscrowd": 0,
                "segmentation": [],
                "attributes": {"source": "model"},
            }
            | ({"score": box["score"]} if "score" in box else {})
        )
    return {
        "info": {"description": f"Model-labelled by {tag}. No person has checked these boxes."},
        "licenses": [],
        "images": [
            {"id": at, "file_name": each.file, "width": each.size[0], "height": each.size[1]}
            for at, each in enumerate(exported, 1)
        ],
        "categories": [{"id": at, "name": name} for name, at in categories.items()],
        "annotations": annotations,
    }


def _category(box: dict[str, Any]) -> str:
    return str(box.get("label", "object"))
