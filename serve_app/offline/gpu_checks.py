"""Checks a card with the code that serves on it. Needs a process in which TensorFlow has not run."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.settings import ImageSettings, Precision, Settings
from deployments.engines import find_engine
from deployments.engines.base import Executor
from deployments.engines.compare import difference, tolerance_for
from deployments.machine import hardware
from deployments.machine.devices import Device
from deployments.machine.libraries import tensorflow
from deployments.snapshots.snapshot import Candidate, Snapshot

_SHARE_BYTES = 3 * 2**30
_SIDE = 128
_ROWS = 32
_VARIANTS: dict[str, tuple[str, Precision]] = {
    "same answers": ("tensorflow", "full"),
    "xla": ("xla", "full"),
    "reduced precision": ("tensorflow", "reduced"),
}


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def check_card(card: str) -> Iterator[Check]:
    total = hardware.card_memory(card) or _SHARE_BYTES
    (device := Device.gpu(card, min(0.5, _SHARE_BYTES / total), total)).hide_other_cards()
    problem = find_engine("tensorflow").claim(device)
    yield Check("visible", not problem, problem or f"TensorFlow sees it, with {total / 2**30:.1f} GiB")
    if not problem:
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
    pixels = np.random.default_rng(0).integers(0, 256, (_ROWS, _SIDE, _SIDE, 3), np.uint8)
    with tempfile.TemporaryDirectory() as scratch:
        snapshot = _small_network(Path(scratch))

        def load(device: Device, engine: str, precision: Precision) -> Executor:
            candidate = Candidate(engine=engine, precision=precision)
            return find_engine(engine).load(snapshot, device, candidate, Path(scratch))

        expected, cpu_rate = _race(load(Device.cpu(), *_VARIANTS["same answers"]), pixels)
        for name, (engine, precision) in _VARIANTS.items():
            try:
                got, rate = _race(load(device, engine, precision), pixels)
            except (TagserveError, MemoryError) as error:
                yield Check(name, False, str(error))
                continue
            how = difference(got, expected, tolerance_for(precision, on_gpu=True))
            yield Check(name, how is None, how or f"agrees with the CPU, at {rate:.0f} images/s")
            if name == "same answers":
                yield Check(
                    "speed", rate > cpu_rate, f"{rate / cpu_rate:.1f} times the CPU's {cpu_rate:.0f} images/s"
                )


def _race(executor: Executor, pixels: np.ndarray) -> tuple[dict[str, np.ndarray], float]:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        outputs = executor.run("serving_default", {"image": pixels}, pixels=True)
        times.append(time.perf_counter() - start)
    return outputs, len(pixels) / min(times)


def _small_network(scratch: Path) -> Snapshot:
    import keras

    from deployments.prepare.build import build_snapshot

    keras.utils.set_random_seed(0)
    with tensorflow().device("/CPU:0"):
        image = x = keras.Input((_SIDE, _SIDE, 3), name="image")
        for filters in (32, 64, 128, 256):
            x = keras.layers.MaxPooling2D()(keras.layers.Conv2D(filters, 3, activation="relu")(x))
        scores = keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x))
        (scratch / "model").mkdir()
        keras.Model(image, scores).save(scratch / "model/model.keras")
    return build_snapshot(scratch, Settings(image=ImageSettings(scale="-1..1")), scratch / "snapshot")
