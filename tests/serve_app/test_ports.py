import socket

import pytest

from deployments.contract.errors import TagserveError
from serve_app.launch import cluster


def test_a_port_that_is_taken_is_never_called_free(monkeypatch):
    monkeypatch.setattr(cluster, "_OWN_PORTS", [port := cluster.free_port()])
    with socket.create_server(("127.0.0.1", port)), pytest.raises(TagserveError, match="No free port"):
        cluster.free_port()
    assert cluster.free_port() == port


def test_a_free_port_is_below_those_that_linux_gives_to_other_sockets():
    assert max(cluster.free_port() for _ in range(200)) < 32768
