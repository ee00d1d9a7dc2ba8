"""The servers that tagserve is raced against, each as an expert would set it up."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deployments.snapshots.cache import default_folder

# Triton's Python backend was built for NumPy 1.
_PACKAGES = {"mosec": ["mosec==0.9.8"], "Triton": ["nvidia-pytriton==0.7.0", "numpy==1.26.4", "--no-deps"]}


@dataclass(frozen=True)
class Peer:
    server: Literal["mosec", "Triton"]
    engine: Literal["TensorFlow", "float32", "int8"]
    """The last two are OpenVINO's."""

    @property
    def title(self) -> str:
        return f"{self.server}, {self.engine}"

    def command(self, port: int, model: Path, workers: int) -> list[object]:
        """Our libraries stand behind its own, so that every server runs the very same engines."""
        variables = {
            "PYTHONPATH": os.pathsep.join([str(installed(self.server)), *filter(None, sys.path)]),
            "PYTHONUSERBASE": installed(self.server),  # where mosec looks for its program
            "PEER_MODEL": model,
            "PEER_ENGINE": self.engine,
            "PEER_WORKERS": workers,
        }
        module = f"{__name__}.with_{self.server.lower()}"
        return [
            "env",
            *(f"{key}={each}" for key, each in variables.items()),
            sys.executable,
            "-m",
            module,
            port,
        ]


PATH = "/v2/models/m/infer"
PEERS = [
    Peer("mosec", "TensorFlow"),
    *(Peer(server, engine) for engine in ("float32", "int8") for server in ("mosec", "Triton")),
]


def installed(server: str) -> Path:
    folder = default_folder() / "benchmarks/peers" / _PACKAGES[server][0]
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target"]
        subprocess.run([*install, draft := f"{folder}.partial", *_PACKAGES[server]], check=True)
        os.rename(draft, folder)
    return folder


def convert(model: Path, calibration: Path | None) -> None:
    """Writes OpenVINO's forms of the model into its folder."""
    command = [sys.executable, "-m", f"{__name__}.conversion", *filter(None, [calibration])]
    subprocess.run(
        command, env=os.environ | {"PEER_MODEL": str(model)}, stdout=subprocess.DEVNULL, check=True
    )
