"""The servers that tagserve is raced against, each as its users would write it."""

import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import wrk
from deployments.snapshots.cache import default_folder

# BentoML reports usage unless told not to.
_QUIET = {"BENTOML_DO_NOT_TRACK": "True", "TF_CPP_MIN_LOG_LEVEL": "3"}


@dataclass(frozen=True)
class Peer:
    arguments: str
    """For Python."""
    package: str | None = None
    """What it needs installed. Such a peer also has a number of workers to choose."""
    path: str = "/predict"
    kind: str = wrk.JPEG
    variables: dict[str, str] = field(default_factory=dict)

    def command(self, port: int, model: Path, workers: int) -> list[object]:
        variables = (
            _QUIET | self.variables | {"PEER_MODEL": model, "PEER_PORT": port, "PEER_WORKERS": workers}
        )
        python = environment_for(self.package) if self.package else sys.executable
        assignments = (f"{name}={value}" for name, value in variables.items())
        return ["env", *assignments, python, *self.arguments.format(port=port).split()]


KERAS_PREDICT, PLAIN_SERVE, EXPERT = "threads, predict()", "plain Ray Serve", "mosec, OpenVINO"
PEERS = {
    KERAS_PREDICT: Peer("-m benchmarks.peers.threads", path="/keras"),
    PLAIN_SERVE: Peer("-m benchmarks.peers.plain_serve"),
    "BentoML": Peer(
        # Else it closes a connection that waits for the others' last replies, which wrk counts as a failure.
        "-m bentoml serve benchmarks.peers.with_bentoml:Model --host 127.0.0.1 --port {port} "
        "--timeout-keep-alive 120",
        "bentoml==1.4.40",
        kind=wrk.FORM,
    ),
    "LitServe": Peer("-m benchmarks.peers.with_litserve", "litserve==0.2.19", kind=wrk.FORM),
    "mosec": Peer("-m benchmarks.peers.with_mosec", "mosec==0.9.8"),
    "threads, tf.function": Peer("-m benchmarks.peers.threads"),
    EXPERT: Peer("-m benchmarks.peers.with_mosec", "mosec==0.9.8", variables={"PEER_OPENVINO": "1"}),
}


def environment_for(package: str) -> Path:
    """Its Python. Ours stands behind it, so that every peer runs the very same TensorFlow."""
    folder = default_folder() / "benchmarks" / "environments" / package.partition("=")[0]
    python = folder / "bin/python"
    if not (done := folder / f"{package}.installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        ours = sysconfig.get_path("purelib")
        link = Path(folder, os.path.relpath(ours, sys.prefix), "tagserve.pth")
        link.write_text(f"import site; site.addsitedir({ours!r})\n")
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", package], check=True
        )
        done.touch()
    return python
