"""A prepared model on disk: written once, then only read."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Manifest, Peak
from deployments.contract.npz import read_npz, write_npz
from deployments.contract.settings import Precision, Settings
from deployments.contract.signature import Frozen, Tensors
from deployments.machine import switches
from deployments.machine.devices import Device

_SEAL = "checksums.json"


class Candidate(Frozen):
    """One way to run a snapshot."""

    engine: str
    title: str = ""
    precision: Precision = "full"
    options: dict[str, Any] = {}
    """Options that only the candidate's engine reads."""


class Rechecking(Frozen):
    """The forms that a row may go through, and how they did on the test photos."""

    forms: tuple[Candidate, ...]
    """The quickest first, and float32 last."""
    margins: tuple[float, ...]
    """For each quick form, the gap between a row's best two log scores below which the next form runs it."""
    agreement: float
    """An estimate of the part of such photos whose top class is float32's."""
    rechecked: float
    speedup: float
    """How many times faster than float32 the engine alone is, rechecks included."""
    photos: int
    views: int


class Choice(Candidate):
    """The candidate that serves on one kind of device. `engine` is empty if none may."""

    reason: str
    why_not_quick: str | None = None
    """Why float32 serves, though the settings ask for a quick form."""
    rechecking: Rechecking | None = None
    bytes_per_element: float = 0
    """The machine's memory that the engine takes for each element of an input of open size."""
    peak: Peak | None = None
    expires: float = math.inf
    """The time after which it is made again, because noise may have decided it."""

    @property
    def warning(self) -> str | None:
        return self.why_not_quick and f"float32 serves, despite `precision`: {self.why_not_quick}."


@dataclass(frozen=True)
class Probe:
    """Made-up inputs, with what the reference engine answers on the CPU at full precision."""

    signature: str
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Snapshot:
    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def model_folder(self) -> Path:
        """The folder of the files that the model's format wrote."""
        return self.folder / "model"

    def engine_folder(self, device: Device) -> Path:
        """Returns the folder that holds the choice for this kind of device, and what its engine built."""
        off = [name for name in switches.OF_ENGINES if not switches.is_on(name)]
        return self.folder / "engines" / "-".join([device.kind, *off])

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate_json((self.folder / "manifest.json").read_bytes())

    @cached_property
    def settings(self) -> Settings:
        return Settings.model_validate_json((self.folder / "settings.json").read_bytes())

    def choice(self, device: Device) -> Choice:
        if self.manifest.steps:
            return Choice(engine="pipeline", reason="each of its models has an engine of its own")
        choice = Choice.model_validate_json((self.engine_folder(device) / "choice.json").read_bytes())
        if not choice.engine:
            raise LoadError(choice.reason)
        return choice

    def choices(self) -> dict[Path, Choice]:
        """Returns the choices for all kinds of device, by their folders."""
        found = {}
        for file in self.folder.glob("engines/*/choice.json"):
            with suppress(OSError, ValueError):  # a damaged choice is made again when it is needed
                found[file.parent] = Choice.model_validate_json(file.read_bytes())
        return found

    def peak(self) -> Peak | None:
        """Returns the largest peak that was measured on a card of any kind, if one was."""
        peaks = (each.peak for each in self.choices().values())
        return max(filter(None, peaks), key=lambda each: each.row_bytes, default=None)

    def probes(self) -> list[Probe]:
        signatures = json.loads((self.folder / "probes/signatures.json").read_bytes())
        return [
            Probe(name, *(read_npz(self._probe(number, side).read_bytes()) for side in ("in", "out")))
            for number, name in enumerate(signatures)
        ]

    def warmup(self) -> Iterator[tuple[str, Tensors]]:
        """Yields the signature and inputs of each request in the model's own warm-up file."""
        for number, name in enumerate(json.loads((self.folder / "probes/warmup.json").read_bytes())):
            yield name, read_npz(self._probe(number, "warmup").read_bytes())

    def write(
        self,
        manifest: Manifest,
        settings: Settings,
        probes: list[Probe],
        warmup: Iterable[tuple[str, Tensors]],
    ) -> None:
        (self.folder / "manifest.json").write_text(manifest.model_dump_json(), "utf-8")
        (self.folder / "settings.json").write_text(settings.shaping_answers(), "utf-8")
        (self.folder / "probes").mkdir()
        names = json.dumps([probe.signature for probe in probes])
        (self.folder / "probes/signatures.json").write_text(names)
        for number, probe in enumerate(probes):
            self._probe(number, "in").write_bytes(write_npz(probe.inputs))
            self._probe(number, "out").write_bytes(write_npz(probe.outputs))
        signatures = []
        for number, (name, inputs) in enumerate(warmup):
            signatures.append(name)
            self._probe(number, "warmup").write_bytes(write_npz(inputs))
        (self.folder / "probes/warmup.json").write_text(json.dumps(signatures))
        seal(self.folder)

    def _probe(self, number: int, side: str) -> Path:
        return self.folder / f"probes/{number}-{side}.npz"


def write_choice(folder: Path, choice: Choice) -> None:
    (folder / "choice.json").write_text(choice.model_dump_json(), "utf-8")
    seal(folder)


def seal(folder: Path) -> None:
    (folder / _SEAL).write_text(json.dumps({name: file_digest(folder / name) for name in files(folder)}))


def is_whole(folder: Path) -> bool:
    """Whether every file that was sealed in the folder is still as it was."""
    try:
        sealed = json.loads((folder / _SEAL).read_bytes())
        return bool(sealed) and all(file_digest(folder / name) == sealed[name] for name in sealed)
    except (OSError, ValueError, TypeError):
        return False


def files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
