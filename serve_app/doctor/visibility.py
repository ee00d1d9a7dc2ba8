"""Asks TensorFlow whether it sees a card, keeps to a limit on it and can compute there, and if not, why."""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

import psutil

from deployments.contract.errors import TagserveError, listing
from deployments.engines import find_engine
from deployments.machine.cards import Card, driver_version, find_card
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line, tensorflow
from deployments.machine.lifeline import python_command

# What CUDA 12 needs, and the cuDNN that the `gpu` extra installs.
_OLDEST_DRIVER = 525
_LEAST_CAPABILITY = (7, 5)
_LIMIT_MB = 512
_NEXT_LINE = "\n" + 12 * " "
_CUDA_LIBRARY = re.compile(r".*/lib(cuda|cudart|cublas|cublasLt|cudnn\w*)\.so[.\d]*")
_SAYS_WHY = re.compile(r"(?i)could not|cannot|failed|ignoring|not built|insufficient|does not (match|exist)")


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def check_visibility(card: str) -> list[Check]:
    command, environment = python_command("serve_app.doctor.visibility", card)
    # TensorFlow names a library that it can't load only at this level of logging.
    environment |= {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    # Running out of memory is what the check of the limit asks for.
    lines = (line for line in ran.stderr.splitlines() if "RESOURCE_EXHAUSTED" not in line)
    said = dict.fromkeys(line.partition("] ")[2] for line in lines if _SAYS_WHY.search(line))
    words = "".join(f"{_NEXT_LINE}TensorFlow says: {line}" for line in said if line)
    checks = [Check(*json.loads(line)) for line in ran.stdout.splitlines() if line.startswith('["')]
    if ran.returncode:
        last = ran.stderr.strip().rpartition("\n")[2]
        checks.append(Check("running" if checks else "visible", False, f"TensorFlow crashed. {last}"))
    is_unseen = not checks[0].passed
    try:
        cause = known_cause(card, find_card(card), driver_version(), ran.stderr if is_unseen else "")
    except TagserveError as error:
        cause = f"{error} Install it until `nvidia-smi` works, and tagserve with the `gpu` extra."
    if cause:
        return [Check("visible", False, cause + words)]
    if failed := [at for at, each in enumerate(checks) if not each.passed]:
        checks[failed[-1]] = replace(checks[failed[-1]], detail=checks[failed[-1]].detail + words)
    return checks


def known_cause(name: str, card: Card | None, driver: str, log: str) -> str | None:
    """Returns why a card can't be used, if that is known. `log` is TensorFlow's, if it failed to."""
    if card is None:
        return f"The NVIDIA driver has no GPU {name}. `nvidia-smi -L` lists those that it has."
    if card.capability and card.capability < _LEAST_CAPABILITY:
        return (
            f"The {card.model} has compute capability {'.'.join(map(str, card.capability))}, and the `gpu` "
            "extra's cuDNN needs 7.5, which a T4 has. Use a newer card, or `--gpus 0`."
        )
    if int(driver.partition(".")[0]) < _OLDEST_DRIVER:
        return f"The driver is version {driver}, and CUDA 12 needs {_OLDEST_DRIVER} or newer. Upgrade it."
    if "VMM is required" in log:
        return "TensorFlow needs CUDA's virtual memory management, which this card lacks. Use a whole card."
    missing = sorted(set(re.findall(r"Could not load dynamic library '([^']+)'", log)))
    if any(library.startswith("libcuda.so") for library in missing):
        return "The driver's libcuda.so.1 can't be found. Add its folder to LD_LIBRARY_PATH."
    if missing:
        return (
            f"These libraries are missing: {listing(missing)}. Install the `gpu` extra: pip install '.[gpu]'."
        )
    return None


def _try_card(card: str) -> Iterator[Check]:
    (device := Device(1, card, _LIMIT_MB)).hide_other_cards()
    if problem := device.shortage() or find_engine("tensorflow").claim(device):
        yield Check("visible", False, problem)
        return
    tf = tensorflow()
    tf.config.set_soft_device_placement(False)
    with tf.device("/GPU:0"):
        half, more = _fits(_LIMIT_MB // 2), _fits(_LIMIT_MB + 64)
        yield Check("visible", True, "TensorFlow sees it")
        held = f"half {'fits' if half else 'does not fit'}, and more is {'allowed' if more else 'refused'}"
        yield Check("limit held", half and not more, f"with a limit of {_LIMIT_MB} MB, {held}")
        yield _computes("matrix product", lambda: tf.matmul(tf.ones([64, 72]), tf.ones([72, 64])), 72)
        image, kernel = tf.ones([1, 16, 16, 8]), tf.ones([3, 3, 8, 8])
        yield _computes("convolution", lambda: tf.nn.conv2d(image, kernel, 1, "VALID"), 72)
    paths = sorted(each.path for each in psutil.Process().memory_maps() if _CUDA_LIBRARY.fullmatch(each.path))
    yield Check("libraries", True, "".join(f"{_NEXT_LINE}{path}" for path in paths))


def _fits(megabytes: int) -> bool:
    tf = tensorflow()
    try:
        float(tf.ones([megabytes, 2**18])[0, 0])
    except tf.errors.ResourceExhaustedError:
        return False
    return True


def _computes(name: str, compute: Callable[[], Any], expected: float) -> Check:
    try:
        is_right = bool((abs(compute().numpy() - expected) < 0.01).all())
    except tensorflow().errors.OpError as error:
        advice = "If a library below is not the `gpu` extra's, take its folder out of LD_LIBRARY_PATH."
        return Check(name, False, f"{first_line(error).partition(' [Op:')[0].rstrip('.')}. {advice}")
    return Check(name, is_right, f"its answer is {'right' if is_right else 'wrong'}")


if __name__ == "__main__":
    for check in _try_card(sys.argv[1]):
        print(json.dumps(astuple(check)), flush=True)
