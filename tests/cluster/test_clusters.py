"""On Ray clusters that somebody else started."""

import os
import re
import signal

import httpx
import psutil
import pytest
import yaml

from serve_app.launch.cluster import free_port
from tests.support import logical_cards, models
from tests.support.clusters import BIN, RayCluster, can_hide_folders, watching
from tests.support.data import ROOT
from tests.support.images import png
from tests.support.servers import Server, tagserve_process, wait_until
from tests.support.traffic import Traffic

pytestmark = pytest.mark.slow

STRANGER = "serve.run(serve.deployment(lambda: 1, name='x', ray_actor_options={'num_cpus': 0}).bind(), name='tagserve.other', route_prefix=None)"


def slow_model(folder, replicas):
    """20 ms an image without using a core, so that a backlog builds on a small machine."""
    models.numbered(folder / "model.keras", 1)
    models.write(folder / "model.yaml", f"module: hooks.py\nreplicas: {replicas}")
    models.write(
        folder / "hooks.py",
        "import time\ndef postprocess(outputs):\n    time.sleep(0.02)\n    return {'outputs': outputs}",
    )


def nodes_of(server, tag):
    return [replica["node"] for replica in server.model(tag)["replicas"]]


def test_load_takes_a_model_across_nodes_and_back_and_losing_one_fails_no_request(tmp_path):
    slow_model(tmp_path / "m", "{min: 1, max: 3, idle_seconds: 5}")
    with RayCluster() as cluster:
        cluster.start_head("--num-cpus=0")
        workers = dict(
            cluster.add_worker("--num-cpus=1", hide=tmp_path if can_hide_folders() else None)
            for _ in range(3)
        )
        with Server(tmp_path, "--address", cluster.address, "--routers", "one", env=cluster.env) as server:
            assert len(nodes_of(server, "m")) == 1
            with Traffic(server.url, "m", clients=48, pause=0):
                wait_until(
                    lambda: set(nodes_of(server, "m")) == workers.keys(), 240, lambda: server.model("m")
                )
            wait_until(lambda: len(nodes_of(server, "m")) == 1)

            with Traffic(server.url, "m", pause=0.3) as traffic:
                traffic.next_answers()
                lost = nodes_of(server, "m")[0]
                cluster.lose(workers[lost])
                wait_until(lambda: set(nodes_of(server, "m")) - {lost})
                traffic.next_answers()


def test_a_joined_cluster_spreads_four_replicas_gets_a_router_per_node_and_is_left_clean(tmp_path):
    models.telling_its_card(tmp_path / "m")
    with RayCluster() as cluster:
        cluster.env |= logical_cards.ENVIRONMENT
        cluster.start_head("--num-cpus=0")
        cluster.add_worker("--num-cpus=1", "--num-gpus=4")
        cluster.python(f"serve.start(proxy_location='Disabled'); {STRANGER}")
        with Server(tmp_path, "--address", cluster.address, env=cluster.env) as server:
            wait_until(lambda: len(server.pids("m")) == 4, 300)  # a slow start serves with fewer
            answers = server.client["m"].predict_many([png(0)] * 256)
            assert {each.data["result"] for each in answers} == {"0", "1", "2", "3"}

            def router_nodes():
                app = cluster.api("/api/serve/applications/")["applications"]["tagserve"]
                return {
                    each["node_id"]
                    for each in app["deployments"]["Router"]["replicas"]
                    if each["state"] == "RUNNING"
                }

            wait_until(lambda: router_nodes() == cluster.nodes())
            # The routers share a port here, so each new connection reaches one at random.
            server.http.headers["connection"] = "close"
            assert all(server.http.post("/predict/m", content=png(0)).is_success for _ in range(40))
            wait_until(lambda: all(server.metric("images_total") == 296 for _ in range(12)))
            assert (
                len(set(re.findall(r'images_total.*router="(\w+)"', server.http.get("/metrics").text))) == 2
            )
            second = tagserve_process(
                "run",
                tmp_path,
                "--address",
                cluster.address,
                "--http-port",
                free_port(),
                env=os.environ | cluster.env,
                check=False,
            )
            assert second.returncode == 1 and "already has an app named 'tagserve'" in second.stderr
        assert cluster.apps() == {"tagserve.other": "RUNNING"}


def test_serve_deploy_of_the_shipped_config_and_its_redeployment_and_deletion(numbered, tmp_path):
    numbered(1, tmp_path / "first/a")
    numbered(2, tmp_path / "second/b")
    server, proxy = watching(free_port()), free_port()
    config = yaml.safe_load((ROOT / "deploy/serve.yaml").read_text())
    config["http_options"]["port"] = proxy

    def deploy(folder):
        config["applications"][0]["args"] |= {
            "models": str(tmp_path / folder),
            "http_port": server.port,
            "grpc_port": 0,
        }
        cluster.deploy(config)

    with RayCluster() as cluster:
        cluster.start_head("--num-cpus=2", "--num-gpus=1")
        deploy("first")
        server.wait_for("a", (1, "ready"))
        cluster.python(STRANGER)
        for url in (server.url, f"http://127.0.0.1:{proxy}"):
            reply = httpx.post(f"{url}/predict/a", content=png(0), trust_env=False, timeout=60)
            assert int(reply.json()["predictions"][0]["outputs"]["output_0"][0]) == 1

        deploy("second")
        server.wait_for("b", (1, "ready"))
        wait_until(lambda: cluster.apps().keys() == {"tagserve", "tagserve.other", server.model("b")["app"]})
        cluster.python("serve.delete('tagserve')")
        assert cluster.apps() == {"tagserve.other": "RUNNING"}


def test_serve_run_starts_the_same_graph(numbered, tmp_path):
    numbered(3, tmp_path / "m")
    server = watching(free_port())
    with RayCluster() as cluster:
        cluster.start_head("--num-cpus=2")
        cluster.python(f"serve.start(http_options={{'host': '127.0.0.1', 'port': {free_port()}}})")
        arguments = [f"models={tmp_path}", f"http_port={server.port}", "grpc_port=0"]
        process = cluster.spawn(
            BIN / "serve", "run", "--address", cluster.address, "serve_app:build", *arguments
        )
        server.wait_for("m", (1, "ready"))
        assert int(server.client["m"].predict(png(0)).outputs["output_0"].item()) == 3
        process.send_signal(signal.SIGINT)
        process.wait(120)
        wait_until(lambda: server.get("/healthz") is None)


def test_ray_s_autoscaler_adds_a_node_for_a_busy_model(tmp_path):
    slow_model(tmp_path / "m", "{min: 1, max: 2, idle_seconds: 5}")
    with RayCluster() as cluster:
        cluster.start_autoscaling_head(idle_seconds=10, env={"ON_EVERY_NODE": "yes"})
        head = cluster.nodes()
        flags = ["--address", cluster.address, "--routers", "one", "--gpus", "0"]
        with Server(tmp_path, *flags, env=cluster.env) as server:
            assert set(nodes_of(server, "m")) == cluster.nodes() - head
            with Traffic(server.url, "m", clients=48, pause=0):
                wait_until(lambda: len(set(nodes_of(server, "m"))) == 2, 240, lambda: server.model("m"))
                assert set(nodes_of(server, "m")) == cluster.nodes() - head
                for pid in server.pids("m"):
                    assert psutil.Process(pid).environ()["ON_EVERY_NODE"] == "yes"
            with Traffic(server.url, "m", clients=1, pause=0.3) as traffic:
                wait_until(lambda: len(cluster.nodes() - head) == 1, 240, lambda: server.model("m"))
                traffic.next_answers(2)


def test_joining_starts_no_proxy_and_leaves_one_that_runs(numbered, tmp_path):
    numbered(1, tmp_path / "m")
    with RayCluster() as cluster:
        cluster.start_head("--num-cpus=1")
        with Server(tmp_path, "--address", cluster.address, env=cluster.env):
            assert cluster.api("/api/serve/applications/")["proxies"] == {}

        # As docs/deploying.md tells those who want a proxy afterwards.
        proxy = free_port()
        cluster.python(
            f"serve.shutdown(); serve.start(http_options={{'host': '127.0.0.1', 'port': {proxy}}})\n"
            "serve.run(serve.deployment(lambda: 'theirs', name='x', ray_actor_options={'num_cpus': 0}).bind())"
        )
        with Server(tmp_path, "--address", cluster.address, env=cluster.env):
            assert httpx.get(f"http://127.0.0.1:{proxy}", trust_env=False, timeout=60).text == "theirs"
