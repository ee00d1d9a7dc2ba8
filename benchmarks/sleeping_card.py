"""An engine that stands in for a Tesla T4: it sleeps for as long as that card would take."""

import threading
import time
from pathlib import Path

import numpy as np

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Settings
from deployments.contract.signature import Tensors
from deployments.engines.base import Engine, Executor
from deployments.machine.devices import Device
from deployments.snapshots.snapshot import Candidate, Snapshot

# Published times of a ResNet-50 on that card, by batch size.
SECONDS = {1: 0.007, 8: 0.023, 32: 0.077}


class Card(Executor):
    """Gives the probes their answers, so that it passes the check, and all else the first probe's."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._probes = snapshot.probes()
        self._one_batch = threading.Lock()

    def takes_pixels(self, signature: str) -> bool:
        return True

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        ((name, fed),) = inputs.items()
        with self._one_batch:
            time.sleep(np.interp(len(fed), list(SECONDS), list(SECONDS.values())))
        for probe in () if pixels else self._probes:
            if np.array_equal(probe.inputs[name], fed):
                return probe.outputs
        return {key: np.repeat(row, len(fed), axis=0) for key, row in self._probes[0].outputs.items()}


class SleepingCard(Engine):
    name, title, process_bytes = "sleeping", "The simulated card", 0

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        return on_gpu

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        return Card(snapshot)


ENGINES = [SleepingCard()]
