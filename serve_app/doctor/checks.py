"""Runs models on a device, and judges the reports."""

import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.options import ServerOptions
from deployments.contract.source import Source
from deployments.machine.cards import card_memory
from deployments.machine.devices import Device
from deployments.machine.lifeline import python_command
from deployments.placement.hardware import this_machine
from serve_app import offline
from serve_app.doctor.device_run import DeviceReport, run_on_device
from serve_app.doctor.visibility import Check
from serve_app.offline.planning import plan_folder

_SHARE_BYTES = 3 * 2**30
_VARIANTS = {"same answers": {}, "xla": {"engine": "xla"}, "reduced precision": {"precision": "reduced"}}


def check_small_network(card: str | None) -> Iterator[Check]:
    total = (card and card_memory(card)) or 2 * _SHARE_BYTES
    device = Device.gpu(card, min(0.5, _SHARE_BYTES / total), total) if card else Device.cpu()
    with tempfile.TemporaryDirectory() as scratch:
        command, environment = python_command("serve_app.doctor.checks", path := f"{scratch}/small.keras")
        subprocess.run(
            command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, check=True
        )
        source = offline.find_source(path)
        for name, changes in _VARIANTS.items():
            report = run_on_device(_with(source, changes), device)
            as_asked = all(getattr(report, key) == value for key, value in changes.items())
            check = judge(name, report, device)
            yield replace(check, passed=check.passed and as_asked)
            if (
                not changes
                and report.rows_per_second
                and (on_cpu := run_on_device(source, Device.cpu()).rows_per_second)
            ):
                gain = report.rows_per_second / on_cpu
                yield Check("speed", gain > 1, f"{gain:.1f} times the CPU's {on_cpu:.0f} images/s")


def check_models(location: str, cards: tuple[str, ...]) -> Iterator[Check]:
    """Checks each model on the first card that the plan gives it, within its share."""
    hardware = this_machine(ServerOptions(models=location), cards)
    if not (found := plan_folder(location, hardware)):
        raise LoadError(f"There is no model in {location}. Name a models folder, or one model.")
    for planned in found:
        source, placement = planned.source, planned.outcome
        if isinstance(placement, LoadError):
            yield Check(f"{source.tag} v{source.version}", False, placement.message)
            continue
        if source.settings.steps:
            continue
        device = Device.cpu()
        if placement.share:
            card = (placement.cards or cards)[0]
            device = Device.gpu(card, placement.share, card_memory(card) or hardware.card_bytes)
        for precision in [source.settings.precision] if source.settings.rechecks else ["full", "reduced"]:
            report = run_on_device(_with(source, {"precision": precision}), device, placement.batch)
            yield judge(f"{placement.name}, {precision}", report, device)


def judge(name: str, report: DeviceReport, device: Device) -> Check:
    if report.problem:
        return Check(name, False, report.problem)
    parts = [report.agreement]
    if report.peak_mb is not None:
        parts.append(f"peak memory {report.peak_mb} of its {device.memory_limit_mb} MB")
    parts.append(f"{report.resident_mb} MB of the machine's memory")
    if report.rows_per_second:
        parts.append(f"{report.rows_per_second:.0f} images/s")
    place = f"GPU {device.card}" if device.is_gpu else "the CPU"
    parts.append(f"{report.engine} at {report.precision} precision on {place} ({report.engine_reason})")
    return Check(name, report.agrees is not False, "; ".join(parts))


def _with(source: Source, changes: dict[str, Any]) -> Source:
    return replace(source, settings=source.settings.model_copy(update=changes))


def _write_small_network(path: Path) -> None:
    import keras

    keras.utils.set_random_seed(0)
    image = x = keras.Input((128, 128, 3), name="image")
    for filters in (32, 64, 128, 256):
        x = keras.layers.MaxPooling2D()(keras.layers.Conv2D(filters, 3, activation="relu")(x))
    keras.Model(image, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x))).save(path)


if __name__ == "__main__":
    import sys

    _write_small_network(Path(sys.argv[1]))
