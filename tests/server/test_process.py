"""Starting, stopping, and what the server does on the network."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from deployments.contract.options import ServerOptions
from serve_app import TagserveError, serve_models
from serve_app.cli import run
from serve_app.launch.checks import Launch
from tests.support import downloads, models, toy
from tests.support.images import png
from tests.support.servers import Server, alive, ray_token, tagserve_process, wait_until


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def test_the_start_message_has_models_addresses_and_a_curl_line_and_no_noise(zoo):
    assert f"curl --data-binary @photo.jpg {zoo.url}/predict/" in zoo.output
    assert re.search(r"shapes +1 +ready", zoo.output) and zoo.printed("HTTP") == zoo.url
    assert not re.search(r"pid=|[IWE]0000|Traceback|oneDNN", zoo.output.partition("Try: curl")[0])
    assert re.search(r"(?m)^20\d\d-\S+ INFO model=shapes version=1 shapes v1: ready$", zoo.output)


def test_every_model_shows_in_ray_s_dashboard_behind_its_token(zoo):
    url = f"{zoo.printed('Dashboard')}/api/serve/applications/"
    token = ray_token()
    assert httpx.get(url, trust_env=False).status_code == 401
    apps = httpx.get(url, headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=60).json()[
        "applications"
    ]
    serving = {model["app"] for model in zoo.client.models().values() if model["state"] == "ready"}
    assert set(apps) == serving | {"tagserve"} and zoo.model("shapes")["app"].startswith(
        "tagserve.shapes.v1."
    )


def test_nothing_listens_or_connects_beyond_loopback(zoo):
    sockets = [each for process in alive(zoo.family()) for each in process.net_connections("inet")]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > len(zoo.client.models())
    assert [
        each for each in sockets if not all(is_loopback(side.ip) for side in (each.laddr, each.raddr) if side)
    ] == []


def test_only_those_who_use_them_load_the_large_libraries(zoo):
    def loaded(process):
        paths = " ".join(each.path for each in process.memory_maps())
        return {name for name in ("libtensorflow", "/cv2/", "/llvmlite/", "libopenvino") if name in paths}

    others = [each for title in ("Router", "Supervisor", "ServeController") for each in zoo.find(title)]
    assert [loaded(each) for each in (psutil.Process(zoo.process.pid), *others)] == [set()] * 4
    assert "libtensorflow" not in loaded(*zoo.find("shapes")) and "libtensorflow" in loaded(
        *zoo.find("exported")
    )


@pytest.mark.slow
def test_no_connection_is_even_attempted_from_start_to_stop(numbered, tmp_path):
    """Traced in a network namespace, so that a regression still reaches nobody."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if (
        not (shutil.which("strace") and shutil.which("unshare"))
        or subprocess.run([*isolated, "true"]).returncode
    ):
        pytest.skip("needs strace, ip, and the right to make a network namespace")
    numbered(1, tmp_path / "models/m")
    models.write(tmp_path / "models/m/model.yaml", "engine: openvino")  # or timing would decide
    downloads.onnx_file(tmp_path / "models/o.onnx")
    (tmp_path / "models/t.tflite").write_bytes(downloads.tflite(models.classifier()))
    (tmp_path / "a.png").write_bytes(png(0))
    script = "import httpx, serve_app\nwith serve_app.serve_models('models', dashboard=True) as s: print(bool(httpx.get(s.url + '/models').json()['dashboard']), s['m'].predict('a.png').version, s['m'].describe()['engine'], s['o'].predict('a.png').version, s['t'].predict('a.png').version)"
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", "trace"]
    # With no opt-out, and a fresh cache so that the prepare process runs too.
    quiet = ("RAY_", "ORT_", "DO_NOT_TRACK", "CI", "TAGSERVE_CACHE", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(quiet)} | {
        "HOME": str(tmp_path)
    }
    result = subprocess.run(
        [*isolated, *trace, sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.stdout.split() == ["True", "1", "openvino", "1", "1"], result.stderr
    targets = set(re.findall(r'port=htons\((\d+)\).*?"([\da-f.:]+)"', (tmp_path / "trace").read_text()))
    assert len(targets) > 5
    assert [(port, host) for port, host in targets if port == "53" or not is_loopback(host)] == []


def test_a_port_in_use_is_a_one_line_error(zoo):
    result = tagserve_process("run", zoo.models, "--http-port", zoo.port, "--grpc-port", 0, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(rf"Error: Port {zoo.port} on 127.0.0.1 is in use\..*\n", result.stderr)
    with pytest.raises(TagserveError, match="in use"), serve_models(zoo.models, http_port=zoo.port):
        pass


def test_serve_models_takes_the_flags_of_the_launch_and_a_config(zoo, tmp_path):
    (config := tmp_path / "a.yaml").write_text(
        f"models: {zoo.models}\ndashboard-port: {zoo.port}\nname: mine"
    )
    for flags, said in (
        ({"config": config, "replace": True}, f"Port {zoo.port} on 127.0.0.1 is in use"),
        ({"config": config, "dashboard_port": 0}, "dashboard_port: Input should be greater"),
    ):
        with pytest.raises(TagserveError, match=said), serve_models(**flags):
            pass
    assert {each.name for each in run.command.params} == {
        *ServerOptions.model_fields,
        *Launch.model_fields,
        "config",
    }


@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGTERM"])
@pytest.mark.slow
def test_a_second_server_finishes_its_requests_on_a_signal_and_leaves_nothing(zoo, gated, stop):
    with Server(gated / "models") as server, ThreadPoolExecutor(8) as pool:
        family = server.family()
        (gated / "waiting").unlink(missing_ok=True)
        (gated / "gate").touch()
        try:
            reply = pool.submit(server.client["m"].predict_many, [png(0)] * 8)
            wait_until((gated / "waiting").exists)
            os.killpg(server.process.pid, signal.SIGINT) if stop == "Ctrl-C" else server.process.terminate()
            wait_until(lambda: httpx_refused(server.url))
        finally:
            (gated / "gate").unlink()
        assert [each.data for each in reply.result()] == [{"result": "answered"}] * 8
        assert server.process.wait(60) == 0 and alive(family) == []
        assert server.output.splitlines()[-1].endswith("The server has stopped.")
    assert zoo.client["shapes"].predict(png(0)).classes


def httpx_refused(url):
    try:
        httpx.get(f"{url}/healthz", trust_env=False)
    except httpx.TransportError:
        return True
    return False


@pytest.mark.slow
def test_children_end_when_the_server_is_killed_outright(gated):
    with Server(gated / "models") as server:
        family = server.family()
        server.process.kill()
        wait_until(lambda: not alive(family), 60, lambda: [each.cmdline() for each in alive(family)])


@pytest.mark.slow
def test_a_second_server_keeps_its_token_its_logs_and_its_temporary_files(zoo, tmp_path):
    toy.write(tmp_path / "models/m", 1)
    inherited = toy.ENVIRONMENT | {"RAY_AUTH_MODE": "disabled", "TAGSERVE_DISABLE": "ray-tuning"}
    with (
        tempfile.TemporaryDirectory() as temporary,
        Server(tmp_path / "models", env=inherited | {"TMPDIR": temporary}) as server,
    ):
        logs = f"{server.printed('Dashboard')}/api/v0/logs?node_id={server.model('m')['replicas'][0]['node']}"
        assert httpx.get(logs, trust_env=False).status_code == 401
        token = {"authorization": f"Bearer {ray_token()}"}
        wait_until(lambda: "raylet" in httpx.get(logs, headers=token, trust_env=False, timeout=60).text)

        if shutil.which("systemd-tmpfiles"):
            (stray := Path(temporary, "stray")).touch()
            (rules := tmp_path / "rules.conf").write_text(f"d {temporary} - - - 0\n")
            subprocess.run(["systemd-tmpfiles", "--clean", rules], check=True)
            assert not stray.exists() and list(Path(temporary).glob("tagserve-*/running"))
            assert Path(server.printed("Logs"), "raylet.out").exists()
