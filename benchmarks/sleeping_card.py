"""As a model's `module`, this puts a simulated Tesla T4 in the place of its replica's engine."""

import threading
import time
from typing import Any

import numpy as np

from deployments.contract.manifest import Readout
from deployments.model import startup
from deployments.model.cores import CoreShare
from deployments.model.outputs.classes import read_classes

# Published times of a ResNet-50 on that card, by batch size.
SECONDS = {1: 0.007, 8: 0.023, 32: 0.077}

_SCORES = np.random.default_rng(0).dirichlet(np.ones(1000), max(SECONDS)).astype(np.float32)
_READOUT = Readout()


class Card:
    def __init__(self) -> None:
        self.share = CoreShare(1)
        self._turn = threading.Lock()

    def takes_pixels(self, signature: str) -> bool:
        return True

    def run(
        self, signature: str, inputs: dict[str, np.ndarray], pixels: bool = False
    ) -> dict[str, np.ndarray]:
        rows = len(next(iter(inputs.values())))
        with self._turn:
            time.sleep(np.interp(rows, list(SECONDS), list(SECONDS.values())))
        return {"output_0": _SCORES[:rows].copy()}


def postprocess(outputs: dict[str, np.ndarray]) -> dict[str, Any]:
    """What the server would do by itself. Without a hook, no replica imports the module."""
    return {"classes": read_classes(outputs["output_0"], _READOUT, 5)}


def take_over() -> None:
    startup._open_engine = lambda snapshot, device: (Card(), snapshot.choice)
