"""All that differs between engines. A subclass may leave out the methods that have a body."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Manifest
from deployments.contract.settings import Precision, Settings
from deployments.contract.signature import Tensors
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line
from deployments.snapshots.snapshot import Candidate, Snapshot


class Unsuitable(Exception):
    """Why an engine is not worth trying on a model."""


class EngineBroken(Exception):
    """No call in this process will work again, as after a fatal CUDA error."""


def by_its_words(error: Exception) -> Exception:
    """One of our errors, for a library that has a single type for all of its own."""
    cause = re.sub(r"\S*/\S+", "", str(error))  # the names of its source files say nothing
    if re.search(r"bad_alloc|[Ff]ailed to allocate", cause):
        return MemoryError(first_line(error))
    is_callers = re.search(r"(?i)shape|dimension|index|indices|range|broadcast|failed to prepare", cause)
    return TagserveError(
        "bad_tensor" if is_callers else "model_error", f"The model failed: {first_line(error)}"
    )


class Executor(Protocol):
    """A model that an engine has loaded. Safe to call from several threads at once."""

    tunes_each_shape: bool = False
    """Its first call with a shape is slow, so it is given only a few batch sizes, each warmed beforehand."""

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        """Raises `TagserveError` when the model rejects the inputs, `MemoryError`, or `EngineBroken`."""

    def takes_pixels(self, signature: str) -> bool:
        """Whether the image input may be uint8 RGB pixels, which `run` then scales itself."""
        return False

    def peak_bytes(self) -> int | None:
        """The most that this process has held on its card, less its CUDA context."""
        return None

    def take_rechecked(self) -> int:
        """The rows that it has run again at full precision since it was last asked."""
        return 0

    def exercise(self, run: Callable[[int], None], max_rows: int) -> None:
        """Has `run` send a batch of some rows down each path that it computes by, to check or warm it."""
        # Twice, because XLA compiles a shape only when it comes again.
        for rows in 2 * batch_sizes(max_rows) if self.tunes_each_shape else range(1, min(2, max_rows) + 1):
            run(rows)


def batch_sizes(max_rows: int) -> list[int]:
    """For an executor that tunes each shape."""
    return [*(2**power for power in range((max_rows - 1).bit_length())), max_rows]


class Engine(Protocol):
    name: str
    """As the setting `engine` and `/models` spell it."""
    title: str
    """As sentences spell it."""
    process_bytes: int
    """The memory of a replica, less the model's weights."""
    falls_back: bool = True
    """Whether the reference engine may serve when the settings name this one and it fails."""

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        """Placement asks too, so this imports no library."""

    def claim(self, device: Device) -> str | None:
        """Holds this process to its share of a card, before any use of it; or says why it can't."""
        return None

    def build(
        self, snapshot: Snapshot, device: Device, precision: Precision, folder: Path
    ) -> list[Candidate]:
        """Writes what `load` needs to `folder`. Where the device lacks `precision`, it offers full."""
        return [Candidate(engine=self.name, title=self.title)]

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        """Raises `LoadError`, or any error of its library."""

    def quantize(
        self, snapshot: Snapshot, exact: Candidate, inputs: list[Tensors], folder: Path
    ) -> Candidate:
        """The default signature at int8, tuned on these inputs. It is written beside what `exact` needs."""
        raise Unsuitable(f"{self.title} serves this model, and only OpenVINO has int8")


class CoreUse:
    """For executors on a CPU."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._running = 0
        self._lock = threading.Lock()

    @contextmanager
    def computing(self, calls: int) -> Iterator[bool]:
        """Gives whether so little runs that each call should get every core. Else one each is faster."""
        with self._lock:
            self._running += calls
            quiet = 2 * self._running <= self.cores
        try:
            yield quiet
        finally:
            with self._lock:
                self._running -= calls
