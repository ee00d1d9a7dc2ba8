"""One client and many threads, against a server that only counts."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpcore
import pytest
from httpcore._backends.sync import SyncStream

from serve_app import Client
from tests.support.servers import wait_until


class Describes(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.server.opened.append(self)
        super().handle()
        self.server.closed.append(self)

    def do_GET(self):
        body = json.dumps({"path": self.path, "cookie": self.headers["cookie"]})
        head = f"HTTP/1.1 200 OK\r\nset-cookie: node=a; Path=/\r\ncontent-length: {len(body)}"
        self.wfile.write(f"{head}\r\n\r\n{body}".encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Describes) as server:
        server.opened, server.closed, server.url = [], [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def held_up(function, seconds):
    def later(*arguments, **options):
        time.sleep(seconds)
        return function(*arguments, **options)

    return later


def test_no_thread_closes_anothers_connection_wherever_it_is_held_up(server, monkeypatch):
    # As a busy machine does, now and then: before a connection is used, checked and read.
    for owner, name, seconds in (
        (httpcore.HTTP11Connection, "handle_request", 0.002),
        (SyncStream, "get_extra_info", 0.01),
        (SyncStream, "read", 0.02),
    ):
        monkeypatch.setattr(owner, name, held_up(getattr(owner, name), seconds))
    with Client(server.url) as client, ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda number: client[f"m{number}"].describe()["path"], range(40)))
        assert paths == [f"/models/m{number}" for number in range(40)]
        assert len(server.opened) <= 4
    wait_until(lambda: len(server.closed) == len(server.opened), 30)


def test_passing_threads_share_one_connection_and_a_load_balancers_cookie(server):
    cookies = []
    with Client(server.url) as client:
        for _ in range(3):
            with ThreadPoolExecutor(1) as pool:
                cookies.append(pool.submit(client["m"].describe).result()["cookie"])
    assert (len(server.opened), cookies) == (1, [None, "node=a", "node=a"])
    with pytest.raises(RuntimeError, match="closed"):
        client["m"].describe()
