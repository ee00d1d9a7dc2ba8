"""Simulated T4s on clusters where Ray picks the cards."""

import pytest

from tests.support import toy
from tests.support.clusters import RayCluster
from tests.support.images import png
from tests.support.servers import Server, wait_until
from tests.support.simulated_card import T4, Cards
from tests.support.traffic import Traffic

pytestmark = pytest.mark.slow


def places(server, tag):
    return {(each["node"], each["gpu"]) for each in server.model(tag)["replicas"]}


def test_load_takes_a_model_from_one_t4_node_to_three_and_back(tmp_path):
    cards = Cards(tmp_path / "cards")
    toy.write(tmp_path / "models/m", 1, "replicas: {target_rows: 4, idle_seconds: 5}", side=320)
    with RayCluster() as cluster:
        cluster.start_autoscaling_head(idle_seconds=10, env=cards.environment)
        flags = "--address", cluster.address, "--routers", "one", "--gpus", 3, "--gpu-memory", "15GiB"
        with Server(tmp_path / "models", *flags, env=cluster.env) as server:
            assert len(cluster.gpu_nodes()) == 1
            with Traffic(server.url, "m", clients=32, pause=0):
                wait_until(lambda: len(places(server, "m")) == 3, 300, lambda: server.model("m"))
                assert {node for node, _ in places(server, "m")} == cluster.gpu_nodes()
                wait_until(
                    lambda: {each["pid"] for each in cards.events("ran")[-30:]} == set(server.pids("m"))
                )
            with Traffic(server.url, "m", clients=1, pause=0.3) as traffic:
                wait_until(lambda: len(cluster.gpu_nodes()) == 1, 300, lambda: server.model("m"))
                assert set(traffic.next_answers(2)) == {(1, 1)}
            assert {each["device"] for each in server.model("m")["replicas"]} == {"gpu"}
    assert not cards.events("overcommitted")


def test_a_model_that_uses_no_card_starts_no_gpu_node(tmp_path):
    toy.write(tmp_path / "m", 1)
    with RayCluster() as cluster:
        cluster.start_autoscaling_head(env=toy.ENVIRONMENT)  # whose engine is for CPUs only, as TFLite's is
        flags = "--address", cluster.address, "--routers", "one", "--gpus", 3, "--gpu-memory", "14.56GiB"
        with Server(tmp_path, *flags, env=cluster.env) as server:
            assert server.client["m"].predict(png(0)).outputs
            assert len(cluster.nodes()) == 2 and not cluster.gpu_nodes()


def test_on_a_node_with_two_cards_shares_are_true_siblings_spread_and_tight_sets_start(tmp_path):
    cards, folder = Cards(tmp_path / "cards", [T4] * 2), tmp_path / "models"
    for tag, share in zip("abcd", (0.3, 0.3, 0.7, 0.7), strict=True):
        toy.write(folder / tag, 1, f"gpu: {share}")
    toy.write(folder / "kept", 0, "gpu: 0")

    def serves(*tags):
        for tag in tags:
            server.wait_for(tag, (1, "ready"))
            assert server.client[tag].predict(png(0)).outputs and server.model(tag)["engine"] == "simulated"

    def remove(*tags):
        for tag in tags:
            (folder / tag).rename(tmp_path / tag)
        wait_until(lambda: list(cluster.apps()) == ["tagserve", server.model("kept")["app"]])

    with RayCluster() as cluster:
        cluster.env |= cards.environment
        cluster.start_head("--num-cpus=0")
        cluster.add_worker("--num-cpus=1", "--num-gpus=2")
        flags = "--address", cluster.address, "--routers", "one", "--poll-seconds", 0.2
        with Server(folder, *flags, env=cluster.env) as server:
            serves(*"abcd")
            remove(*"abcd")

            # In this order, Ray alone would refuse the last.
            for tag in "abcd":
                (tmp_path / tag).rename(folder / tag)
                serves(tag)
            serves(*"abcd")
            remove(*"abcd")

            for tag in "xyz":
                toy.write(folder / tag, 1, "gpu: 0.13\nreplicas: {min: 2}")
            serves(*"xyz")
            wait_until(lambda: all(len(server.pids(tag)) == 2 for tag in "xyz"))
            assert [len(places(server, tag)) for tag in "xyz"] == [2, 2, 2]
    assert not cards.events("overcommitted")
