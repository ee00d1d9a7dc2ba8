"""Starts the prepare process for whatever a snapshot lacks. Imports no TensorFlow."""

import hashlib
import json
import logging
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.contract.replica import CardError
from deployments.contract.settings import Settings
from deployments.machine.devices import Device
from deployments.machine.libraries import onnxruntime_for_cards
from deployments.machine.lifeline import python_command
from deployments.prepare.pipeline import build_pipeline
from deployments.snapshots.cache import POLL_SECONDS, Cache, CancelCheck, publish, size_of, writing
from deployments.snapshots.snapshot import Snapshot, is_whole

logger = logging.getLogger(__name__)

# A snapshot is only as good as the code that made it, so a change to these makes new snapshots.
SNAPSHOT_CODE = ("prepare", "engines", "outputs", "images", "snapshots", "machine", "contract")
# So does a change to these libraries, which that code reads, converts, measures or runs models with.
SNAPSHOT_LIBRARIES = (
    "tensorflow", "keras", "tf_keras", "openvino", "nncf", "ai-edge-litert", "onnxruntime", "onnx", "h5py",
    "flatbuffers", "protobuf", "llvmlite", "numba", "numpy", "pillow", "pillow_heif",
    "opencv-python-headless",
)  # fmt: skip

_PACKAGE = Path(__file__).parents[1]
_TIMEOUT_SECONDS = 900
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def snapshot_key(digests: dict[str, str], settings: Settings) -> str:
    facts = (sorted(digests.items()), settings.shaping_answers(), code_version(*SNAPSHOT_CODE))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def prepare(
    cache: Cache, key: str, staged: Path, settings: Settings, check_cancelled: CancelCheck | None = None
) -> Snapshot:
    """Makes whatever the snapshot lacks. `staged` holds a copy of the files, which may be used up."""
    snapshot = cache.snapshot(key)
    with writing(), cache.building(key, check_cancelled):
        if settings.steps:
            if not is_whole(snapshot.folder):
                publish(build_pipeline(staged, settings, staged / "snapshot").folder, snapshot.folder)
            return snapshot
        if not is_whole(snapshot.folder):
            (staged / "settings.json").write_text(settings.shaping_answers(), "utf-8")
            _run(cache, staged, snapshot, Device.cpu(), check_cancelled)
    select_once(cache, snapshot, Device.cpu(), check_cancelled)
    return snapshot


def select_once(
    cache: Cache, snapshot: Snapshot, device: Device, check_cancelled: CancelCheck | None = None
) -> None:
    """Selects the engine, unless that has been done for this kind of device."""
    with writing(), cache.building(snapshot.key, check_cancelled):
        if not _is_settled(snapshot, device):
            with cache.scratch() as scratch:
                _run(cache, scratch, snapshot, device, check_cancelled)


def _is_settled(snapshot: Snapshot, device: Device) -> bool:
    """Whether there is a choice that stands. What ruled a card out may have passed, so that never does."""
    try:
        return is_whole(snapshot.engine_folder(device)) and bool(not device.is_gpu or snapshot.choice(device))
    except LoadError:
        return False


def _run(
    cache: Cache, scratch: Path, snapshot: Snapshot, device: Device, check_cancelled: CancelCheck | None
) -> None:
    arguments = str(scratch), str(snapshot.folder), json.dumps(asdict(device))
    command, environment = python_command(__package__ or "", *arguments)
    environment.pop("OMP_NUM_THREADS", None)
    environment.pop("TF_USE_LEGACY_KERAS", None)  # each file says which Keras it needs
    environment["TMPDIR"] = str(scratch)  # so that a process which is killed leaves nothing behind
    if device.is_gpu:  # only TensorFlow's log says why a CUDA library fails
        environment["TF_CPP_MIN_LOG_LEVEL"] = "2"
    log, size = scratch / "log.txt", size_of(scratch)
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output
        ) as process,
    ):
        try:
            status = _wait(process, check_cancelled)
        finally:
            process.kill()
    said = log.read_text(errors="replace")[-8000:]
    if status == 0:
        if device.is_gpu and not _is_settled(snapshot, device):
            logger.info("No engine may use GPU %s. They said:\n%s", device.card, said)
        return None
    level = logging.DEBUG if (scratch / "problem.txt").exists() else logging.INFO  # which then says it better
    logger.log(level, "Preparing %s failed:\n%s", snapshot.key, said)
    cache.rule_out(said, size)
    if (scratch / "problem.txt").exists():
        raise LoadError((scratch / "problem.txt").read_text("utf-8"))
    if -status in _CRASHES and is_whole(snapshot.folder) and not (scratch / "crashed").exists():
        with cache.scratch() as again:
            (again / "crashed").touch()
            return _run(cache, again, snapshot, device, check_cancelled)
    if device.is_gpu and -status in _CRASHES:
        raise CardError.because(
            device.card, f"Its engine crashed with status {status}. Run `tagserve doctor`."
        )
    advice = "It may need more memory." if status == -signal.SIGKILL else "Its files may be damaged."
    raise LoadError(f"The process that opens the model ended with status {status}. {advice}")


def _wait(process: subprocess.Popen[bytes], check_cancelled: CancelCheck | None) -> int:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(POLL_SECONDS)
        if check_cancelled:
            check_cancelled()
    message = f"Preparing the model took over {_TIMEOUT_SECONDS} s."
    raise LoadError(f"{message} Check that it answers a call outside the server.")


@cache
def code_version(*folders: str) -> str:
    """Returns a hash of the code in those folders, or in all of them, with the libraries' versions."""
    digest = hashlib.sha256()
    for folder in folders or (".",):
        for path in sorted((_PACKAGE / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    found = (next(iter(distributions(name=name)), None) for name in SNAPSHOT_LIBRARIES)
    digest.update(repr([each and each.version for each in (*found, onnxruntime_for_cards())]).encode())
    return digest.hexdigest()
