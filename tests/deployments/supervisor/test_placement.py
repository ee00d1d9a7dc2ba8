import random
from functools import partial

import pytest

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.settings import Settings
from deployments.contract.signature import Signature
from deployments.contract.source import Source
from deployments.machine import hardware
from deployments.model.leases import lease_card
from deployments.supervisor.eviction import Tenant, Wait, place_or_evict
from deployments.supervisor.placement import MB, DoesNotFit, Hardware, place
from deployments.supervisor.revisions import Revision

T4 = Hardware(cores=4, cards=1)
FOUR = Hardware(cores=16, cards=4, cards_per_node=4)
JOINED = Hardware(cores=16, cards=4, cards_per_node=4, embedded=False)


def manifest(megabytes=100, **facts):
    endpoint = Endpoint(signature=Signature(inputs={}, outputs={}, why_unbatched=None))
    return Manifest(
        format="", saved_by=None, endpoints={"s": endpoint}, default_signature="s", reference_engine="tensorflow",
        weight_bytes=megabytes * MB, activation_bytes=28 * MB, **facts,
    )  # fmt: skip


def placed(machine, others=(), tags=1, model=None, name="m", **settings):
    return place(name, model or manifest(), Settings(**settings), "openvino", machine, tags, others)


def test_shares_follow_size_and_leave_room_for_a_rollout():
    others = []
    for megabytes in (5, 100, 550):
        others.append(placed(T4, others, 3, manifest(megabytes)))
    assert [each.share for each in others] == [0.12, 0.13, 0.19]
    assert placed(T4, others, 3, manifest(550)).cards == (0,)


def test_shares_that_cannot_fit_show_their_sums():
    with pytest.raises(DoesNotFit, match=r"m needs 1 x 0.5 .* 0.70 taken \(by: first 1 x 0.7\); in all 1.20"):
        placed(T4, [placed(T4, name="first", gpu=0.7)], gpu=0.5)
    with pytest.raises(LoadError, match="less than the model's weights"):
        placed(T4, gpu=0.01)


@pytest.mark.parametrize("settings", [{"gpu": 0}, {"engine": "openvino"}])
def test_a_model_can_stay_on_the_cpu(settings):
    assert placed(T4, **settings).num_gpus == 0


def test_one_model_fills_four_cards_and_two_take_two_each():
    assert placed(FOUR).cards == (0, 1, 2, 3)
    first = placed(FOUR, tags=2)
    second = placed(FOUR, [first], tags=2)
    assert (first.cards, second.cards, second.max_replicas) == ((0, 1), (2, 3), 4)


def test_on_a_shared_cluster_replicas_ask_for_enough_that_ray_spreads_them():
    old = placed(JOINED, replicas={"min": 4})
    new = placed(JOINED, [old], replicas={"min": 4})
    assert [(each.share, each.num_gpus, sorted(each.cards)) for each in (old, new)] == [
        (0.13, 0.51, [0, 1, 2, 3]),
        (0.13, 0.49, [0, 1, 2, 3]),
    ]
    assert placed(JOINED, replicas={"max": 1}).num_gpus == 0.13


@pytest.mark.parametrize("machine", [T4, FOUR, JOINED])
def test_no_card_is_ever_promised_more_than_it_has(machine):
    chance, others, refused = random.Random(0), [], 0
    for _ in range(60):
        try:
            others.append(
                placed(
                    machine,
                    others,
                    gpu=chance.choice([0.1, 0.25, 0.6]),
                    replicas={"min": chance.randint(1, 4)},
                )
            )
        except LoadError:
            refused += 1
    loads = [sum(each.num_gpus * each.cards.count(card) for each in others) for card in range(machine.cards)]
    assert refused and 0.5 < max(loads) <= 1 + 1e-9


def test_a_model_with_state_gets_one_replica():
    assert placed(FOUR, model=manifest(stateful=True), replicas={"min": 2, "max": 4}).max_replicas == 1


def test_leases_spread_replicas_and_end_with_their_holder(tmp_path):
    lease = partial(lease_card, tmp_path, ("4", "7"))
    held = [lease(app, 0.4) for app in "aabb"]
    assert [card for card, _ in held] == ["4", "7", "4", "7"]
    with pytest.raises(LoadError, match=r"add up to 0.80, 0.80"):
        lease("c", 0.4)
    held[1][1].close()
    assert lease("c", 0.4)[0] == "7"


def tenant(name, last_used, optional=True):
    settings = Settings(replicas={"min": int(not optional)})
    revision = Revision(Source(name, 1, settings=settings), "ready", last_used=last_used)
    revision.placement = placed(T4, name=name, gpu=0.3)
    return Tenant(revision, revision.placement)


def room(tenants, share, leaving=(), replaces=(), waited=0):
    newcomer = Revision(Source("new", 1), "loading", since=100 - waited)
    found = place_or_evict(
        newcomer, partial(placed, T4, gpu=share), tenants, leaving, [each.revision for each in replaces], 100
    )
    return [each.source.tag for each in found.unload] if isinstance(found, Wait) else "fits"


def test_the_least_recently_used_idle_model_makes_room():
    tenants = [tenant("recent", 90), tenant("oldest", 10), tenant("pinned", 0, optional=False)]
    assert [room(tenants, share) for share in (0.1, 0.4, 0.7)] == ["fits", ["oldest"], ["oldest", "recent"]]
    with pytest.raises(DoesNotFit):
        room(tenants, 0.8)


def test_room_that_is_being_vacated_is_waited_for():
    assert room([tenant("idle", 0)], 0.5, leaving=[placed(T4, gpu=0.5)]) == []


def test_busy_models_keep_their_room_for_a_turn():
    assert [room([tenant("busy", 100)], 0.9, waited=seconds) for seconds in (1, 20)] == [[], ["busy"]]


def test_the_old_version_stops_first_only_when_nothing_else_helps():
    old, idle = tenant("old", 100, optional=False), tenant("idle", 0)
    assert room([old, idle], 0.7, replaces=[old]) == ["idle"]
    assert room([old], 0.8, replaces=[old]) == ["old"]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "100000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cgroup_limits_are_honoured(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert hardware.usable_cores(tmp_path) == cores
