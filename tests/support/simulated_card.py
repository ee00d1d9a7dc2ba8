"""A Tesla T4 that can fail us, as an engine for toy models. Processes share it through a folder.

CUDA gets 14.56 GiB of it. A process takes a context and its whole limit, as TensorFlow does. Its weights and
activations count against that limit. One kernel runs at a time, each new shape stalls, and it can be broken.
"""

import fcntl
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from deployments.engines.base import Engine, EngineBroken, Executor
from tests.support import toy

MB = 2**20
T4 = {"model": "Tesla T4", "memory": 15 * 2**30, "reserved": 448 * MB, "capability": (7, 5)}
CUDA_BYTES = T4["memory"] - T4["reserved"]
# Published times of a ResNet-50 on that card, by batch size, at 224x224.
SECONDS = {1: 0.007, 8: 0.023, 32: 0.077}

_CONTEXT_BYTES = 450 * MB
_ACTIVATION_BYTES_PER_VALUE = 120
_TUNING_SECONDS = 0.1
_MOST_AREA = 2  # larger images take no longer, to keep the tests short


class Cards:
    """The test's side of them."""

    def __init__(self, folder, cards=(T4,)):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.describe(cards)
        (folder / "events").touch()
        self.environment = {
            "SIMULATED_CARDS": str(folder),
            "TAGSERVE_PLUGINS": f"{toy.__name__},{__name__}",
            "PYTHONPATH": f"{Path(__file__).with_name('driver')}{os.pathsep}{toy.ENVIRONMENT['PYTHONPATH']}",
        }

    def describe(self, cards):
        """Sets what the driver says. A card's `used` is what another program holds."""
        described = [{"uuid": f"GPU-{at}{at}aa-bb"} | card for at, card in enumerate(cards)]
        (self.folder / "draft").write_text(json.dumps(described))
        (self.folder / "draft").replace(self.folder / "cards.json")

    def events(self, *kinds):
        """Of these kinds: opened, overcommitted, tuned, ran, out of memory."""
        lines = (self.folder / "events").read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if each["kind"] in kinds]

    def break_process(self, pid, recognisably):
        """Every call of that process fails from now on."""
        (self.folder / f"broken-{pid}-{recognisably}").touch()


class OnCard(Executor):
    tunes_each_shape = True

    def __init__(self, snapshot, device):
        self._folder, self._limit = Path(os.environ["SIMULATED_CARDS"]), device.memory_limit_mb * MB
        assert os.environ["CUDA_VISIBLE_DEVICES"] == device.card
        # The fake nodes of a cluster each have cards of their own.
        node = os.environ.get("RAY_CLOUD_INSTANCE_ID", "")
        self._card = f"{node}{device.card}"
        described = toy.read(snapshot.model_folder)
        self._model = toy.ToyModel(
            **described | {"number": described["number"] + described.get("card_error", 0)}
        )
        self._weights = self._peak = snapshot.manifest.weight_bytes
        self._tuned = set()
        self._reserve()

    def takes_pixels(self, signature):
        return True

    def peak_bytes(self):
        peak, self._peak = self._peak, self._weights
        return peak

    def run(self, signature, inputs, pixels=False):
        for mark in self._folder.glob(f"broken-{os.getpid()}-*"):
            raise (
                EngineBroken("illegal address")
                if mark.name.endswith("True")
                else RuntimeError("unknown error")
            )
        rows, height, width, _ = shape = inputs["image"].shape
        needed = self._weights + inputs["image"].size * _ACTIVATION_BYTES_PER_VALUE
        if needed > self._limit:
            self._tell("out of memory", shape=shape)
            raise MemoryError
        self._peak = max(self._peak, needed)
        seconds = np.interp(rows, list(SECONDS), list(SECONDS.values())) * min(
            _MOST_AREA, height * width / 224**2
        )
        with (self._folder / f"{self._card}.kernel").open("w") as kernel:
            fcntl.flock(kernel, fcntl.LOCK_EX)
            if shape not in self._tuned:
                self._tuned.add(shape)
                self._tell("tuned", shape=shape)
                time.sleep(_TUNING_SECONDS)
            done = time.perf_counter() + seconds
            outputs = self._model.run(signature, inputs, pixels)
            time.sleep(max(0, done - time.perf_counter()))
        self._tell("ran", shape=shape, seconds=seconds)
        return outputs

    def _reserve(self):
        """Each process holds a locked file named for its bytes, so that its end gives them back."""
        (folder := self._folder / f"{self._card}.memory").mkdir(exist_ok=True)
        self._held = (folder / f"{os.getpid()}-{_CONTEXT_BYTES + self._limit}").open("w")
        fcntl.flock(self._held, fcntl.LOCK_SH)
        taken = sum(int(path.name.split("-")[1]) for path in folder.iterdir() if _is_held(path))
        self._tell("opened" if taken <= CUDA_BYTES else "overcommitted", taken=taken)
        if taken > CUDA_BYTES or self._weights > self._limit:
            raise MemoryError

    def _tell(self, kind, **facts):
        with (self._folder / "events").open("a") as events:
            events.write(json.dumps({"kind": kind, "card": self._card, "pid": os.getpid(), **facts}) + "\n")


def _is_held(path):
    with path.open() as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


class SimulatedCard(Engine):
    name, title = "simulated", "The simulated card"
    process_bytes = card_process_bytes = 100 * MB

    def runs(self, manifest, settings, on_gpu):
        return manifest.reference_engine == "toy" and on_gpu

    def load(self, snapshot, device, candidate, folder):
        return OnCard(snapshot, device)


ENGINES = [SimulatedCard()]
