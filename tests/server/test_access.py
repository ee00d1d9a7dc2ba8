"""Keys, TLS, CORS, slow callers, and what replies and logs give away."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

import httpx
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from benchmarks.soak.callers import Refused
from serve_app import Client, TagserveError
from tests.support.frames import all_replies, frame
from tests.support.guarded import ADMIN_KEY, KEY, ORIGIN, RAISE, telling
from tests.support.images import encoded, pixels, png
from tests.support.servers import wait_until
from tests.support.stubs import Stubs, refused


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def statuses(outcomes):
    return [each.args[0] if isinstance(each, Refused) else each for each in outcomes.values()]


def test_every_protocol_answers_a_key_over_tls_and_refuses_a_stranger(guarded):
    answers = guarded.ask_each_protocol("m", png(0))
    np.testing.assert_allclose(list(answers.values()), [[1 + pixels(0).mean() / 255]] * 6, atol=1e-4)
    assert statuses(guarded.ask_each_protocol("m", png(0), key=None)) == [
        401,
        401,
        "UNAUTHENTICATED",
        401,
        "UNAUTHENTICATED",
        401,
    ]
    with pytest.raises(Refused, match="not valid"):
        guarded.ask_each_protocol("m", png(0), key=KEY[:-1])
    with Stubs(guarded.grpc, guarded.certificate, metadata=[("x-api-key", KEY + "x")]) as stubs:
        assert "not valid" in refused(lambda: stubs.predict("m", image=[png(0)]), "UNAUTHENTICATED")
        assert health_pb2_grpc.HealthStub(stubs.channel).Check(health_pb2.HealthCheckRequest()).status == 1


def test_a_stranger_sees_only_health_and_empty_pages(guarded):
    with httpx.Client(base_url=guarded.url, verify=guarded.tls, trust_env=False) as stranger:
        for path in ("/healthz", "/readyz", "/v2/health/ready", "/docs", "/"):
            assert stranger.get(path).status_code == 200 and "moody" not in stranger.get(path).text
        for path in (
            "/models",
            "/models/none",
            "/metrics",
            "/v1/models/m",
            "/v2",
            "/V2/health/ready",
            "/nowhere",
        ):
            assert stranger.get(path).status_code == 401
        assert stranger.get("/models", headers={"x-api-key": KEY}).is_success


def test_nothing_is_answered_without_tls(guarded):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{guarded.port}/healthz", trust_env=False)
    with Stubs(guarded.grpc, metadata=bearer(KEY).items()) as stubs:
        refused(lambda: stubs.predict("m", image=[png(0)]), "UNAVAILABLE")
    with (
        pytest.raises(TagserveError, match="CERTIFICATE_VERIFY_FAILED"),
        Client(guarded.url, api_key=KEY) as client,
    ):
        client.models()


def test_only_an_admin_key_changes_what_is_served(guarded):
    load = "/v2/repository/models/m/load"
    assert [guarded.http.post(load, headers=bearer(key)).status_code for key in ("x", KEY, ADMIN_KEY)] == [
        401,
        403,
        200,
    ]
    with Stubs(guarded.grpc, guarded.certificate, metadata=list(bearer(KEY).items())) as stubs:
        assert "admin key" in refused(stubs.reload, "PERMISSION_DENIED")


def test_cors_is_for_named_origins_only(guarded):
    def allowed(origin):
        asking = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        before = httpx.options(
            f"{guarded.url}/predict/m", headers=asking, verify=guarded.tls, trust_env=False
        )
        replies = before, guarded.http.post("/predict/m", content=b"x", headers={"origin": origin})
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    assert (allowed(ORIGIN), allowed(f"{ORIGIN}.evil")) == ([ORIGIN] * 2, [None] * 2)


def test_size_limits_hold_on_every_protocol(guarded):
    too_long = guarded.ask_each_protocol("m", png(0) + bytes(2**20))
    assert statuses(too_long) == [413, 413, "RESOURCE_EXHAUSTED", 413, "RESOURCE_EXHAUSTED", 413]
    assert "--max-body-mb" in guarded.http.post("/predict/m", content=iter([bytes(2**19)] * 3)).text
    bomb = guarded.ask_each_protocol("m", encoded(Image.new("1", (9000, 9000))))
    assert all("--max-megapixels" in str(each) for each in bomb.values())


def test_slow_and_silent_callers_are_cut_off_and_told_why(guarded):
    def what_comes(port, opening, drip=b""):
        with guarded.open(port) as connection:
            connection.sendall(opening)
            connection.settimeout(0.25)
            received, deadline = b"", time.monotonic() + 60
            while time.monotonic() < deadline:
                try:
                    if not (data := connection.recv(4096)):
                        return received
                    received += data
                except TimeoutError:
                    with suppress(OSError):
                        connection.sendall(drip * (not received))
                except OSError:
                    return received
        raise AssertionError(f"still open after {opening}")

    post = f"POST /predict/m HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: 9999\r\n\r\n".encode()
    hello = frame(1, "", KEY.encode())
    cases = [
        (b"", guarded.port, b""),
        (b"--header-timeout", guarded.port, b"GET / HTTP/1.1\r\nslow: ", b"a"),
        (b"64 kB", guarded.port, b"GET / HTTP/1.1\r\nlong: " + b"a" * 2**16),
        (b"--idle-timeout", guarded.port, post),
        (b"--idle-timeout", guarded.port, post, b"a"),
        (b"unauthenticated", guarded.port, post.replace(b"x-api", b"no"), b"a"),
        (b"", guarded.tcp_port, b""),
        (b"--header-timeout", guarded.tcp_port, hello + b"\0"),
        (b"--idle-timeout", guarded.tcp_port, hello + frame(2, "m", bytes(9999))[:20], b"a"),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        for (says, *_), received in zip(
            cases, pool.map(lambda case: what_comes(*case[1:]), cases), strict=True
        ):
            assert says in received


def test_replies_hold_no_trace_or_path_and_logs_no_key_or_image(guarded):
    failed = guarded.http.post(
        "/predict/moody?top_k=1", content=telling(RAISE), headers={"x-request-id": "mine-1"}
    )
    assert (failed.status_code, failed.headers["x-request-id"]) == (
        500,
        "mine-1",
    ) and "FileNotFoundError" in failed.text
    for reply in (failed, guarded.http.get("/models")):
        assert not any(
            part in reply.text for part in ("Traceback", "/secret", str(guarded.folder), "site-packages")
        )
    image = base64.b64encode(png(3)).decode()
    guarded.http.post(f"/v1/models/m:predict?key={KEY}", json={"instances": [{"b64": image}]})
    hostile = guarded.http.get('/models/%0A{"a":1}', headers={"x-request-id": '"\\'})
    assert '"' not in hostile.headers["x-request-id"]
    with guarded.open(guarded.tcp_port) as connection:
        connection.sendall(frame(1, "", b"wrong-" + KEY.encode()))
        assert all_replies(connection.makefile("rb"))[0][1] == 401

    def since_mine():
        """A thread writes the log after the replies have gone, and other tests have written in it too."""
        lines = map(json.loads, (guarded.folder / "access.log").read_text().split("\n")[:-1])
        return list(dropwhile(lambda each: each["id"] != "mine-1", lines))

    wait_until(
        lambda: ("tcp", "unauthenticated") in [(each["protocol"], each["outcome"]) for each in since_mine()]
    )
    (line,) = (each for each in since_mine() if each["id"] == "mine-1")
    assert (line["model"], line["version"], line["outcome"], line["client"]) == (
        "moody",
        1,
        "model_error",
        "127.0.0.1",
    )
    logs = [
        guarded.folder / "access.log",
        *(path for path in Path(guarded.printed("Logs")).rglob("*") if path.is_file()),
    ]
    private = (guarded.folder / "key.pem").read_text().splitlines()[1]
    for text in (guarded.output.encode(), *(path.read_bytes() for path in logs)):
        assert not any(secret.encode() in text for secret in (KEY, ADMIN_KEY, private, image[100:140]))
