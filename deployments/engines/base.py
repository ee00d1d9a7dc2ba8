"""The interfaces of engines and executors. A subclass may leave out the methods that have a body."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Protocol

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Manifest
from deployments.contract.settings import Precision, Settings
from deployments.contract.signature import Tensors
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line
from deployments.snapshots.snapshot import Candidate, Snapshot

INSTALL_CUDA = "Install the CUDA libraries with `pip install '.[gpu]'`, then run `tagserve doctor`."
NEEDS_INT8_EXTRA = "it needs the `int8` extra: pip install '.[int8]'"


class Unsuitable(Exception):
    """An engine is not worth trying on a model. The message says why."""


class EngineBroken(Exception):
    """The engine will fail every further call in this process, as after a fatal CUDA error."""


def by_its_words(error: Exception) -> Exception:
    """Turns an error into one of ours by its text, for a library that has only one type of error."""
    cause = re.sub(r"\S*/\S+", "", str(error))  # the names of its source files say nothing
    if re.search(r"bad_alloc|[Ff]ailed to allocate|smaller than requested bytes|out of memory", cause):
        return MemoryError(first_line(error))
    is_callers = re.search(r"(?i)shape|dimension|index|indices|range|broadcast|failed to prepare", cause)
    return TagserveError(
        "bad_tensor" if is_callers else "model_error", f"The model failed: {first_line(error)}"
    )


class Executor(Protocol):
    """A model that an engine has loaded. Safe to call from several threads at once."""

    tunes_each_shape: bool = False
    """Whether its first call with a shape is slow. If so, it gets only a few batch sizes, each warmed up."""

    def run(self, signature: str, inputs: Tensors, pixels: bool = False) -> Tensors:
        """Runs a signature. Raises `TagserveError` for rejected inputs, `MemoryError` or `EngineBroken`."""

    def takes_pixels(self, signature: str) -> bool:
        """Whether the image input may be uint8 RGB pixels, which `run` then scales itself."""
        return False

    def peak_bytes(self) -> int | None:
        """Returns the most of its card's memory that it has held since the last call, less its context."""
        return None

    def take_rechecked(self) -> int:
        """Returns the number of rows that were run again in a more exact form since the last call."""
        return 0

    def exercise(self, run: Callable[[int], None], max_rows: int) -> None:
        """Calls `run` with row counts that reach each of the executor's paths, to check or warm them."""
        # Twice, because XLA compiles a shape only when it comes again.
        for rows in 2 * batch_sizes(max_rows) if self.tunes_each_shape else range(1, min(2, max_rows) + 1):
            run(rows)


def batch_sizes(max_rows: int) -> list[int]:
    """Returns the batch sizes for an executor that tunes each shape: powers of two, and `max_rows`."""
    return [*(2**power for power in range((max_rows - 1).bit_length())), max_rows]


class Engine(Protocol):
    name: str
    """The name in the setting `engine` and in `/models`."""
    title: str
    """The name in messages."""
    process_bytes: int
    """The memory of a replica, less the model's weights."""
    card_process_bytes: int = 1000 * 2**20
    """The same for a replica on a card, which also loads CUDA's libraries."""
    falls_back: bool = True
    """Whether the reference engine may serve when the settings name this one and it fails."""

    def runs(self, manifest: Manifest, settings: Settings, on_gpu: bool) -> bool:
        """Returns whether the engine can run this model. Placement asks too, so it imports no library."""

    def why_no_card(self, manifest: Manifest) -> str | None:
        """Returns a note for a model whose reference engine this is, if it can't use a card."""
        return None

    def claim(self, device: Device) -> str | None:
        """Limits this process to its share of a card before any use of it, or returns why it can't."""
        return None

    def build(self, snapshot: Snapshot, device: Device, folder: Path) -> list[Candidate]:
        """Builds candidates at full precision in `folder`, the plainest first."""
        return [Candidate(engine=self.name, title=self.title)]

    def load(self, snapshot: Snapshot, device: Device, candidate: Candidate, folder: Path) -> Executor:
        """Loads a candidate from `folder`. Raises `LoadError`, or any error of the engine's library."""

    def lower(
        self,
        snapshot: Snapshot,
        device: Device,
        exact: Candidate,
        precision: Precision,
        folder: Path,
        photos: Callable[[], list[Tensors]] = list,
    ) -> Candidate:
        """Builds a quick form beside the files of `exact`, or raises `Unsuitable`. `photos` tune int8."""
        raise Unsuitable(f"{self.title} has none on this hardware")


def form_name(precision: Precision, on_gpu: bool) -> str:
    return {"full": "float32", "reduced": "float16" if on_gpu else "bfloat16", "int8": "int8"}[precision]


class CoreUse:
    """Counts the running calls on a CPU, to decide how many cores each gets."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._running = 0
        self._lock = threading.Lock()

    @contextmanager
    def computing(self, calls: int) -> Iterator[bool]:
        """Counts `calls` as running, and yields whether so few run that each should get every core."""
        with self._lock:
            self._running += calls
            quiet = 2 * self._running <= self.cores
        try:
            yield quiet
        finally:
            with self._lock:
                self._running -= calls


@cache
def core_use(cores: int) -> CoreUse:
    """Returns the count for this whole process, since a model's forms share its cores."""
    return CoreUse(cores)
