"""Two routers, a killed one, a killed Supervisor and a full disk lose no label and fail no request."""

import itertools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support import captures, retraining, servers, toy
from tests.support.images import png
from tests.support.servers import Server, wait_until


@pytest.mark.slow
def test_every_label_that_was_taken_is_there_in_the_end(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    on_a_small_disk = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=32m none "$0" && exec "$@"',
        str(disk),
    ]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"]).returncode:
        pytest.skip("a private file system can't be mounted here")
    monkeypatch.setattr(servers, "TAGSERVE", on_a_small_disk + servers.TAGSERVE)
    settings = f"{retraining.SETTINGS}capture: {{to: {disk}, sample: 1, max_mb: 12}}"
    toy.write(tmp_path / "models/m", 0, settings, centres=retraining.GOOD)
    seeds, taken, routers = itertools.count(), {}, set()

    def call(number):
        """On a new connection. Every tenth image gets feedback too."""
        image, label = png(next(seeds), 48, 48), retraining.LABELS[number % 6]
        reply = http.post("/predict/m", content=image).raise_for_status()
        routers.add(reply.headers["x-request-id"].partition("-")[0])
        if number % 10 == 0:
            http.post("/feedback/m", params={"label": label}, content=image).raise_for_status()
            taken[image] = label

    def call_through_a_kill(number):
        if number == 100:
            server.kill(server.find("Router")[0].pid)
        with suppress(httpx.TransportError):  # a request inside the router that dies has no reply
            call(number)

    with (
        Server(tmp_path / "models", "--routers-per-node", 2, "--no-dashboard", env=toy.ENVIRONMENT) as server,
        httpx.Client(
            base_url=server.url, headers={"connection": "close"}, trust_env=False, timeout=120
        ) as http,
        ThreadPoolExecutor(8) as pool,
    ):
        kept = Path(f"/proc/{server.process.pid}/root{disk}/m")
        wait_until(lambda: list(pool.map(call, range(100))) and len(routers) == 2)
        list(pool.map(call_through_a_kill, range(1200)))
        wait_until(lambda: len(server.find("Router")) == 2)
        server.kill(server.find("Supervisor")[0].pid)
        wait_until(lambda: http.get("/captures/m").is_success)
        with suppress(OSError), (kept.parent / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(2**16)):
                pass
        list(pool.map(call, range(600)))
        wait_until(lambda: server.metric("captured_images_total", outcome="dropped"))

        shown = http.get("/captures/m", params={"reason": "sample"}).json()["images"]
        given = {each["id"]: {"label": "mid"} for each in shown if not each["label"]}
        reviewed = (
            http.post("/captures/m/labels", json={"labels": given}).raise_for_status().json()["labelled"]
        )
        assert reviewed and captures.labels(kept) == dict.fromkeys(reviewed, "mid")
        for image, label in taken.items():
            assert [each["label"] for each in captures.records(kept, image) if "by" in each] == [label]
            assert (kept / f"labelled/{captures.id_of(image)}.png").read_bytes() == image
        for path in kept.glob("*/[!.]*"):
            with suppress(FileNotFoundError):
                data = path.read_bytes()
                assert json.loads(data) if path.suffix == ".json" else captures.id_of(data) == path.stem
