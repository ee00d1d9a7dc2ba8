"""Reads a TF.js model's JSON and its weights."""

import json
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError, listing
from deployments.contract.signature import Tensors
from deployments.contract.text_file import decode_text
from deployments.prepare.formats.base import damaged

_TYPES = {name: np.dtype(name) for name in ("float32", "float16", "int32", "uint8", "uint16", "bool")}


def read_model(path: Path) -> tuple[dict[str, Any], Tensors]:
    try:
        model = json.loads(decode_text(path.read_bytes(), path.name))
        if not isinstance(model.get("modelTopology"), dict) or "weightsManifest" not in model:
            raise LoadError(
                f"{path.name} lacks its network or its list of weights. Save it from TF.js again."
            )
        return model, {
            name: array for group in model["weightsManifest"] for name, array in _weights(group, path)
        }
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, OSError) as error:
        raise damaged(path, error) from None


def _weights(group: dict[str, Any], path: Path) -> Iterator[tuple[str, np.ndarray]]:
    # Only by name, so that a manifest can't reach outside its folder.
    shards = [path.parent / PurePosixPath(each).name for each in dict.fromkeys(group["paths"])]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise LoadError(f"{path.name} keeps its weights in {listing(missing, 5)}. Put those files beside it.")
    data, start = b"".join(shard.read_bytes() for shard in shards), 0
    for weight in group["weights"]:
        packing = weight.get("quantization") or {}
        stored = _TYPES.get(packing.get("dtype", weight["dtype"]))
        if stored is None:
            message = f"{path.name} holds weights of the type {weight['dtype']}, which are not read."
            raise LoadError(f"{message} Serve the model that it was converted from.")
        count = math.prod(map(int, weight["shape"]))
        if start + count * stored.itemsize > len(data):
            raise LoadError(
                f"The weights in {listing(each.name for each in shards)} are cut short. Copy them again."
            )
        values = np.frombuffer(data, stored, count, start).reshape(weight["shape"])
        start += values.nbytes
        if "scale" in packing:
            values = values * float(packing["scale"]) + float(packing["min"])
        dtype = _TYPES[weight["dtype"]]
        yield weight["name"], np.asarray(np.rint(values) if dtype.kind == "i" else values, dtype)
