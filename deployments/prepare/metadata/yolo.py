"""What Ultralytics and YOLOv5 write into their exports."""

import re
from typing import Any, get_args

import numpy as np

from deployments.contract.settings import Task
from deployments.contract.signature import Signature
from deployments.prepare.metadata.stated import Stated

FILTER, PAD_COLOR = "opencv-bilinear", "#727272"
"""How YOLO letterboxes a picture."""


def stated_by(about: dict[str, Any], signature: Signature) -> Stated:
    names = about["names"]
    names = (
        [str(names[key]) for key in sorted(names, key=int)]
        if isinstance(names, dict)
        else list(map(str, names))
    )
    task = about.get("task")
    has_table = any(len(each.shape or ()) == 3 for each in signature.outputs.values())
    # YOLOv5 states no task, and only its detectors take pixels in this way.
    if "stride" not in about or not (task or has_table):
        return Stated(names=names)
    image: dict[str, Any] = {"scale": "0..1"}
    if "imgsz" in about:
        image["size"] = tuple(np.broadcast_to(about["imgsz"], 2).astype(int).tolist())
    if task == "classify":
        return Stated(
            image | {"resize": "crop", "crop_rounding": "nearest", "filter": "bilinear"},
            {"kind": "classes"},
            names=names,
        )
    image["resize"] = "pad"
    if task and task not in get_args(Task):  # such as depth, whose kind its outputs show
        return Stated(image, names=names)
    output = {"kind": "boxes", "task": task}
    if task == "pose" and int(about.get("kpt_shape", [0, 3])[1]) == 2:
        output["landmark_format"] = "xyxy"
    if re.search("(?i)rt-?detr", str(about.get("head") or about.get("description"))):
        image, output = image | {"resize": "stretch", "filter": FILTER}, output | {"box_format": "cxcywh"}
    return Stated(image, output, names=names, is_yolo=True)
