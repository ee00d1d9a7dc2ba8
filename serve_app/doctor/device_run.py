"""Runs one model as a replica would, and measures it. A card's memory limit needs a process of its own."""

import json
import math
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.request import Item
from deployments.contract.source import Source
from deployments.engines.compare import probe_difference, tolerance_for
from deployments.machine import memory
from deployments.machine.devices import Device
from deployments.machine.lifeline import python_command
from deployments.model import startup
from deployments.model.feed import Feed
from deployments.prepare.samples import sample_extra_inputs, sample_image
from deployments.snapshots.snapshot import Snapshot
from serve_app import offline

_TIMING_SECONDS = 2


@dataclass
class DeviceReport:
    problem: str | None = None
    """Why the model did not run, or not on the device that it was given."""
    engine: str = ""
    engine_reason: str = ""
    precision: str = ""
    agrees: bool | None = None
    """Whether it agrees with the reference engine on the CPU. None where the probes would prove nothing."""
    agreement: str = ""
    peak_mb: int | None = None
    resident_mb: int = 0
    rows_per_second: float | None = None


def run_on_device(source: Source, device: Device, max_batch: int | None = None) -> DeviceReport:
    rows = max_batch or source.settings.batch.max_size
    try:
        with offline.prepared(source) as snapshot:
            arguments = str(snapshot.folder), json.dumps(asdict(device)), str(rows)
            command, environment = python_command("serve_app.doctor.device_run", *arguments)
            ran = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    except LoadError as error:
        return DeviceReport(error.message)
    if ran.returncode:
        last = " ".join(ran.stderr.strip().splitlines()[-3:])
        return DeviceReport(f"Its process ended with status {ran.returncode}. {last}")
    return DeviceReport(**json.loads(ran.stdout.splitlines()[-1]))


def _measure(snapshot: Snapshot, device: Device, max_batch: int) -> DeviceReport:
    startup.take_device(snapshot, device)
    started, manifest = startup.start(snapshot, device, max_batch, math.inf), snapshot.manifest
    choice, executor, runner = started.choice, started.executor, started.runner
    report = DeviceReport(None, choice.engine, choice.reason, choice.precision)
    if manifest.why_unverifiable:
        report.agreement = f"can't be checked: {manifest.why_unverifiable}"
    elif choice.rechecking:
        report.agreement = f"keeps the top class on about {choice.rechecking.agreement:.1%} of photos"
    else:
        tolerance = tolerance_for(choice.precision, device.is_gpu)
        how = probe_difference(executor, snapshot, choice.precision, device.is_gpu)
        report.agrees, report.agreement = not how, how or f"agrees with the CPU within {tolerance:g}"
    if manifest.default.recipe:
        image = sample_image(0, *manifest.default.probe_size)
        item = Item(
            manifest.default_signature,
            image,
            1,
            True,
            1,
            0,
            extra_inputs=sample_extra_inputs(0, manifest.default),
        )
        if isinstance(feed := runner.decode(item), TagserveError):
            raise feed
        assert isinstance(feed, Feed)
        start, rows = time.perf_counter(), 0
        while time.perf_counter() - start < _TIMING_SECONDS:
            outcomes = runner.run([feed] * max_batch)
            if failed := next((each for each in outcomes if isinstance(each, TagserveError)), None):
                raise failed
            rows += max_batch
        report.rows_per_second = rows / (time.perf_counter() - start)
    if (peak := executor.peak_bytes()) is not None:
        report.peak_mb = peak // 2**20
    report.resident_mb = memory.in_use() // 2**20
    return report


if __name__ == "__main__":
    try:
        result = _measure(Snapshot(Path(sys.argv[1])), Device(**json.loads(sys.argv[2])), int(sys.argv[3]))
    except TagserveError as failure:
        result = DeviceReport(failure.message)
    print("\n" + json.dumps(asdict(result)))
