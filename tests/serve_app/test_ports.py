import socket

from serve_app.launch.cluster import free_port


def test_a_free_port_is_none_that_the_system_gives_to_other_sockets():
    handed_out = []
    for _ in range(200):
        with socket.create_server(("127.0.0.1", 0)) as other:
            handed_out.append(other.getsockname()[1])
    assert max(free_port() for _ in range(200)) < min(handed_out)
