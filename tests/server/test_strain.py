"""Small requests that take much memory, a log that can't be written, and processes that are told to end."""

import io
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support import models, toy
from tests.support.frames import frame, next_reply
from tests.support.images import encoded, pixels, png
from tests.support.inprocess import prepare_all
from tests.support.servers import Server, alive, wait_until

HOOKS = """
import multiprocessing, os, pathlib, subprocess, time

def ended_children():
    program = subprocess.Popen(["sleep", "20"])
    program.terminate()
    with multiprocessing.get_context("fork").Pool(1) as pool:  # whose end is a SIGTERM
        return [program.wait(), *pool.map(abs, [-1])]

def postprocess(outputs):
    folder = pathlib.Path(os.environ["STRAINED_FOLDER"])
    while (folder / "gate").exists():
        (folder / "waiting").touch()
        time.sleep(0.02)
    if (folder / "fail").exists():
        raise ValueError("unlucky")
    return ended_children() if (folder / "children").exists() else "answered"
"""


@contextmanager
def strained(folder, *flags):
    scale = "image: {scale: 0..1}\n"
    toy.write(folder / "models/small", 1, scale)
    toy.write(folder / "models/wide", 2, scale + "output: {kind: raw}", outputs=250_000)
    toy.write(folder / "models/open", 3, scale, side=None)
    models.write(toy.write(folder / "models/gated", 4, scale + "module: hooks.py") / "hooks.py", HOOKS)
    prepare_all(folder / "models", toy.ENVIRONMENT)
    environment = toy.ENVIRONMENT | {"STRAINED_FOLDER": str(folder)}
    with Server(
        folder / "models", "--log-format=json", "--no-dashboard", *flags, env=environment, wait=False
    ) as server:
        server.wait_to_say("The server has started", 600)
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--request-memory-mb=400", "--access-log=/dev/full"
    with strained(tmp_path_factory.mktemp("strained"), *flags) as server:
        yield server


def log(server, **fields):
    """Every line must be JSON."""
    lines = map(json.loads, server.output.rpartition("\n")[0].splitlines())
    return [line for line in lines if fields.items() <= line.items()]


def runs(server, name):
    with suppress(psutil.Error):  # short-lived helpers come and go
        return any(each.name() == name for each in server.family())


def gray(width, height, level=51):
    return encoded(Image.new("L", (width, height), level))


def number(prediction):
    return prediction.outputs["output_0"].flat[0]


@contextmanager
def held(server, count=4):
    """Requests that stay in flight until the block ends, and must then be answered."""
    (server.folder / "waiting").unlink(missing_ok=True)
    (server.folder / "gate").touch()
    with ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(server.client["gated"].predict_many, [png(0)] * count)
            wait_until((server.folder / "waiting").exists)
            yield
        finally:
            (server.folder / "gate").unlink()
        assert [each.data for each in reply.result()] == [{"result": "answered"}] * count


def test_what_can_never_fit_is_refused_with_the_limit_and_the_cure(server):
    forms = [("images", ("a.png", png(seed))) for seed in range(60)]
    reply = server.http.post("/predict/wide", files=forms)
    assert reply.status_code == 413
    assert all(word in reply.text for word in ("400 MB", "format=npy", "--request-memory-mb"))
    binary = np.load(io.BytesIO(server.http.post("/predict/wide?format=npy", files=forms).content))
    expected = [pixels(seed).mean() / 255 + 2 + np.arange(250_000) for seed in range(60)]
    np.testing.assert_allclose(binary, expected, rtol=1e-6)

    for tag, image in (
        ("small", gray(7_000_000, 1)),
        ("small", gray(8000, 8000)),
        ("open", gray(3000, 3000)),
    ):
        huge, neighbour = server.client[tag].predict_many([image, gray(16, 16)])
        assert huge.code == "too_large" and "--request-memory-mb" in huge.message
        assert number(neighbour) % 1 == pytest.approx(0.2, abs=1e-5)


def test_large_inputs_and_replies_wait_their_turn_and_their_memory_goes_back(server):
    (replica,) = server.find("open")
    before = replica.memory_info().rss

    def large_input(level):
        return number(server.client["open"].predict(gray(2000, 2000, level))) - 3

    def large_reply(level):
        return number(server.client["wide"].predict_many([gray(16, 16, level)] * 30)[-1]) - 2

    most = before
    with ThreadPoolExecutor(11) as pool:
        asked = [
            (ask, level) for ask, count in ((large_input, 8), (large_reply, 3)) for level in range(count)
        ]
        replies = [pool.submit(*each) for each in asked]
        while not all(reply.done() for reply in replies):
            most = max(most, replica.memory_info().rss)
            assert number(server.client["small"].predict(gray(16, 16))) == pytest.approx(1.2)
    assert [each.result() for each in replies] == pytest.approx([level / 255 for _, level in asked], abs=1e-5)
    assert 150 * 2**20 < most - before < 500 * 2**20
    wait_until(lambda: replica.memory_info().rss < before + 100 * 2**20)
    assert large_input(51) == pytest.approx(0.2, abs=1e-5)


def test_a_failed_request_leaves_a_line_and_repeats_are_summed_up(server):
    (server.folder / "fail").touch()
    try:
        for count in range(20):
            server.http.post("/predict/gated", content=png(0), headers={"x-request-id": f"order-{count}"})
    finally:
        (server.folder / "fail").unlink()
    about = {"level": "error", "model": "gated", "version": 1, "outcome": "model_error"}
    wait_until(lambda: log(server, **about, request_id="order-19"))
    lines = log(server, **about)
    assert lines[0]["request_id"] == "order-0" and "ValueError: unlucky" in lines[0]["message"]
    summed = [int(each["message"].split()[0]) if "more like this" in each["message"] else 1 for each in lines]
    assert sum(summed) == 20 > len(lines)


def test_a_hook_can_end_the_processes_that_it_starts(server):
    (server.folder / "children").touch()
    try:
        assert server.client["gated"].predict(png(0)).data == {"result": [-15, 1]}
    finally:
        (server.folder / "children").unlink()


def test_an_access_log_that_can_t_be_written_is_reported_and_stops_nothing(server):
    assert all(server.http.get("/healthz").is_success for _ in range(500))
    wait_until(lambda: any("No space left" in each["message"] for each in log(server, level="error")))


def test_callers_wait_while_a_killed_router_is_replaced(server):
    (router,) = server.find("Router")
    server.kill(router.pid)
    wait_until(lambda: not alive([router]))
    with server.open(server.tcp_port) as tcp, tcp.makefile("rb") as replies:
        tcp.sendall(frame(1, "small", png(0)))
        assert httpx.post(
            f"{server.url}/predict/small", content=png(0), timeout=120, trust_env=False
        ).is_success
        assert next_reply(replies)[:2] == (1, 200)
    server.wait_to_say("A router has ended.")


@pytest.mark.slow
def test_a_router_finishes_its_requests_on_sigterm_and_is_replaced(server):
    (router,) = server.find("Router")

    def is_listening():
        return any(each.laddr.port == server.port and not each.raddr for each in router.net_connections())

    with held(server):
        router.terminate()
        wait_until(lambda: not is_listening())
    assert httpx.get(f"{server.url}/readyz", timeout=120, trust_env=False).is_success
    wait_until(lambda: not alive([router]))


def test_sigterm_to_every_process_at_once_drains_and_ends_cleanly(server):
    """As systemd sends it. This ends the server, so it comes last."""
    family = alive(server.family())

    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    with held(server):
        for process in (*family, server.process):
            process.terminate()
        wait_until(is_refused)
        with pytest.raises(subprocess.TimeoutExpired):  # longer than a process takes to act on its own
            server.process.wait(4)
    assert server.process.wait(60) == 0 and alive(family) == []
    assert log(server)[-1]["message"] == "The server has stopped."


@pytest.mark.slow
def test_sigterm_while_ray_starts_ends_cleanly(tmp_path):
    toy.write(tmp_path / "small", 1)
    with Server(tmp_path, env=toy.ENVIRONMENT, wait=False) as server:
        wait_until(lambda: runs(server, "gcs_server"))
        server.process.terminate()
        assert server.process.wait(120) == 0 and "The server has stopped." in server.output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_the_server_ends_with_the_reason_when_ray_dies_under_it(tmp_path, name):
    with strained(tmp_path) as server:
        family = server.family()
        server.kill(next(each.pid for each in family if each.name() == name))
        assert server.process.wait(60) == 1
        assert f"Ray's {name} process has died" in log(server, level="critical")[0]["message"]
        wait_until(lambda: not alive(family), 60, lambda: [each.cmdline() for each in alive(family)])
