"""Who waits for whom, and what is tried again, against a fake Serve."""

import asyncio
from itertools import pairwise

from deployments.contract.table import RouterReport
from deployments.placement.hardware import MB, Hardware
from deployments.snapshots.cache import CacheError
from tests.support.world import World


def calm_world(**hardware):
    world = World(0, Hardware(2, **hardware))
    world.calm = True
    return world


def entries(world):
    return world.rollout.records.table.models


async def until(world, condition):
    for _ in range(2000):
        await world.tick()
        if condition():
            return
    raise AssertionError(entries(world))


def test_idle_models_load_in_turns_and_those_that_callers_want_go_first():
    async def run():
        world = calm_world(memory_bytes=5000 * MB)
        world.slots = 60
        for number in range(60):
            world.put(f"m{number:02}", 1, replicas={"min": 0})

        def admitted():
            assert sum(each.state == "starting" for each in world.rollout.records.loaded) <= 4
            return [tag for tag, entry in entries(world).items() if entry.routes]

        await until(world, lambda: any(entry.state == "idle" for entry in entries(world).values()))
        idle = next(tag for tag, entry in entries(world).items() if entry.state == "idle")
        last = max(tag for tag, entry in entries(world).items() if "turn to load" in (entry.reason or ""))
        before, world.busy_tags = len(admitted()), {idle}
        world.rollout.record_report(RouterReport("other", 10**6, asked_for=frozenset([last])))
        await until(world, lambda: last in admitted() and entries(world)[idle].state == "ready")
        assert len(admitted()) < before + 12 < 40
        await until(world, lambda: len(admitted()) == 60)

    asyncio.run(run())


def test_a_full_cache_is_tried_again_less_and_less_often_and_failures_are_forgotten():
    async def run():
        world, tries = calm_world(), []

        async def full(source):
            tries.append(world.now)
            raise CacheError.because("No space left on device")

        world.prepare = full
        world.put("m", 1)
        await until(world, lambda: len(tries) == 15)
        pauses = [later - earlier for earlier, later in pairwise(tries)]
        assert pauses == sorted(pauses) and pauses[0] < 10 and 60 <= pauses[-1] < 62
        assert "No space left" in entries(world)["m"].reason
        del world.prepare
        await until(world, lambda: entries(world)["m"].state == "ready")
        assert entries(world)["m"].load_failures == {1: 15}
        world.folder.clear()
        world.put("m", 2)
        await world.tick()
        assert not entries(world)["m"].load_failures
        world.folder.clear()
        await world.tick()
        assert not world.rollout.records.load_failures

    asyncio.run(run())
