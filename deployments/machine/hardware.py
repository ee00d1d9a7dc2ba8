"""What this machine has: cores, memory and cards."""

import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil

Value = TypeVar("Value")

_CGROUP = Path("/sys/fs/cgroup")

# What each process takes on a card before TensorFlow allocates anything.
CUDA_CONTEXT_BYTES = 500 * 2**20


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_words(folder / "cpu.max") for folder in _own_groups(cgroup)]
    quotas.append(_words(cgroup / "cpu/cpu.cfs_quota_us") + _words(cgroup / "cpu/cpu.cfs_period_us"))
    for words in quotas:
        if len(words) == 2 and words[0].isdecimal():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return max(1, cores)


@cache
def cpu_flags() -> frozenset[str]:
    """Among other words, the instruction sets; nothing where the system does not say."""
    return frozenset(_words(Path("/proc/cpuinfo")))


def usable_memory(cgroup: Path = _CGROUP) -> int:
    files = [folder / "memory.max" for folder in _own_groups(cgroup)]
    files.append(cgroup / "memory/memory.limit_in_bytes")
    limits = [int(word) for file in files for word in _words(file) if word.isdecimal()]
    return min([psutil.virtual_memory().total, *limits])


def card_memory(card: str = "0") -> int | None:
    """Bytes on the card with this number or UUID; None where no NVIDIA driver knows it."""
    return _ask_driver(card, lambda nvml, handle: int(nvml.nvmlDeviceGetMemoryInfo(handle).total))


def card_model(card: str) -> str | None:
    return _ask_driver(card, lambda nvml, handle: str(nvml.nvmlDeviceGetName(handle)))


def _ask_driver(card: str, question: Callable[[Any, Any], Value]) -> Value | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        if card.isdecimal():
            return question(pynvml, pynvml.nvmlDeviceGetHandleByIndex(int(card)))
        return question(pynvml, pynvml.nvmlDeviceGetHandleByUUID(card))
    except pynvml.NVMLError:
        return None


def _own_groups(cgroup: Path) -> list[Path]:
    """A limit may be set on our own group or on any above it."""
    own = [word[4:] for word in _words(Path("/proc/self/cgroup")) if word.startswith("0::/")]
    return [cgroup / path for part in map(Path, own or [""]) for path in (part, *part.parents)]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
