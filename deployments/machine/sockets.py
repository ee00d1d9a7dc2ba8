"""Opens listening sockets, and secures them."""

import errno
import os
import socket
import ssl
import tempfile

from deployments.contract.access import Tls
from deployments.contract.errors import TagserveError
from deployments.contract.options import Launcher

BACKLOG = 4096


def bind(host: str, port: int, shared: bool) -> socket.socket:
    """Opens a listening socket. `shared` lets a new router start beside the old, but hides others' use."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address[:2], family=family, backlog=BACKLOG, reuse_port=shared)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} on {host} is in use. Stop what holds it, or choose another port."
        else:
            cause = str(error.strerror).partition(" (")[0]
            message = f"Port {port} on {host} can't be opened: {cause}. Choose another host or port."
        raise TagserveError("unavailable", message) from None


class Ports:
    """Opens a router's ports. An embedded Ray's launcher holds them too, so callers wait for a new router."""

    def __init__(self, host: str, launcher: Launcher | None) -> None:
        self._host = host
        self._line = None
        if launcher:
            # It stays open, which is how the launcher knows that there is a router.
            self._line = socket.socket(socket.AF_UNIX)
            self._line.connect(launcher.ports_socket)

    def listen(self, port: int) -> socket.socket:
        if not self._line:
            return bind(self._host, port, shared=True)
        self._line.sendall(b"%d" % port)
        message, descriptors, _, _ = socket.recv_fds(self._line, 4096, 1)
        if not descriptors:
            raise TagserveError("unavailable", message.decode())
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])


def tls_context(tls: Tls | None) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    with tempfile.NamedTemporaryFile() as file:  # the ssl module reads only files
        file.write(tls.key + b"\n" + tls.certificate)
        file.flush()
        try:
            context.load_cert_chain(file.name, password="")
        except ssl.SSLError:
            message = "--tls-cert and --tls-key must be a PEM certificate and its own key, with no password."
            raise TagserveError("bad_request", message) from None
    return context
