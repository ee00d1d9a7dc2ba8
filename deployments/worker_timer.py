"""Slows the timer with which a Ray worker looks for signals a hundred times a second.

It has no setting, and takes most of a per cent of a core in every replica. The worker's main thread waits for
it, and for calls, with epoll. So the timer is made to report once, and then again whenever we allow it. Calls
wake that thread as before. Where the system or Ray is built otherwise, nothing is changed.
"""

import ctypes
import functools
import os
import platform
import re
import select
import struct
import sys
import threading
import time
from pathlib import Path

_SECONDS = 0.5  # the longest that a SIGTERM then waits
_LOOKS = 20
_MODIFY = 3  # EPOLL_CTL_MOD
_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")
_WATCHED = re.compile(r"tfd: *(\d+) +events: *(\w+) +data: *(\w+)")


@functools.cache
def slow_down() -> None:
    """Call in the worker, such as in a replica's constructor."""
    if sys.platform == "linux":
        threading.Thread(target=_keep_allowing, name="worker-timer", daemon=True).start()


def _keep_allowing() -> None:
    for _ in range(_LOOKS):  # the main thread may be busy just now
        if found := _find_timer():
            epoll, timer, event = found
            control = ctypes.CDLL(None).epoll_ctl
            while control(epoll, _MODIFY, timer, event) == 0:
                time.sleep(_SECONDS)
            return
        time.sleep(_SECONDS)


def _find_timer() -> tuple[int, int, bytes] | None:
    """The epoll that the main thread waits in, its only timer, and that timer's event made to come once."""
    try:
        epoll = int(Path(f"/proc/self/task/{os.getpid()}/syscall").read_text().split()[1], 16)
        watched = _WATCHED.findall(Path(f"/proc/self/fdinfo/{epoll}").read_text())
        ((timer, events, data),) = (
            each for each in watched if os.readlink(f"/proc/self/fd/{each[0]}") == "anon_inode:[timerfd]"
        )
    except (OSError, ValueError, IndexError):
        return None
    return epoll, int(timer), _EVENT.pack(int(events, 16) | select.EPOLLONESHOT, int(data, 16))
