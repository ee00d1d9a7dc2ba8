"""Checks a card with the code that serves on it. Needs a process in which TensorFlow has not run."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deployments import hardware
from deployments.contract.errors import TagserveError
from deployments.contract.settings import ImageSettings, Settings
from deployments.model.devices import Device, claim_device
from deployments.model.engines import Engine
from deployments.model.engines.compare import REDUCED_TOLERANCE, difference
from deployments.model.libraries import tensorflow
from deployments.model.snapshot import Snapshot

_SHARE_BYTES = 3 * 2**30
_SIDE = 128
_ROWS = 32
# A card sums in another order than a CPU does.
_ACROSS_DEVICES_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def check_card(card: str) -> Iterator[Check]:
    total = hardware.card_memory(card) or _SHARE_BYTES
    device = claim_device(card, min(0.5, _SHARE_BYTES / total), total)
    yield Check(
        "visible", device.is_gpu, device.warning or f"TensorFlow sees it, with {total / 2**30:.1f} GiB"
    )
    if device.is_gpu:
        yield check_limit(device)
        yield from check_engines(device)


def check_limit(device: Device) -> Check:
    tf, limit = tensorflow(), device.memory_limit_mb or 0

    def fits(megabytes: int) -> bool:
        try:
            with tf.device("/GPU:0" if device.is_gpu else "/CPU:0"):
                float(tf.ones([megabytes, 2**18])[0, 0])
        except tf.errors.ResourceExhaustedError:
            return False
        return True

    half, more = fits(limit // 2), fits(limit + 64)
    outcome = (
        f"half of it {'fits' if half else 'does not fit'}, and more is {'allowed' if more else 'refused'}"
    )
    return Check("limit held", half and not more, f"with a limit of {limit} MB, {outcome}")


def check_engines(device: Device) -> Iterator[Check]:
    from deployments.model.engines.tensorflow_engine import TensorFlowEngine

    pixels = np.random.default_rng(0).integers(0, 256, (_ROWS, _SIDE, _SIDE, 3), np.uint8)
    with tempfile.TemporaryDirectory() as scratch:
        snapshot = _small_network(Path(scratch))

        def engine(device: Device, xla: bool = False, reduced: bool = False) -> Engine:
            return TensorFlowEngine(snapshot.tensorflow_folder, snapshot.manifest, device, xla, reduced)

        expected, cpu_rate = _race(engine(Device.cpu()), pixels)
        variants = {"same answers": (False, False), "xla": (True, False), "reduced precision": (False, True)}
        for name, (xla, reduced) in variants.items():
            try:
                got, rate = _race(engine(device, xla, reduced), pixels)
            except (TagserveError, MemoryError) as error:
                yield Check(name, False, str(error))
                continue
            how = difference(got, expected, REDUCED_TOLERANCE if reduced else _ACROSS_DEVICES_TOLERANCE)
            yield Check(name, how is None, how or f"agrees with the CPU, at {rate:.0f} images/s")
            if not (xla or reduced):
                yield Check(
                    "speed", rate > cpu_rate, f"{rate / cpu_rate:.1f} times the CPU's {cpu_rate:.0f} images/s"
                )


def _race(engine: Engine, pixels: np.ndarray) -> tuple[dict[str, np.ndarray], float]:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        outputs = engine.run("serving_default", {"image": pixels}, pixels=True)
        times.append(time.perf_counter() - start)
    return outputs, len(pixels) / min(times)


def _small_network(scratch: Path) -> Snapshot:
    import keras

    from deployments.model.prepare.build import build_snapshot

    keras.utils.set_random_seed(0)
    with tensorflow().device("/CPU:0"):
        image = x = keras.Input((_SIDE, _SIDE, 3), name="image")
        for filters in (32, 64, 128, 256):
            x = keras.layers.MaxPooling2D()(keras.layers.Conv2D(filters, 3, activation="relu")(x))
        scores = keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x))
        (scratch / "model").mkdir()
        keras.Model(image, scores).save(scratch / "model/model.keras")
    return build_snapshot(scratch, Settings(image=ImageSettings(scale="-1..1")), scratch / "snapshot")
