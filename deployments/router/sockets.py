"""Opens listening sockets."""

import errno
import socket

from deployments.contract.errors import TagserveError

BACKLOG = 4096


def bind(host: str, port: int, shared: bool) -> socket.socket:
    """A shared port lets a new router start beside the old, but also hides a stranger's use."""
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
