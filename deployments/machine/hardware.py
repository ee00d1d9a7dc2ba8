"""What this machine has: cores and memory."""

import math
import os
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Counts the cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_words(folder / "cpu.max") for folder in _own_groups(cgroup)]
    quotas.append(_words(cgroup / "cpu/cpu.cfs_quota_us") + _words(cgroup / "cpu/cpu.cfs_period_us"))
    for words in quotas:
        if len(words) == 2 and words[0].isdecimal():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return max(1, cores)


@cache
def cpu_flags() -> frozenset[str]:
    """Returns the words of /proc/cpuinfo, which include the instruction sets. Empty with no such file."""
    return frozenset(_words(Path("/proc/cpuinfo")))


def has_vnni() -> bool:
    """Tells whether the CPU adds products of 8-bit numbers in one step, with no overflow."""
    return any("vnni" in flag for flag in cpu_flags())


def usable_memory(cgroup: Path = _CGROUP) -> int:
    files = [folder / "memory.max" for folder in _own_groups(cgroup)]
    files.append(cgroup / "memory/memory.limit_in_bytes")
    limits = [int(word) for file in files for word in _words(file) if word.isdecimal()]
    return min([psutil.virtual_memory().total, *limits])


def _own_groups(cgroup: Path) -> list[Path]:
    """Returns this process's cgroup and all above it, since any of them may set a limit."""
    own = [word[4:] for word in _words(Path("/proc/self/cgroup")) if word.startswith("0::/")]
    return [cgroup / path for part in map(Path, own or [""]) for path in (part, *part.parents)]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
