"""Sharing memory and (logical) GPUs, and models in a bucket."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import buckets, logical_cards, models, toy
from tests.support.clusters import RayCluster
from tests.support.images import png
from tests.support.servers import Server, wait_until
from tests.support.traffic import Traffic


def loads(server):
    shares = Counter()
    for model in server.client.models().values():
        for replica in model["replicas"]:
            shares[replica["gpu"]] += replica["gpu_share"] or 0
    return shares


@pytest.mark.slow
def test_a_folder_may_hold_more_models_than_fit_in_memory(tmp_path):
    for number in (1, 2, 3):
        toy.write(tmp_path / f"m{number}", number, "replicas: {min: 0}")
    with Server(tmp_path, "--memory-mb", 600, env=toy.ENVIRONMENT) as server:

        def ask_and_see(number):
            assert int(server.client[f"m{number}"].predict(png(0)).outputs["output_0"].item()) == number
            return {tag for tag, model in server.client.models().items() if model["state"] == "ready"}

        for number in (1, 2, 1):
            assert len(ask_and_see(number)) == 2
        for _ in range(200):  # so that its last use is clearly the later one
            ask_and_see(1)
        assert ask_and_see(3) == {"m1", "m3"}


@pytest.mark.slow
def test_three_models_share_one_gpu_and_rollouts_complete(numbered, tmp_path):
    for tag, settings in {"auto": "{}", "third": "gpu: 0.3", "half": "gpu: 0.5", "cpu": "gpu: 0"}.items():
        numbered(1, tmp_path / tag / "1")
        models.write(tmp_path / tag / "model.yaml", settings)
    with Server(tmp_path, "--gpus", 1, "--poll-seconds", 0.2, env=logical_cards.ENVIRONMENT) as server:
        replicas = {tag: model["replicas"][0] for tag, model in server.client.models().items()}
        assert {tag: (each["gpu"], each["gpu_share"]) for tag, each in replicas.items()} == {
            "auto": (0, 0.07),
            "third": (0, 0.3),
            "half": (0, 0.5),
            "cpu": (None, None),
        }

        # `auto` has room for both of its versions. `half` has not, so its requests wait.
        with Traffic(server.url, "auto", 8) as small, Traffic(server.url, "half", 8) as large:
            for tag in ("auto", "half"):
                numbered(2, tmp_path / tag / "2")
            for tag in ("auto", "half"):
                wait_until(lambda tag=tag: loads(server)[0] > 1 or server.states(tag) == [(2, "ready")])
                assert loads(server)[0] <= 1
            assert set(small.next_answers()) == set(large.next_answers()) == {(2, 2)}

        models.write(tmp_path / "extra/model.yaml", "gpu: 0.25")
        numbered(3, tmp_path / "extra/1")
        wait_until(lambda: "in all 1.12" in ((server.model("extra") or {}).get("reason") or ""))
        assert server.model("extra")["state"] == "failed"
        models.write(tmp_path / "third/model.yaml", "gpu: 0.3\nreplicas: {min: 0}")
        server.wait_for("extra", (1, "ready"))
        assert server.model("third")["state"] == "idle"


@pytest.mark.slow
def test_two_models_each_spread_over_four_gpus(tmp_path):
    for tag in ("first", "second"):
        models.telling_its_card(tmp_path / tag)
    # Serve passes over a replica that misses this deadline, and the test holds one up.
    patient = {"RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "60"}
    with (
        Server(tmp_path, "--gpus", 4, env=patient | logical_cards.ENVIRONMENT) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        for tag in ("first", "second"):
            wait_until(lambda tag=tag: len(server.pids(tag)) == 4, 300)  # a slow start serves with fewer
            assert sorted(replica["gpu"] for replica in server.model(tag)["replicas"]) == [0, 1, 2, 3]
            # One large request reaches every card, even one that is the last to answer Serve's probe.
            (late := psutil.Process(server.pids(tag)[0])).suspend()
            try:
                reply = pool.submit(server.client[tag].predict_many, [png(0)] * 256)
                wait_until(lambda reply=reply: reply.done() or 0 < server.metric("queue_depth") < 128)
            finally:
                late.resume()
            assert {each.data["result"] for each in reply.result()} == {"0", "1", "2", "3"}
        assert max(loads(server).values()) <= 1


@pytest.mark.slow
def test_on_a_joined_cluster_a_worker_fetches_the_model_and_nothing_is_left_behind(tmp_path):
    toy.write(tmp_path / "m", 1)
    with RayCluster() as cluster:
        cluster.start_head("--num-cpus=0", **toy.ENVIRONMENT)
        cluster.env |= toy.ENVIRONMENT
        worker, _ = cluster.add_worker("--num-cpus=1")
        flags = "--address", cluster.address, "--routers", "one"
        with Server(tmp_path, *flags, env=cluster.env) as server, Traffic(server.url, "m") as traffic:
            assert set(traffic.next_answers()) == {(1, 1)}
            assert [each["node"] for each in server.model("m")["replicas"]] == [worker]
        assert cluster.apps() == {}


@pytest.fixture
def bucket():
    with buckets.bucket("team") as made:
        yield made


@pytest.mark.slow
def test_models_in_a_bucket(bucket, numbered, tmp_path):
    s3, environment = bucket

    def upload(number):
        numbered(number, tmp_path)
        s3.upload_file(str(tmp_path / "model.keras"), "team", f"models/m/{number}/model.keras")

    upload(1)
    s3.put_object(Bucket="team", Key="models/m/model.yaml", Body=b"batch: {max_size: 4}")
    with Server("s3://team/models", env=environment) as server, Traffic(server.url, "m") as traffic:
        assert set(traffic.next_answers()) == {(1, 1)}
        upload(2)
        server.wait_for("m", (2, "ready"))
        assert set(traffic.next_answers()) == {(2, 2)}
