"""Folders, buckets and caches that fail, models that hang, and a crowd of models."""

import http.client
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest

from deployments.machine.hardware import usable_cores
from tests.server.test_sharing import bucket  # noqa: F401
from tests.support import servers, toy
from tests.support.images import png
from tests.support.servers import Server, alive, tagserve_process, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("storage")
    (root / "models").mkdir()
    (root / "models/.loop").symlink_to(".loop")
    environment = toy.ENVIRONMENT | {"TAGSERVE_CACHE": str(root / "cache")}
    with Server(root / "models", "--poll-seconds", 0.1, env=environment) as server:
        yield server


def warning(server):
    return " ".join(server.get("/models").json().get("warnings", []))


def reason(server, tag):
    return (server.model(tag) or {}).get("reason") or ""


def repoint(link, target):
    link.with_name(".new").symlink_to(target)
    link.with_name(".new").rename(link)


def test_hung_prepares_end_with_their_models_and_an_unwritable_cache_passes(server, tmp_path):
    hung = [f"hung{number}" for number in range(min(4, usable_cores()))]
    for tag in hung:
        toy.write(tmp_path / tag, 1, "module: hangs.py")
        code = f"import os, signal\nos.mkdir(f'{tmp_path}/{tag}.{{os.getpid()}}')\nsignal.pause()"
        (tmp_path / tag / "hangs.py").write_text(code)
        (tmp_path / tag).rename(server.models / tag)
    wait_until(lambda: len(list(tmp_path.glob("hung*"))) == len(hung))
    processes = [psutil.Process(int(each.suffix[1:])) for each in tmp_path.glob("hung*")]
    toy.write(server.models / "next", 1)
    wait_until(lambda: "waiting for its turn to be prepared, behind hung" in reason(server, "next"))

    snapshots = server.models.with_name("cache") / "snapshots"
    moved = snapshots.rename(tmp_path / "snapshots")
    snapshots.write_text("no folder")
    for tag in hung:
        shutil.rmtree(server.models / tag)
    wait_until(lambda: not alive(processes))
    wait_until(lambda: "The cache folder can't be written" in reason(server, "next"))
    repoint(snapshots, moved)
    server.wait_for("next", (1, "ready"))


def test_a_version_that_can_t_be_read_keeps_serving(server, tmp_path):
    toy.write(tmp_path / "m/1", 1)
    (tmp_path / "m/2").symlink_to(toy.write(tmp_path / "two", 1))
    folder = (tmp_path / "m").rename(server.models / "m")
    server.wait_for("m", (2, "ready"))
    pids = server.pids("m")
    repoint(folder / "2", "x" * 300)  # a name that is too long fails even for root
    wait_until(lambda: "m/2 can't be read" in warning(server))
    (server.models / "later.h5").write_text("It shows once further scans have run.")
    wait_until(lambda: server.model("later"))
    assert server.states("m") == [(2, "ready")]
    repoint(folder / "2", tmp_path / "two")
    wait_until(lambda: not warning(server))
    assert server.pids("m") == pids


def test_an_unwritable_cache_fails_the_launch(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TAGSERVE_CACHE", str(tmp_path / "file/cache"))
    result = tagserve_process("run", tmp_path, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode and "The cache folder can't be written (Not a directory)" in line


def test_idle_models_load_in_turns_and_one_that_is_asked_for_goes_first(server, tmp_path):
    tags = [f"idle{number:02}" for number in range(60)]
    for tag in tags:
        toy.write(tmp_path / tag, 1, "replicas: {min: 0, idle_seconds: 1}")
    for tag in tags:
        (tmp_path / tag).rename(server.models / tag)
    try:
        wait_until(lambda: "waiting for its turn" in reason(server, tags[-1]))
        wait_until(lambda: server.http.post(f"/predict/{tags[-1]}", content=png(0)).is_success)
        assert sum("waiting for its turn" in reason(server, tag) for tag in tags) > 5
    finally:
        for tag in tags:
            shutil.rmtree(server.models / tag)


# Stands in for a converter that writes a copy of the weights, and says little when it can't.
GREEDY = """
from tests.support import toy

class Greedy(toy.ToyEngine):
    name, title = "greedy", "Greedy"

    def build(self, snapshot, device, folder):
        try:
            (folder / "copy").write_bytes(bytes(snapshot.manifest.weight_bytes))
        except OSError:
            (folder / "copy").unlink()
            raise RuntimeError("iostream error") from None
        return super().build(snapshot, device, folder)

ENGINES = [Greedy()]
"""


def test_a_full_disk_is_named_and_is_no_verdict_on_an_engine(tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    script = 'mount -t tmpfs -o size=64m none "$0" && exec "$@"'
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", script, str(cache)]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"]).returncode:
        pytest.skip("a private file system can't be mounted here")
    monkeypatch.setattr(servers, "TAGSERVE", on_a_small_disk + servers.TAGSERVE)
    (tmp_path / "greedy.py").write_text(GREEDY)
    (tmp_path / "models").mkdir()
    environment = {
        "TAGSERVE_CACHE": str(cache),
        "TAGSERVE_PLUGINS": "greedy,tests.support.toy",
        "PYTHONPATH": f"{toy.ENVIRONMENT['PYTHONPATH']}:{tmp_path}",
    }
    with Server(tmp_path / "models", "--poll-seconds", 0.1, env=environment) as server:
        filler = Path(f"/proc/{server.process.pid}/root{cache}/filler")
        filler.write_bytes(bytes(56 * 2**20))
        toy.write(server.models / "engine", 1, megabytes=16)
        toy.write(server.models / "hook", 1, "module: writes.py")
        (server.models / "hook/writes.py").write_text(
            "import tempfile\nwith tempfile.TemporaryFile() as file:\n    file.write(bytes(2**24))"
        )
        for tag in ("engine", "hook"):
            wait_until(
                lambda tag=tag: "(No space left on device). Free some" in reason(server, tag),
                explain=lambda: server.output,
            )
        filler.unlink()
        for tag in ("engine", "hook"):
            server.wait_for(tag, (1, "ready"))
        assert "iostream" not in str(server.model("engine"))


class OnePrefix(BaseHTTPRequestHandler):
    """Answers as S3 does to credentials for team/models/*, and refuses to list `server.failing`."""

    def do_GET(self):
        url = urlsplit(self.path)
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, headers=dict(self.headers))
        reply = upstream.getresponse()
        status, headers, body = reply.status, reply.getheaders(), reply.read()
        upstream.close()
        allowed = prefix.startswith("models/") or (url.path.startswith("/team/models/") and status != 404)
        if not allowed or prefix == self.server.failing:
            self.server.refused.append(prefix)
            code = "NoSuchKey" if allowed else "AccessDenied"
            body = f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()
            status, headers = 404 if allowed else 403, [("Content-Length", str(len(body)))]
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_HEAD(self):
        self.do_GET()


@pytest.mark.parametrize("configured", [False, True], ids=["a folder", "a config file"])
def test_a_bucket_with_credentials_for_one_prefix_and_a_listing_that_fails(bucket, tmp_path, configured):  # noqa: F811
    s3, environment = bucket
    files = {f"m/{n}/weights": (toy.write(tmp_path, n, outputs=2) / "weights").read_text() for n in (1, 2)}
    files |= {"": "", "m/labels.txt": "no\nyes", "m/model.yaml": "versions: all"}
    files["c"] = "model_config_list { config { name: 'm' base_path: 's3://team/models/m' } }"
    for name, text in files.items():
        s3.put_object(Bucket="team", Key=f"models/{name}", Body=text.encode())
    with ThreadingHTTPServer(("127.0.0.1", 0), OnePrefix) as gate:
        gate.upstream, gate.failing, gate.refused = urlsplit(environment["AWS_ENDPOINT_URL"]).netloc, None, []
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        environment |= toy.ENVIRONMENT | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{gate.server_port}"}
        where = (None, "--model_config_file=s3://team/models/c") if configured else ("s3://team/models",)
        with Server(*where, "--poll-seconds", 0.1, env=environment) as server:
            pids = server.pids("m")
            for gate.failing in ("models/m/", "models/m/2/"):
                wait_until(lambda: gate.refused.count(gate.failing) > 6)
                assert "can't be read" in warning(server)
                assert server.states("m") == [(2, "ready"), (1, "ready")]
                assert server.client["m"].predict(png(0)).version == 2
            gate.failing = None
            wait_until(lambda: not warning(server))
            assert server.pids("m") == pids
        gate.shutdown()
