"""SIGTERM on an embedded Ray.

A service manager sends it to every process at once, but requests in flight need Ray and the replicas until
they are answered. So all of them start with it blocked, and ours then wait for it on a thread.
"""

import functools
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from deployments.contract.options import Launcher
from deployments.machine import logs

logger = logging.getLogger(__name__)

_STOPS = (signal.SIGTERM, signal.SIGHUP)
_LAUNCHER_HEARS_WITHIN_SECONDS = 2


@contextmanager
def shielding_children() -> Iterator[None]:
    """Blocks SIGTERM and SIGHUP. Processes that start meanwhile inherit the block, and so do theirs."""
    handler, before = signal.getsignal(signal.SIGTERM), signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray puts in one that just exits
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unshield_children() -> None:
    """Lets this process's children get signals again, so that users' code can `terminate` what it starts."""
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        return
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_unshielded(*arguments: Any, **options: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        try:
            start(*arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def in_forked_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)

    subprocess.Popen.__init__ = start_unshielded  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=in_forked_child)


def end_on_sigterm(launcher: Launcher | None, drain: Callable[[], object] = lambda: None) -> None:
    """Drains and ends this process on SIGTERM. If the whole server is stopping, leaves that to Serve."""

    def wait(launcher: Launcher) -> None:
        signal.sigwait([signal.SIGTERM])
        time.sleep(_LAUNCHER_HEARS_WITHIN_SECONDS)
        if os.path.exists(launcher.running_mark):
            drain()
            logger.warning("Process %d stopped on SIGTERM. Another takes its place.", os.getpid())
            logs.flush()
            os._exit(0)

    if launcher:
        threading.Thread(target=wait, args=[launcher], name="sigterm", daemon=True).start()
