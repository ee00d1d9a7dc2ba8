"""Apps and their places, through random changes, failures and restarts."""

import asyncio
import random

import pytest

from deployments.placement.hardware import MB, Hardware
from deployments.placement.plan import Placement, demand, halvings_for, plan
from tests.deployments.placement.test_plan import machine, manifest, random_shares
from tests.support.world import World, fate, routed_apps


async def live_through(seed, hardware, settings):
    world, served = World(seed, hardware), set()
    for tick in range(260):
        world.calm = tick >= 140
        if world.happens(0.15):
            world.change_the_folder(settings)
        if world.happens(0.03):
            world.restart()
        if world.happens(0.1):
            world.busy_tags ^= {world.chance.choice(list(settings))}
        await world.tick()

        answering = {tag for tag, entry in world.router.models.items() if entry.traffic}
        served &= world.folder.keys()
        assert served <= answering, "a tag that served has stopped"
        assert routed_apps(world.router) <= world.running(), "a route leads to no running app"
        if world.router is world.rollout.records.table:
            served |= answering & world.folder.keys()

    assert world.apps.keys() == routed_apps(world.router), "an app was left behind"
    for tag, versions in world.folder.items():
        if good := [number for number, source in versions.items() if fate(source) == "good"]:
            ((number, route),) = world.router.models[tag].routes.items()
            # A newer version whose files have since been spoilt goes on with those that it proved.
            assert number > max(good) or route.revision == versions[max(good)].revision
            assert route.revision in world.pinned
            assert bool(route.app) == (tag in world.busy_tags or "replicas" not in settings[tag])


OPTIONAL = {"replicas": {"min": 0, "idle_seconds": 2}}


@pytest.mark.parametrize(
    ("hardware", "settings"),
    [
        pytest.param(Hardware(2), {"a": {}, "b": OPTIONAL}, id="ample memory"),
        pytest.param(
            Hardware(2, memory_bytes=1500 * MB), {"a": {}, "b": OPTIONAL}, id="no room for a rollout"
        ),
        pytest.param(
            machine(2), {"a": {"gpu": 0.7}, "b": {"gpu": 0.4}, "c": {"gpu": 0.4}, "d": {}}, id="two cards"
        ),
    ],
)
@pytest.mark.parametrize("seeds", [6, pytest.param(20, marks=pytest.mark.slow)])
def test_a_tag_that_served_keeps_serving_and_no_app_is_left_behind(hardware, settings, seeds):
    for seed in range(seeds):
        print("seed", seed)
        asyncio.run(live_through(seed, hardware, settings))


async def roll_out_beside_a_refused_tag(seed, kind):
    world = World(seed, machine(1))
    world.calm = True
    for tag, number, fate_of_it, share in (
        ("z", 1, "good", 0.7),
        ("a", 1, "good", 0.6),
        ("z", 2, kind, 0.35),
    ):
        world.put(tag, number, fate_of_it, gpu=share)
        for _ in range(40 + seed):
            await world.tick()
    return {world.apps[name].placement.name for name in world.running()}


@pytest.mark.parametrize(("kind", "serving"), [("good", {"z v2", "a v1"}), ("fails to start", {"z v1"})])
def test_a_rollout_never_loses_its_tag_s_room_to_one_that_was_refused(kind, serving):
    for seed in range(12):
        assert asyncio.run(roll_out_beside_a_refused_tag(seed, kind)) == serving


async def arrive(seed, together):
    chance = random.Random(seed)
    world, shares = World(seed, hardware := machine(chance.randint(1, 4))), random_shares(chance)
    world.calm, sources = True, []
    for at in chance.sample(range(len(shares)), len(shares)):
        sources.append(world.put(f"m{at}", 1, **({"gpu": shares[at]} if shares[at] > 0.1 else {})))
        for _ in range(0 if together else chance.randint(0, 20)):
            await world.tick()
    for _ in range(80):
        await world.tick()

    sources.sort(key=lambda source: source.tag)
    demands = [demand(each, manifest(1), "tensorflow", hardware, len(shares)) for each in sources]
    halvings = halvings_for(demands, [], hardware)
    planned = plan([each.halved(halvings) for each in demands], hardware, len(shares))
    running = {world.apps[name].tag: world.apps[name].placement for name in world.running()}
    assert running.keys() == {tag for tag, entry in world.router.models.items() if entry.state == "ready"}
    assert (len(running) == len(shares)) == all(isinstance(each, Placement) for each in planned)
    if together:
        assert running == {each.tag: each for each in planned if isinstance(each, Placement)}


@pytest.mark.parametrize("together", [True, False], ids=["found at start", "one by one"])
@pytest.mark.parametrize("seeds", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_the_server_agrees_with_the_plan(together, seeds):
    for seed in range(seeds):
        print("seed", seed)
        asyncio.run(arrive(seed, together))
