"""Measures what the settings that trade exactness for speed do on a user's own photos."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.request import Item, Prediction
from deployments.contract.source import Source
from deployments.engines.compare import difference
from deployments.prepare.samples import sample_others
from serve_app import offline
from serve_app.calibration.run import with_image_settings

_ROUNDS = 2
_CLOSE = 0.05


@dataclass(frozen=True)
class Shortcut:
    setting: str
    agreement: float | None
    """The part of the photos that get the exact path's answer. None where it has no effect here."""
    speedup: float | None


def measure_shortcuts(source: Source, recipe: dict[str, Any], photos: list[Path]) -> list[Shortcut]:
    variants = {
        "exact": (False, "full"),
        "image.fast_decode: true": (True, "full"),
        "precision: reduced": (False, "reduced"),
    }
    started = {}
    for name, (fast, precision) in variants.items():
        variant = with_image_settings(source, recipe | {"fast_decode": fast}, precision=precision)
        with offline.prepared(variant) as snapshot:
            loaded = offline.start_on_cpu(snapshot, variant)
            signature, others = (
                snapshot.manifest.default_signature,
                sample_others(0, snapshot.manifest.default),
            )
        if loaded.choice.precision == precision:
            started[name] = loaded.runner

    answers: dict[str, list[Prediction]] = {name: [] for name in started}
    seconds = dict.fromkeys(started, 0.0)
    for photo in photos:
        item = Item(signature, photo.read_bytes(), 1, raw=False, rows=1, size=0, others=others)
        for name, runner in started.items():  # in turns, so that noise hits all alike
            times = []
            for _ in range(_ROUNDS):
                start = time.perf_counter()
                answer = runner.answer(item)
                times.append(time.perf_counter() - start)
            seconds[name] += min(times)
            answers[name] += answer.predictions
    return [
        Shortcut(
            name,
            float(np.mean(list(map(_agree, answers[name], answers["exact"])))),
            seconds["exact"] / seconds[name],
        )
        if name in started
        else Shortcut(name, None, None)
        for name in list(variants)[1:]
    ]


def _agree(got: Prediction, exact: Prediction) -> bool:
    for key in ("classes", "boxes"):
        if key in exact:
            return [each.get("index") for each in got[key]] == [each.get("index") for each in exact[key]]
    if "outputs" in exact:
        return difference(got["outputs"], exact["outputs"], _CLOSE) is None
    return got == exact
