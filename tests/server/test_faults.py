"""Overload, deadlines, and processes that hang or die."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.soak import mixed
from benchmarks.soak.callers import connected
from serve_app import Client, TagserveError
from tests.support.frames import frame, next_reply
from tests.support.guarded import CRASH, END_BATCHING, KEY, RAISE, TWO_ROWS, WAIT, telling
from tests.support.images import png
from tests.support.servers import alive, wait_until
from tests.support.stubs import Stubs, refused
from tests.support.traffic import Traffic


@pytest.fixture
def server(guarded):
    wait_until(lambda: len(guarded.pids("moody")) == 2 == len(guarded.find("moody")))
    for mark in guarded.folder.glob("ran-*"):
        mark.unlink()
    return guarded


@contextmanager
def gate_closed(server):
    (server.folder / "gate").touch()
    try:
        yield
    finally:
        (server.folder / "gate").unlink()


def waiting(server):
    return server.metric("queue_depth", model="moody")


def test_a_full_queue_refuses_in_each_protocol_s_way_and_spares_other_models(server):
    with ThreadPoolExecutor() as pool, Client(server.url, api_key=KEY, ca_file=server.certificate) as patient:
        with gate_closed(server):
            accepted = pool.submit(
                server.client["moody"].predict_many, [telling(WAIT, mark) for mark in range(40)]
            )
            wait_until(lambda: waiting(server) == 40)
            refusals = server.ask_each_protocol("moody", telling(0))
            assert [each.args[0] for each in refusals.values()] == [
                429,
                503,
                "UNAVAILABLE",
                503,
                "UNAVAILABLE",
                429,
            ]
            assert server.http.post("/predict/moody", content=telling(0)).headers["retry-after"] == "1"
            assert server.client["m"].predict(png(0)).outputs
            before = server.metric("requests_total", model="moody", outcome="overloaded")
            retried = pool.submit(patient["moody"].predict, telling(0, 9))
            wait_until(lambda: server.metric("requests_total", model="moody", outcome="overloaded") > before)
        assert [each.data["result"] for each in accepted.result()] == list(range(40))
        assert retried.result().data == {"result": 9}


def test_deadlines_hold_on_every_protocol_and_abandoned_work_never_runs(server):
    with ThreadPoolExecutor() as pool, gate_closed(server):
        # As many as there are calls in flight, so that what follows waits in the router.
        for count in range(1, 7):
            pool.submit(server.client["moody"].predict, telling(WAIT))
            wait_until(lambda count=count: waiting(server) == count)
        image, soon = telling(0, 1), {"tagserve-timeout": "0.1"}
        assert server.http.post("/predict/moody?timeout=0.1", content=image).status_code == 504
        assert (
            server.http.post(
                "/v1/models/moody:predict", json={"inputs": np.ones((1, 8, 8, 3)).tolist()}, headers=soon
            ).status_code
            == 504
        )
        assert (
            server.http.post(
                "/v2/models/moody/infer",
                content=image,
                headers=soon | {"inference-header-content-length": "0"},
            ).status_code
            == 504
        )
        with Stubs(server.grpc, server.certificate, timeout=0.5, metadata=[("x-api-key", KEY)]) as stubs:
            refused(lambda: stubs.predict("moody", image=[image]), "DEADLINE_EXCEEDED")
        with (
            server.open(server.tcp_port) as tcp,
            server.open(server.port) as http,
            tcp.makefile("rb") as replies,
        ):
            tcp.sendall(
                frame(1, "", KEY.encode()) + frame(2, "moody?timeout=0.1", image) + frame(3, "moody", image)
            )
            assert [next_reply(replies)[:2] for _ in range(2)] == [(1, 200), (2, 504)]
            http.sendall(
                f"POST /predict/moody HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(image)}\r\n\r\n".encode()
                + image
            )
            wait_until(lambda: waiting(server) == 8)
        wait_until(lambda: waiting(server) == 6)
    assert server.client["moody"].predict(telling(0, 2)).data == {"result": 2}
    assert not (server.folder / "ran-0-1").exists()


def test_a_hook_that_returns_two_rows_for_one_image_shifts_nobody_s_answer(server):
    images = [telling(TWO_ROWS if mark == 1 else 0, mark) for mark in range(30)]
    first, odd, *rest = server.client["moody"].predict_many(images)
    assert odd.code == "model_error" and "one row for each image" in odd.message
    assert [each.data["result"] for each in (first, *rest)] == [0, *range(2, 30)]


def test_an_input_that_fails_or_kills_its_replica_harms_no_neighbour(server):
    images = [telling(RAISE if mark == 3 else CRASH if mark == 5 else 0, mark) for mark in range(12)]
    fewest = 2
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.client["moody"].predict_many, images, timeout=170)
        while not reply.done():
            fewest = min(fewest, len(server.pids("moody")))
            assert server.client["moody"].predict(telling(0, 99)).data == {"result": 99}
    answers = [
        each.code if isinstance(each, TagserveError) else each.data["result"] for each in reply.result()
    ]
    assert answers == [0, 1, 2, "model_error", 4, "model_error", *range(6, 12)] and fewest == 1
    server.wait_to_say("WARNING model=moody version=1 The replica with pid")
    (server.folder / f"ran-{CRASH}-5").unlink()
    with pytest.raises(TagserveError, match="crashed"):
        server.client["moody"].predict(images[5])
    assert not (server.folder / f"ran-{CRASH}-5").exists()


@pytest.mark.slow
def test_a_hung_model_and_a_dead_batching_loop_are_both_replaced(server):
    before = set(server.pids("moody"))
    with ThreadPoolExecutor() as pool, gate_closed(server):
        hung = pool.submit(server.client["moody"].predict, telling(WAIT), timeout=3)
        wait_until((server.folder / f"ran-{WAIT}-0").exists)
        server.client["moody"].predict(telling(END_BATCHING))  # on the replica that is not busy
        assert hung.exception().code == "deadline_exceeded"
        wait_until(lambda: len(set(server.pids("moody")) - before) == 2)
    assert server.client["moody"].predict(telling(0, 7)).data == {"result": 7}


@pytest.mark.slow
def test_serving_goes_on_while_the_controller_restarts_and_a_killed_router_comes_back(server):
    pids = server.pids("m")
    with Traffic(server.url, "m", access={"api_key": KEY, "ca_file": server.certificate}) as traffic:
        (controller,) = server.find("ServeController")
        server.kill(controller.pid)
        wait_until(lambda: set(server.find("ServeController")) - {controller})
        traffic.next_answers(200)
    (router,), (replica, _) = server.find("Router"), server.find("moody")
    replica.terminate()
    server.kill(router.pid)
    wait_until(lambda: not alive([router, replica]))
    wait_until(lambda: (reply := server.get("/readyz")) and reply.is_success)
    assert all(isinstance(each, list) for each in server.ask_each_protocol("m", png(0)).values())
    assert server.pids("m") == pids


@pytest.mark.slow
def test_a_short_soak(server):
    async def soak():
        async with connected(server.port, server.grpc_port, server.tcp_port, **server.access) as callers:
            return await mixed.send(callers, {"m": 1}, 3000, clients=16)

    outcomes = asyncio.run(soak())
    assert outcomes.keys() == {"right", "rightly refused"} and outcomes.total() == 3000
