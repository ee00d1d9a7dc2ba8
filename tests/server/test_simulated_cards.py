"""Real servers on simulated T4s, which count memory, stall on new shapes, and can break."""

import itertools
import json
import os
import re
import shutil

import numpy as np
import pytest

from serve_app import TagserveError
from tests.support import toy
from tests.support.images import encoded, pixels, png
from tests.support.inprocess import prepare_all
from tests.support.servers import Server, tagserve, tagserve_process, wait_until
from tests.support.simulated_card import MB, T4, Cards
from tests.support.traffic import Traffic

# By tag: megabytes of weights, the side of its images, and its settings.
SIX = {
    "digits": (0, 16, ""),
    "fragile": (5, 16, ""),
    "mobile": (14, 96, "batch: {max_size: 12}"),
    "open": (8, None, "gpu: 0.12"),
    "resnet": (98, 224, ""),
    "wrong": (45, 128, "gpu: 0.05"),
}


@pytest.fixture(scope="module")
def t4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t4")
    for number, (tag, (megabytes, side, settings)) in enumerate(SIX.items()):
        more = {"megabytes": megabytes, "side": side, "card_error": int(tag == "wrong")}
        toy.write(folder / "models" / tag / "1", number, settings, **more)
    cards = Cards(folder / "cards")
    prepare_all(folder / "models", toy.ENVIRONMENT)
    planned = plan_of(folder / "models", cards)
    with Server(folder / "models", "--no-dashboard", env=cards.environment) as server:
        server.cards, server.planned = cards, planned
        yield server
        assert not cards.events("overcommitted")


def replicas(server):
    return {tag: model["replicas"] for tag, model in server.client.models().items()}


def plan_of(models, cards, environment=()):
    """Ask before the server starts, because `plan` uses the peaks that a card has measured."""
    printed = tagserve_process(
        "plan", models, "--json", env=os.environ | cards.environment | dict(environment)
    )
    return {
        each["tag"]: sorted((card, each["gpu_share"], each["max_batch"]) for card in each["cards"])
        for each in json.loads(printed.stdout)["models"]
    }


def places(server):
    return {
        tag: sorted((each["gpu"], each["gpu_share"], each["max_batch"]) for each in found)
        for tag, found in replicas(server).items()
    }


def assert_right(server, tag, number, count, side=16):
    images = [pixels(seed, side, side) for seed in range(count)]
    answers = server.client[tag].predict_many(map(encoded, images))
    assert [each.outputs["output_0"].item() for each in answers] == pytest.approx(
        [number + each.mean() / 255 for each in images], abs=1e-4
    )


def test_six_models_of_mixed_sizes_share_the_card_as_planned(t4):
    assert places(t4) | {"wrong": None} == t4.planned | {"wrong": None}
    for number, (tag, (_, side, _)) in enumerate(SIX.items()):
        assert_right(t4, tag, number, 40, side or 64)
    assert {tag for tag, (each,) in replicas(t4).items() if each["engine"] != "simulated"} == {"wrong"}


def test_a_model_whose_answers_differ_on_the_card_runs_on_the_cpu_and_says_why(t4):
    assert places(t4)["wrong"] == [(None, None, 32)]
    assert re.search(
        r"wrong: This model has fallen back .* GPU 0\. .* differ: 'output_0' is off by 1", t4.output
    )
    assert re.search(r"wrong .* 1 on cpu \(fallback\)", tagserve("status", "--url", t4.url).stdout)
    assert [t4.metric("cpu_fallback", model=tag) for tag in ("wrong", "open")] == [1, 0]
    assert [t4.metric("gpu_share", model=tag) for tag in ("wrong", "open")] == [0, 0.12]


def test_a_later_plan_uses_the_peak_that_the_card_measured(t4):
    def share(**variables):
        flags = t4.models / "resnet", "--json", "--gpus", 1, "--gpu-memory", "4GiB"
        printed = tagserve("plan", *flags, env=t4.cards.environment | variables)
        return json.loads(printed.stdout)["models"][0]["gpu_share"]

    # Its rows take less than the estimate, which a cache with no measurement still gives.
    assert share() < share(TAGSERVE_CACHE=str(t4.models.parent / "empty"))


def test_no_caller_pays_for_a_new_batch_size(t4):
    def sizes(kind):
        """Of these two models alone, since `wrong` tries the card again from time to time."""
        return [each["shape"][0] for each in t4.cards.events(kind) if each["pid"] in pids]

    pids = {*t4.pids("digits"), *t4.pids("mobile")}
    tuned, ran = sizes("tuned"), len(sizes("ran"))
    for count in range(1, 41):
        assert_right(t4, "digits", 0, count)
        rows = np.random.default_rng(count).random((count, 96, 96, 3), np.float32)
        assert t4.client["mobile"].predict_tensors(rows)["output_0"][:, 0] == pytest.approx(
            2 + rows.mean((1, 2, 3))
        )
    assert sizes("tuned") == tuned and set(sizes("ran")[ran:]) == {1, 2, 4, 8, 12, 16, 32}


def test_a_huge_input_slows_nobody_afterwards(t4):
    model = t4.client["open"]
    with pytest.raises(TagserveError, match="ran out of memory on this input alone") as caught:
        model.predict(encoded(np.zeros((3000, 3000, 3), np.uint8)))
    assert caught.value.code == "too_large"
    assert model.predict_tensors(np.ones((4, 1200, 1200, 3), np.uint8))["output_0"].tolist() == [[4]] * 4
    assert [4, 1200, 1200, 3] in [each["shape"] for each in t4.cards.events("out of memory")]
    ran = len(t4.cards.events("ran"))
    model.predict_tensors(np.ones((32, 64, 64, 3), np.uint8))
    assert [32, 64, 64, 3] in [each["shape"] for each in t4.cards.events("ran")[ran:]]
    assert t4.metric("out_of_memory_total", model="open") == len(t4.cards.events("out of memory"))


@pytest.mark.slow
def test_fourteen_classifiers_start_on_one_card(tmp_path):
    cards = Cards(tmp_path / "cards")
    for number in range(14):
        toy.write(tmp_path / f"models/m{number}", number, megabytes=45, side=224)
    prepare_all(tmp_path / "models", toy.ENVIRONMENT)
    planned = plan_of(tmp_path / "models", cards)
    with Server(tmp_path / "models", "--no-dashboard", env=cards.environment) as server:
        assert places(server) == planned == {f"m{number}": [(0, 0.07, 8)] for number in range(14)}
        for number in range(14):
            assert_right(server, f"m{number}", number, 20, 224)
    assert not cards.events("overcommitted", "out of memory")
    assert max(each["shape"][0] for each in cards.events("ran")) == 8


@pytest.mark.slow
def test_a_model_leaves_a_card_that_another_program_has_filled_and_comes_back(tmp_path):
    cards = Cards(tmp_path / "cards")
    toy.write(tmp_path / "models/m", 1)

    def is_on(device):
        return [each["device"] for each in server.model("m")["replicas"]] == [device]

    with Server(tmp_path / "models", "--no-dashboard", env=cards.environment) as server:
        cards.describe([T4 | {"used": 14_500 * MB}])
        server.kill(*server.pids("m"))
        wait_until(lambda: is_on("cpu"), explain=lambda: server.model("m"))
        assert "Only 412 MB are free" in server.model("m")["fallback"]
        with Traffic(server.url, "m", 8) as traffic:
            cards.describe([T4])
            wait_until(lambda: is_on("gpu") and server.states("m") == [(1, "ready")])
            ran = len(cards.events("ran"))
            assert set(traffic.next_answers()) == {(1, 1)} and len(cards.events("ran")) > ran
        assert server.model("m")["fallback"] is None and server.metric("cpu_fallback") == 0


@pytest.mark.slow
@pytest.mark.parametrize("recognisably", [True, False])
def test_a_broken_replica_costs_no_request(t4, recognisably):
    with Traffic(t4.url, "fragile", 8) as traffic:
        (pid,) = t4.pids("fragile")
        t4.cards.break_process(pid, recognisably)
        wait_until(lambda: set(t4.pids("fragile")) - {pid})
        assert set(traffic.next_answers()) == {(1, 1)}


@pytest.mark.slow
def test_the_shares_leave_room_for_a_rollout(t4):
    others, states = replicas(t4) | {"resnet": None}, set()
    toy.write(t4.models / "resnet/2", 4, megabytes=98, side=224)
    wait_until(lambda: states.update(t4.states("resnet")) or t4.states("resnet") == [(2, "ready")])
    assert (1, "idle") not in states and replicas(t4) | {"resnet": None} == others


@pytest.mark.slow
def test_the_doctor_runs_each_model_as_a_replica_would(tmp_path):
    cards = Cards(tmp_path / "cards")
    toy.write(tmp_path / "models/good", 1, "gpu: 0.2", megabytes=20, side=224)
    toy.write(tmp_path / "models/wrong", 1, card_error=1)
    result = tagserve_process("doctor", tmp_path / "models", env=os.environ | cards.environment, check=False)
    assert (
        result.returncode == 1
        and result.stdout.startswith("```\ntagserve")
        and result.stdout.endswith("```\n")
    )
    assert (
        "NVIDIA driver 570.86.15\nGPU 0: Tesla T4, 14.6 GiB of which 0 MiB in use, compute capability 7.5"
        in result.stdout
    )
    for precision in ("full", "reduced"):
        found = rf"ok +good v1, {precision}: agrees .*; peak memory 571 of its 2482 MB; .*; (\d+) images/s"
        assert 0 < int(re.search(found, result.stdout)[1]) <= 416
        assert re.search(rf"FAILED +wrong v1, {precision}: .* differ", result.stdout)
    assert "TensorFlow says: " in result.stdout


@pytest.mark.slow
def test_a_lone_model_gets_a_fair_part_of_the_one_card_that_we_were_given_and_makes_way_later(tmp_path):
    cards, given = Cards(tmp_path / "cards", [T4] * 4), {"CUDA_VISIBLE_DEVICES": "3"}
    toy.write(tmp_path / "models/lone", 1, side=None, settings="batch: {max_size: 2}")
    refused = tagserve_process(
        "run", tmp_path / "models", "--gpus", 2, env=os.environ | cards.environment | given, check=False
    )
    assert (
        refused.returncode == 1
        and "--gpus is 2, but CUDA_VISIBLE_DEVICES allows only these: 3" in refused.stderr
    )
    planned = plan_of(tmp_path / "models", cards, given)
    with Server(tmp_path / "models", "--poll-seconds", 0.2, env=cards.environment | given) as server:
        assert places(server) == planned
        assert_right(server, "lone", 1, 1, side=2500)  # which takes 2 GB
        with Traffic(server.url, "lone", 8) as traffic:
            toy.write(tmp_path / "models/large", 2, "gpu: 0.9")
            server.wait_for("large", (1, "ready"))
            assert set(traffic.next_answers()) == {(1, 1)}
        assert_right(server, "large", 2, 3)
    assert {each["card"] for each in cards.events("opened")} == {"3"} and not cards.events("overcommitted")


@pytest.mark.slow
def test_a_replica_that_can_t_get_its_card_back_is_explained(tmp_path):
    cards = Cards(tmp_path / "cards", [T4] * 2)
    toy.write(tmp_path / "models/m", 1)
    with Server(tmp_path / "models", "--no-dashboard", env=cards.environment) as server:
        cards.describe([T4 | {"used": 14_500 * MB}, T4])
        server.kill(next(each["pid"] for each in server.model("m")["replicas"] if each["gpu"] == 0))
        wait_until(lambda: "GPU 0. Only 412 MB are free" in (server.model("m")["reason"] or ""))
        assert_right(server, "m", 1, 3)
        cards.describe([T4] * 2)
        wait_until(lambda: len(server.pids("m")) == 2 and not server.model("m")["reason"], 180)


@pytest.fixture(scope="module")
def two_cards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    cards = Cards(folder / "cards", [T4] * 2)
    for tag, share in zip("abcd", (0.3, 0.3, 0.7, 0.7), strict=True):
        toy.write(folder / "models" / tag, 1, f"gpu: {share}")
    with Server(folder / "models", "--poll-seconds", 0.2, env=cards.environment) as server:
        assert places(server) == plan_of(server.models, cards)
        yield server
        assert not cards.events("overcommitted")


ORDERS = sorted({*itertools.permutations((0.7, 0.4, 0.4)), *itertools.permutations((0.3, 0.3, 0.7, 0.7))})


@pytest.mark.slow
@pytest.mark.parametrize("shares", ORDERS, ids=str)
def test_what_the_plan_says_fits_serves_in_any_order_of_arrival(two_cards, shares):
    server = two_cards
    toy.write(server.models / "kept", 0, "gpu: 0")  # or the folder would look like a mount that dropped out
    for folder in set(server.models.iterdir()) - {server.models / "kept"}:
        shutil.rmtree(folder)
    wait_until(lambda: list(server.client.models()) == ["kept"])
    toy.write(server.models / "m0", 0, f"gpu: {shares[0]}")
    server.wait_for("m0", (1, "ready"))
    with Traffic(server.url, "m0", 4):
        for number, share in enumerate(shares[1:], 1):
            toy.write(server.models / f"m{number}", number, f"gpu: {share}")
            server.wait_for(f"m{number}", (1, "ready"))
        for number in range(len(shares)):
            assert server.client[f"m{number}"].predict(png(0)).outputs["output_0"].item() // 1 == number
    assert {each["device"] for tag, found in replicas(server).items() if tag != "kept" for each in found} == {
        "gpu"
    }


@pytest.mark.slow
def test_load_takes_a_model_to_further_cards_that_have_room(tmp_path):
    cards = Cards(tmp_path / "cards", [T4] * 3)
    toy.write(tmp_path / "models/full", 0, "gpu: 0.9\nreplicas: {max: 1}")
    toy.write(tmp_path / "models/m", 1, "gpu: 0.6\nreplicas: {max: 3, target_rows: 1}", side=448)
    with Server(tmp_path / "models", env=cards.environment) as server:
        with Traffic(server.url, "m", 24, pause=0) as traffic:
            wait_until(lambda: len(server.pids("m")) == 2)
            traffic.next_answers(200)
        assert sorted(each["gpu"] for found in replicas(server).values() for each in found) == [0, 1, 2]
    assert not cards.events("overcommitted")
