"""What the launcher does for an embedded Ray: it holds the ports, gathers the log, and sees it die."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from deployments.contract.errors import TagserveError
from deployments.contract.options import Launcher
from deployments.machine.sockets import bind

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 1
_WITHOUT_ROUTER_SECONDS = 120


class LauncherServices:
    def __init__(self, launcher: Launcher, host: str) -> None:
        self._launcher = launcher
        self._host = host
        self._lock = threading.Lock()
        self._held: dict[int, socket.socket] = {}
        self._routers: set[socket.socket] = set()
        self._stopping = False
        self.done = threading.Event()
        """Ends the watch on Ray's processes. Set it before Ray is shut down."""
        Path(launcher.running_mark).touch()
        os.mkfifo(launcher.log_pipe)
        _in_thread(self._copy_log, os.open(launcher.log_pipe, os.O_RDWR))  # so that it never reads an end
        try:
            _in_thread(self._take_routers, socket.create_server(launcher.ports_socket, family=socket.AF_UNIX))
        except OSError:
            message = f"No socket can be made at {launcher.ports_socket}. Set TMPDIR to a shorter path."
            raise TagserveError("unavailable", message) from None

    def begin_stopping(self) -> None:
        """Lets go of the ports, so that they close when the router closes them."""
        with self._lock:
            self._stopping = True
            Path(self._launcher.running_mark).unlink(missing_ok=True)
            while self._held:
                self._held.popitem()[1].close()

    def watch(self, ended: Callable[[], str | None], give_up: Callable[[str], None]) -> None:
        """Calls `give_up` if `ended` names a vital process of Ray's, or if no router replaces a dead one."""

        def look() -> None:
            router_seen = time.monotonic()
            while not self.done.wait(_WATCH_SECONDS):
                if name := ended():
                    give_up(f"Ray's {name} process has died.")
                if self._routers or not self._held:
                    router_seen = time.monotonic()
                elif time.monotonic() - router_seen > _WITHOUT_ROUTER_SECONDS:
                    give_up(f"The router has died, and no other has started in {_WITHOUT_ROUTER_SECONDS} s.")

        _in_thread(look)

    def _copy_log(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                with suppress(OSError, ValueError):  # a full disk must not block those who write to us
                    sys.stderr.write(line)

    def _take_routers(self, server: socket.socket) -> None:
        while True:
            _in_thread(self._lend_ports, server.accept()[0])

    def _lend_ports(self, router: socket.socket) -> None:
        self._routers.add(router)
        with router, suppress(OSError):
            while asked := router.recv(16):
                try:
                    with self._lock:
                        socket.send_fds(router, [b"."], [self._listening(int(asked)).fileno()])
                except TagserveError as error:
                    router.sendall(error.message.encode())
        self._routers.discard(router)
        if not (self._stopping or self.done.is_set()):
            callers = "go to the others" if self._routers else "wait for the next one"
            logger.warning("A router has ended. New callers %s.", callers)

    def _listening(self, port: int) -> socket.socket:
        """Returns a port's socket, opened only when a router asks, so nobody waits on a starting server."""
        if self._stopping:
            raise TagserveError("unavailable", "The server is stopping.")
        if port not in self._held:
            self._held[port] = bind(self._host, port, shared=False)
        return self._held[port]


def _in_thread(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
