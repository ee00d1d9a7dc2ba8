"""Asks TensorFlow whether it sees a card and keeps to a limit on it, and names the cause if not."""

import re
import subprocess
import sys
from dataclasses import dataclass

from deployments.contract.errors import TagserveError, listing
from deployments.engines import find_engine
from deployments.machine.cards import Card, driver_version, find_card
from deployments.machine.devices import Device
from deployments.machine.libraries import tensorflow
from deployments.machine.lifeline import python_command

# What CUDA 12 needs, and the cuDNN that the `gpu` extra installs.
_OLDEST_DRIVER = 525
_LEAST_CAPABILITY = (7, 5)
_LIMIT_MB = 512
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
    said = dict.fromkeys(
        line.partition("] ")[2] for line in ran.stderr.splitlines() if _SAYS_WHY.search(line)
    )
    words = "".join(f"\n            TensorFlow says: {line}" for line in said if line)
    try:
        cause = known_cause(card, find_card(card), driver_version(), ran.stderr if ran.returncode else "")
    except TagserveError as error:
        cause = f"{error} Install it until `nvidia-smi` works, and tagserve with the `gpu` extra."
    if cause or ran.returncode:
        return [Check("visible", False, (cause or ran.stdout.strip() or "TensorFlow crashed.") + words)]
    half, more = ("fits" in line for line in ran.stdout.splitlines()[-2:])
    held = f"half of it {'fits' if half else 'does not fit'}, and more is {'allowed' if more else 'refused'}"
    return [
        Check("visible", True, "TensorFlow sees it"),
        Check("limit held", half and not more, f"with a limit of {_LIMIT_MB} MB, {held}"),
    ]


def known_cause(name: str, card: Card | None, driver: str, log: str) -> str | None:
    """Returns why a card can't be used, if that is known. `log` is TensorFlow's, if it saw no card."""
    if card is None:
        return f"The NVIDIA driver has no GPU {name}. `nvidia-smi -L` lists those that it has."
    if card.capability and card.capability < _LEAST_CAPABILITY:
        return (
            f"The {card.model} has compute capability {'.'.join(map(str, card.capability))}, and the `gpu` "
            "extra's cuDNN needs 7.5, which a T4 has. Use a newer card, or `--gpus 0`."
        )
    if int(driver.partition(".")[0]) < _OLDEST_DRIVER:
        return f"The driver is version {driver}, and CUDA 12 needs {_OLDEST_DRIVER} or newer. Upgrade it."
    missing = sorted(set(re.findall(r"Could not load dynamic library '([^']+)'", log)))
    if any(library.startswith("libcuda.so") for library in missing):
        return "The driver's libcuda.so.1 can't be found. Add its folder to LD_LIBRARY_PATH."
    if missing:
        return (
            f"These libraries are missing: {listing(missing)}. Install the `gpu` extra: pip install '.[gpu]'."
        )
    return None


def _try_card(card: str) -> None:
    (device := Device(1, card, _LIMIT_MB)).hide_other_cards()
    if problem := find_engine("tensorflow").claim(device):
        print(problem)
        sys.exit(1)
    tf = tensorflow()
    for megabytes in (_LIMIT_MB // 2, _LIMIT_MB + 64):
        try:
            with tf.device("/GPU:0"):
                float(tf.ones([megabytes, 2**18])[0, 0])
            print("fits")
        except tf.errors.ResourceExhaustedError:
            print("refused")


if __name__ == "__main__":
    _try_card(sys.argv[1])
