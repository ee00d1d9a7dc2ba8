import itertools
import random
from dataclasses import replace

import pytest

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Endpoint, Manifest, Peak
from deployments.contract.settings import Settings
from deployments.contract.signature import Signature
from deployments.contract.source import Source
from deployments.placement.hardware import MB, Hardware
from deployments.placement.plan import (
    DoesNotFit,
    Placement,
    card_loads,
    demand,
    gpus_to_ask_of_ray,
    halvings_for,
    plan,
)
from deployments.supervisor.eviction import make_way
from deployments.supervisor.loads import free_card
from deployments.supervisor.revisions import Records, Revision


def machine(cards, **facts):
    return Hardware(cores=4, cards=tuple(map(str, range(cards))), **facts)


T4, FOUR = machine(1), machine(4)
JOINED = machine(4, cards_per_node=4, embedded=False)
REAL_T4 = machine(1, card_bytes=14_912 * MB)
T4_NODES = machine(4, embedded=False)


def manifest(megabytes=100, **facts):
    endpoint = Endpoint(signature=Signature(inputs={}, outputs={}, why_unbatched=None))
    return Manifest(
        format="", saved_by=None, endpoints={"s": endpoint}, default_signature="s", reference_engine="tensorflow",
        weight_bytes=megabytes * MB, activation_bytes=28 * MB, **facts,
    )  # fmt: skip


def wanted(hardware, tag="m", tags=1, model=None, **settings):
    return demand(
        Source(tag, 1, settings=Settings(**settings)), model or manifest(), "openvino", hardware, tags
    )


def placed(hardware, others=(), tags=1, **options):
    (outcome,) = plan([wanted(hardware, tags=tags, **options)], hardware, tags, others)
    if isinstance(outcome, LoadError):
        raise outcome
    return outcome


def test_shares_follow_size_take_part_of_what_is_spare_and_leave_room_for_a_rollout():
    demands = [wanted(T4, str(megabytes), 3, manifest(megabytes)) for megabytes in (5, 100, 550)]
    assert [each.share for each in demands] == [0.12, 0.13, 0.19]
    together = plan(demands, T4, 3)
    assert [each.share for each in together] == [0.19, 0.2, 0.26]
    assert placed(T4, together, 3, tag="550", model=manifest(550)).share == 0.23


def test_a_lone_model_gets_the_same_part_in_each_version_and_leaves_room_for_another():
    old = placed(T4)
    assert old.share == placed(T4, [old]).share == 0.37
    assert placed(T4, [old], 2, tag="later").share > 0.13 and placed(T4, gpu=0.1).share == 0.1


def crowd(count, megabytes=45, hardware=REAL_T4, peak=None, **settings):
    sources = [Source(f"m{number}", 1, settings=Settings(**settings)) for number in range(count)]
    demands = [demand(each, manifest(megabytes), "openvino", hardware, count, peak) for each in sources]
    halvings = halvings_for(demands, [], hardware)
    outcomes = plan([each.halved(halvings) for each in demands], hardware, count)
    return [each.batch for each in outcomes if isinstance(each, Placement)]


@pytest.mark.parametrize("megabytes", [14, 45], ids=["MobileNetV2", "ResNet-18"])
def test_batches_are_halved_only_as_far_as_a_crowd_needs(megabytes):
    assert [crowd(count, megabytes) for count in (7, 8, 14)] == [[32] * 7, [16] * 8, [8] * 14]
    assert len(crowd(30, megabytes)) >= 16


def test_a_batch_or_share_that_the_user_has_set_stays():
    assert crowd(14, batch={"max_size": 32}) == [32] * 9
    assert crowd(14, batch={"max_size": 4}) == [4] * 14
    assert crowd(14, gpu=0.07) == [32] * 14
    assert Source("m", 1, settings=Settings(batch={"max_size": 32})).revision != Source("m", 1).revision


def test_a_model_that_can_never_fit_costs_the_others_nothing():
    demands = [wanted(REAL_T4, "a"), wanted(REAL_T4, "b"), wanted(REAL_T4, "whole", gpu=1)]
    assert halvings_for(demands, [], REAL_T4) == 0


def test_a_measured_peak_replaces_the_estimate():
    assert crowd(14, peak=Peak(fixed_bytes=50 * MB, row_bytes=4 * MB)) == [32] * 14
    assert crowd(7, peak=Peak(fixed_bytes=600 * MB, row_bytes=60 * MB)) == [8] * 7
    assert crowd(14, peak=Peak(fixed_bytes=400 * MB, row_bytes=25 * MB)) == [4] * 14


def test_a_replica_on_a_card_is_charged_the_memory_that_was_measured():
    small, whole = (wanted(REAL_T4, model=manifest(0), gpu=share).memory_bytes / MB for share in (0.07, 0.9))
    assert 1000 < small < 1050 and 1380 < whole < 1450
    assert len(crowd(14, hardware=replace(REAL_T4, memory_bytes=12 * 1024 * MB))) == 9
    assert len(crowd(14, hardware=replace(REAL_T4, memory_per_card=12 * 1024 * MB, embedded=False))) == 10


def test_shares_that_cannot_fit_show_their_sums():
    with pytest.raises(
        DoesNotFit, match=r"m v1 needs 1 x 0.5 .* 0.70 taken \(by: a v1 1 x 0.7\); in all 1.20"
    ):
        placed(T4, [placed(T4, tag="a", gpu=0.7)], gpu=0.5)
    with pytest.raises(LoadError, match="less than the model's weights"):
        placed(T4, gpu=0.01)


@pytest.mark.parametrize("settings", [{"gpu": 0}, {"engine": "openvino"}])
def test_a_model_can_stay_on_the_cpu(settings):
    assert gpus_to_ask_of_ray(placed(T4, **settings), T4) == 0


def test_one_model_fills_four_cards_and_two_take_two_each():
    assert placed(FOUR).cards == tuple("0123")
    first, second = plan([wanted(FOUR, tag, 2) for tag in "ab"], FOUR, 2)
    assert (first.cards, second.cards, second.max_replicas) == (("0", "1"), ("2", "3"), 4)


def test_on_a_joined_cluster_models_ask_only_for_their_share_and_grow_onto_other_cards():
    for hardware in (JOINED, T4_NODES):
        six = plan([wanted(hardware, tag, 6) for tag in "abcdef"], hardware, 6)
        facts = {(gpus_to_ask_of_ray(each, hardware), each.max_replicas, each.per_node) for each in six}
        assert facts == {(0.13, 4, hardware.cards_per_node)}
    assert placed(JOINED, replicas={"min": 4}).may_change_card
    assert not placed(JOINED, replicas={"min": 8}, gpu=0.5).may_change_card


def random_shares(chance):
    return [chance.choice([0.1, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 1]) for _ in range(chance.randint(1, 6))]


def test_the_plan_finds_a_way_whenever_there_is_one_and_ray_never_overrules_it():
    chance, verdicts = random.Random(0), set()
    for _ in range(300):
        hardware, shares = machine(chance.randint(1, 3)), random_shares(chance)
        possible = any(
            all(
                round(sum(itertools.compress(shares, (c == card for c in way))), 4) <= 1
                for card in hardware.cards
            )
            for way in itertools.product(hardware.cards, repeat=len(shares))
        )
        ranges = [{"min": 1, "max": chance.randint(1, 3)} for _ in shares]
        demands = [
            wanted(hardware, str(at), gpu=share, replicas=ranges[at]) for at, share in enumerate(shares)
        ]
        found = [each for each in plan(demands, hardware, len(shares)) if isinstance(each, Placement)]
        verdicts.add(possible)
        assert (len(found) == len(shares)) == possible and max(card_loads(found, hardware).values()) <= 1
        assert not possible or plan(demands[::-1], hardware, len(shares))[::-1] == found

        # Whichever of its cards Ray has put the earlier replicas on, the next finds one.
        asks = [gpus_to_ask_of_ray(each, hardware) for each in found for _ in range(each.max_replicas)]
        free = [1.0] * len(hardware.cards)
        for ask in chance.sample(asks, len(asks)):
            free[chance.choice([at for at, left in enumerate(free) if round(left - ask, 4) >= 0])] -= ask
    assert verdicts == {True, False}


def test_a_model_with_state_gets_one_replica_and_no_memory_that_it_could_not_give_back():
    assert placed(T4, model=manifest(stateful=True)).share == 0.13
    assert placed(FOUR, model=manifest(stateful=True), replicas={"min": 2, "max": 4}).max_replicas == 1


def queued(source, since=0):
    revision = Revision(source)
    for event in ("prepared", "unblocked"):
        revision.move(event, since)
    return revision


def test_replicas_lease_the_planned_cards_first_and_then_those_with_room():
    three = machine(3)
    ours = Revision(Source("m", 1), app="m", placement=replace(placed(three, gpu=0.6, tags=3), cards=("1",)))
    other = Revision(Source("o", 1), app="o", placement=replace(ours.placement, cards=("0",)))
    records = Records({"m": ours, "o": other})
    for pid, expected in enumerate(("1", "2", None)):
        card = free_card(ours, records, three)
        assert card == expected
        ours.leases |= {pid: card} if card else {}
    del ours.leases[1]
    records.revisions["new"] = queued(Source("new", 1))
    assert free_card(ours, records, three) is None


def loaded(name, last_used, optional=True, stateful=False):
    settings = Settings(replicas={"min": int(not optional)}, gpu=0.3)
    revision = queued(Source(name, 1, settings=settings))
    for event in ("placed", "started", "cleared"):
        revision.move(event, 0)
    revision.last_used = last_used
    revision.manifest, revision.placement = manifest(stateful=stateful), placed(T4, tag=name, gpu=0.3)
    return revision


def evicted(present, share, replaced=(), waited=0, hardware=T4):
    newcomer = queued(Source("new", 1, settings=Settings(gpu=share)), since=100 - waited)

    def demand_of(revision):
        return wanted(hardware, revision.source.tag, 9, gpu=revision.source.settings.gpu)

    gone = make_way(newcomer, present, replaced, demand_of, hardware, 100)
    return gone and [each.source.tag for each in gone]


def test_the_least_recently_used_idle_model_makes_room():
    present = [loaded("recent", 90), loaded("oldest", 10), loaded("pinned", 0, optional=False)]
    assert [evicted(present, share) for share in (0.1, 0.4, 0.7, 0.8)] == [
        [],
        ["oldest"],
        ["oldest", "recent"],
        None,
    ]


def test_a_busy_model_stays_loaded_for_a_while():
    assert [evicted([loaded("busy", 100)], 0.9, waited=seconds) for seconds in (1, 20)] == [[], ["busy"]]


def test_the_old_version_stops_first_only_when_nothing_else_helps():
    old, idle = loaded("old", 100, optional=False), loaded("idle", 0)
    assert evicted([old, idle], 0.7, replaced=[old]) == ["idle"]
    assert evicted([old], 0.8, replaced=[old]) == ["old"]


def test_as_few_models_as_can_be_are_moved_and_none_with_state_or_across_a_cluster_s_nodes():
    def on_two_cards(hardware, *stateful):
        present = [loaded(tag, 100, optional=False, stateful=tag in stateful) for tag in "ab"]
        present[1].placement = replace(present[1].placement, cards=("1",))
        return evicted(present, 0.9, hardware=hardware)

    assert [on_two_cards(machine(2), *tags) for tags in ("", "a", "ab")] == [["a"], ["b"], None]
    assert on_two_cards(machine(2, embedded=False)) is None


def test_a_rarely_used_model_waits_for_a_busy_one_to_shrink():
    hot, newcomer = loaded("hot", 100, optional=False), loaded("rare", 100)
    hot.leases = dict.fromkeys(range(3), "0")
    assert make_way(newcomer, [hot], [], lambda each: wanted(T4, gpu=0.3), T4, 100) == []
    assert evicted([hot], 0.3) == ["hot"]


@pytest.mark.slow
def test_a_thousand_replicas_can_be_planned():
    assert len(placed(machine(200), gpu=0.1, replicas={"min": 1500}).cards) == 1500
