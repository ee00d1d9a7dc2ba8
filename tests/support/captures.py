"""Captures as plain files, written and read as the manual describes them."""

import hashlib
import json
from datetime import UTC, datetime, timedelta
from itertools import count

from deployments.captures.folder import CaptureFolder
from deployments.captures.index import Index

_SECONDS = count()


def id_of(image):
    return hashlib.sha256(image).hexdigest()[:32]


def _record(folder, image, days_ago=0, **fields):
    time = datetime.now(UTC) - timedelta(days_ago, 10**5 / 2 - (number := next(_SECONDS)) / 10)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{id_of(image)}.png").write_bytes(image)
    (folder / f"{id_of(image)}.{number}.json").write_text(json.dumps({"time": time.isoformat(), **fields}))
    return id_of(image)


def sight(tag_folder, image, answer="a", reasons=("unsure",), version=1, prediction=None, **more):
    served = {"version": version, "revision": "r", "digest": "d", "label": answer, "score": 0.5}
    fields = {"request_id": "q", "reasons": reasons, "served": served | {"prediction": prediction or {}}}
    is_labelled = (tag_folder / f"labelled/{id_of(image)}.png").exists()
    return _record(tag_folder / ("labelled" if is_labelled else "unlabelled"), image, **fields | more)


def label(tag_folder, image, text, by="review", **more):
    return _record(tag_folder / "labelled", image, by=by, label=text, **more)


def index_of(tag_folder):
    (index := Index(CaptureFolder(str(tag_folder.parent), tag_folder.name))).look()
    return index


def records(tag_folder, image=None):
    paths = tag_folder.glob(f"*/{id_of(image) if image else '[!.]*'}.*.json")
    return sorted((json.loads(path.read_text()) for path in paths), key=lambda each: each["time"])


def images(tag_folder, shelf="*"):
    return [path for path in tag_folder.glob(f"{shelf}/[!.]*") if path.suffix != ".json"]


def labels(tag_folder):
    """By id, review's newest label."""
    given = [(path.name[:32], json.loads(path.read_text())) for path in tag_folder.glob("*/[!.]*.json")]
    given.sort(key=lambda each: each[1]["time"])
    return {id: each["label"] for id, each in given if each.get("by") == "review"}
