"""Measures what the settings that trade exactness for speed do on a user's own photos."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from deployments.contract.errors import LoadError
from deployments.contract.request import Item, Prediction
from deployments.contract.source import CALIBRATION, Source
from deployments.engines.calibration import LEAST_PHOTOS
from deployments.evaluation.agreement import agree
from deployments.machine.devices import Device
from deployments.machine.store import is_bucket, open_store
from deployments.prepare.samples import sample_extra_inputs
from deployments.sources.version_files import calibration_files
from serve_app import offline
from serve_app.calibration.run import with_image_settings

_ROUNDS = 2
_FAST = "precision: fast"


@dataclass(frozen=True)
class Shortcut:
    setting: str
    agreement: float | None
    """The part of the photos that get the exact path's answer. None where it has no effect here."""
    speedup: float | None
    rechecked: float | None = None
    reason: str | None = None
    """Why the setting has no effect, where more can be said."""


def measure_fast(source: Source, recipe: dict[str, Any], photos: list[Path]) -> Shortcut:
    """Measures `precision: fast` as a server would, with these photos as its `calibration`."""
    variant = with_image_settings(source, recipe, precision="fast", calibration=CALIBRATION)
    own = {name: file for name, file in source.files.items() if not name.startswith(CALIBRATION)}
    entries = [open_store(".").entry(str(photo.absolute())) for photo in photos]
    try:
        if len(photos) < LEAST_PHOTOS:
            raise LoadError(f"it takes {LEAST_PHOTOS} photos")
        if is_bucket(source.store):
            raise LoadError("it is measured only for a model on this machine")
        with offline.prepared(replace(variant, files=own | calibration_files(entries))) as snapshot:
            choice = snapshot.choice(Device.cpu())
    except LoadError as error:
        return Shortcut(_FAST, None, None, reason=error.message.rstrip("."))
    if figures := choice.rechecking:
        return Shortcut(_FAST, figures.agreement, figures.speedup, figures.rechecked)
    return Shortcut(_FAST, None, None, reason=choice.why_not_quick)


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
                sample_extra_inputs(0, snapshot.manifest.default),
            )
        if loaded.choice.precision == precision:
            started[name] = loaded.runner

    answers: dict[str, list[Prediction]] = {name: [] for name in started}
    seconds = dict.fromkeys(started, 0.0)
    for photo in photos:
        item = Item(signature, photo.read_bytes(), 1, raw=False, rows=1, size=0, extra_inputs=others)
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
            float(np.mean(list(map(agree, answers[name], answers["exact"])))),
            seconds["exact"] / seconds[name],
        )
        if name in started
        else Shortcut(name, None, None)
        for name in list(variants)[1:]
    ]
