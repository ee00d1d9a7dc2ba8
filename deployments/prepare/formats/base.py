"""The interface of a model format. A subclass may leave out whatever has a default."""

import filecmp
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

import numpy as np

from deployments.contract.errors import LoadError, listing
from deployments.contract.manifest import Manifest
from deployments.contract.settings import Activation, Settings
from deployments.contract.signature import Signature, Tensors
from deployments.machine.libraries import first_line
from deployments.snapshots.snapshot import Probe

HEAD_BYTES = 4096

LastOp = Literal["softmax", "sigmoid", "tanh", "relu"]
Fetch = Callable[[Tensors], np.ndarray]
"""A function that computes an inner tensor from a signature's inputs."""

_TRAINING_SWITCH = re.compile(r"train|phase", re.IGNORECASE)
_KEEP_PROBABILITY = re.compile(r"keep_?prob|dropout_?keep", re.IGNORECASE)


class Incomplete(LoadError):
    """These files are only part of a model. Another format may find a whole one beside them."""


@dataclass(frozen=True)
class BatchNorm:
    """A batch norm's mean and variance from training, and a function that computes its input."""

    mean: np.ndarray
    variance: np.ndarray
    input_for: Fetch


class ModelFacts:
    """What a format can tell of one signature. The defaults mean that it can't tell."""

    has_state = False
    is_quantized = False
    detected_classes: int | None = None
    """The number of classes of TFLite's detection operator, which gives its first real class as 0."""
    decodes_images = False
    decodes_base64 = False
    decodes_ctc = False
    parses_examples = False
    works_on_images = False
    ranks_results = False
    result_size_varies = False
    """Whether what is in an image can decide an output's shape, which probes may never show."""
    layer_names: Collection[str] = ()
    depth = 0
    """How many layers with weights it has."""

    def is_sequence_length(self, name: str) -> bool:
        return False

    def last_op(self, output: str) -> LastOp | None:
        return None

    def head_ops(self, output: str) -> set[str]:
        """Returns the kinds of operation that make an output from the last layers with weights."""
        return set()

    def first_arithmetic(self, name: str) -> list[Fetch]:
        """Returns a `Fetch` for each step of the arithmetic on an input before the first layer."""
        return []

    def plain_first_layer(self, name: str) -> Fetch | None:
        """Returns a `Fetch` for a first layer that may have a rescaling folded in, and no batch norm."""
        return None

    def first_batch_norm(self, name: str) -> BatchNorm | None:
        return None

    def ctc_scores(self, inputs: Tensors) -> np.ndarray | None:
        """Returns the scores that the model's own CTC decoder reads, as [time, rows, classes]."""
        return None


class OpenModel(Protocol):
    """A snapshot's model files, in their reference engine on the CPU."""

    signatures: dict[str, Signature]

    def run(self, signature: Signature, inputs: Tensors) -> Tensors:
        """Runs a signature. Raises `TagserveError` when the model rejects the inputs."""

    def facts(self, signature: Signature) -> ModelFacts:
        return ModelFacts()

    def optimize(self, manifest: Manifest, probes: list[Probe]) -> None:
        """Adds files that give the probes' answers with less work on any device, if the format can."""
        return

    def warmup_requests(self, manifest: Manifest) -> Iterable[tuple[str, Tensors]]:
        """Returns the signature and inputs of each warm-up request that comes with the model."""
        return ()


@dataclass
class Converted:
    format: str
    saved_by: str | None
    fixed: dict[str, Any] = field(default_factory=dict)
    """The inputs that were turned into constants, with their values."""
    companions: dict[str, bytes] = field(default_factory=dict)
    """Labels and the like that were inside the model's files, by file name."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What its exporter wrote inside the model's file, to be read as a `metadata.json` beside it would be."""
    recipe: dict[str, Any] = field(default_factory=dict)
    """The `image` settings that the model's file states."""
    activation: Activation | None = None
    """The activation that its saved loss applies to its outputs, which are then logits."""
    applied: tuple[str, ...] = ()
    """Which of the settings `graph.inputs`, `graph.outputs`, `lambdas` and `trust_code` were heeded."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The signatures that can't be served, each with the reason and the cure."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FolderLayout:
    """The files of a format whose model is a whole folder."""

    main_file: str
    folders: tuple[str, ...]
    """The model's subfolders, of which the first holds the weights."""


class ModelFormat(Protocol):
    name: str
    reference_engine: str
    layout: FolderLayout | None = None
    parts: str | None = None
    """A pattern for the names of files that the recognised one may keep its weights in."""

    def recognises(self, head: bytes) -> bool:
        """Recognises a file by its first bytes. The Supervisor asks too, so this imports no library."""

    def convert(
        self, files: list[Path], settings: Settings, module: ModuleType | None, out: Path
    ) -> Converted:
        """Writes a snapshot's model files to `out`. The `files` that it recognised are a private copy."""

    def open(self, folder: Path) -> OpenModel:
        """Opens what `convert` wrote."""


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def only(paths: list[Path]) -> Path:
    """Returns the only file, or raises if there are several. Copies of one file count as one."""
    if not all(filecmp.cmp(paths[0], other, shallow=False) for other in paths[1:]):
        raise several(path.name for path in paths)
    return paths[0]


def several(names: Iterable[object]) -> LoadError:
    return LoadError(f"There are several models here: {listing(names)}. Give each its own folder.")


def damaged(path: Path, error: Exception) -> LoadError:
    return LoadError(f"{path.name} is damaged or cut short ({first_line(error, 200)[:-1]}). Copy it again.")


def value_for_inference(name: str, dtype: str) -> bool | float | None:
    """Returns the serving value of an input that only matters in training, or None for other inputs."""
    if _TRAINING_SWITCH.search(name) and (dtype == "bool" or "learning_phase" in name):
        return False
    return 1.0 if _KEEP_PROBABILITY.search(name) and dtype.startswith("float") else None
