"""A prepared model on disk: written once, then only read."""

import hashlib
import json
import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

from deployments import hardware
from deployments.contract.manifest import Manifest
from deployments.contract.npz import read_npz, write_npz
from deployments.contract.settings import EngineName, Settings
from deployments.contract.signature import Frozen, Tensors

_SEAL = "checksums.json"
_ENGINES = "engines"


class Choice(Frozen):
    """The engine for one kind of CPU."""

    engine: EngineName
    reason: str
    reduced: bool = False
    row_seconds: float = 1.0
    winograd: bool = False


@dataclass(frozen=True)
class Probe:
    """Made-up inputs, with what TensorFlow answers on the CPU at full precision."""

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
    def graph_folder(self) -> Path:
        return self.folder / "graph"

    @property
    def folded_folder(self) -> Path:
        return self.folder / "folded"

    @property
    def tensorflow_folder(self) -> Path:
        """The graph that TensorFlow runs fastest."""
        return self.folded_folder if self.folded_folder.exists() else self.graph_folder

    @property
    def engine_folder(self) -> Path:
        return self.folder / _ENGINES / _hardware_kind()

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate_json((self.folder / "manifest.json").read_bytes())

    @cached_property
    def settings(self) -> Settings:
        return Settings.model_validate_json((self.folder / "settings.json").read_bytes())

    @property
    def choice(self) -> Choice:
        return Choice.model_validate_json((self.engine_folder / "choice.json").read_bytes())

    def probes(self) -> list[Probe]:
        signatures = json.loads((self.folder / "probes/signatures.json").read_bytes())
        return [
            Probe(name, *(read_npz(self._probe(number, side).read_bytes()) for side in ("in", "out")))
            for number, name in enumerate(signatures)
        ]

    def warmup(self) -> Iterator[tuple[str, Tensors]]:
        """The signature and inputs of each request in the model's own warm-up file."""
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
    (folder / _SEAL).write_text(json.dumps({name: _digest(folder / name) for name in files(folder)}))


def is_whole(folder: Path) -> bool:
    """Whether every file that was sealed in the folder is still as it was."""
    try:
        sealed = json.loads((folder / _SEAL).read_bytes())
        return bool(sealed) and all(_digest(folder / name) == sealed[name] for name in sealed)
    except (OSError, ValueError, TypeError):
        return False


def files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _hardware_kind() -> str:
    try:
        cpu = re.findall(r"(?m)^(?:model name|flags|Features).*", Path("/proc/cpuinfo").read_text())
    except OSError:
        cpu = []
    facts = (platform.machine(), cpu[:2], hardware.usable_cores(), version("openvino"))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
