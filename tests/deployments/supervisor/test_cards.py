"""The control loop on one T4: crowding, other programs, and falling back to the CPU."""

import asyncio
from dataclasses import replace

import pytest

from deployments.contract.replica import CARD_NEVER_SUITS
from tests.deployments.placement.test_plan import REAL_T4, manifest
from tests.support.world import World


class Card(World):
    def __init__(self, seed=0, calm=True, cards="0", **facts):
        super().__init__(seed, replace(REAL_T4, cards=tuple(cards)))
        self.calm, self.facts = calm, facts

    def manifest(self, source):
        return manifest(45, **self.facts)

    async def run(self, seconds, always=lambda: True):
        for _ in range(2 * seconds):
            await self.tick()
            assert always()

    def status(self, tag):
        return self.rollout.records.table.models[tag].versions[0]

    def route(self, tag):
        return next(iter(self.rollout.records.table.models[tag].routes.values()))

    def batches(self):
        models = self.rollout.records.table.models
        assert {each.state for each in models.values()} == {"ready"}
        return [self.route(tag).max_batch for tag in models]


def in_a_loop(test):
    @pytest.mark.parametrize("seed", range(2))
    def run(seed):
        asyncio.run(test(seed))

    return run


@in_a_loop
async def test_models_that_come_one_by_one_all_fit_and_a_rollout_keeps_its_batch(seed):
    world = Card(seed)
    for number in range(14):
        world.put(f"m{number}", 1)
        await world.run(40)
        assert number > 6 or set(world.batches()) == {32}
    assert min(world.batches()) == 8
    world.put("m0", 2)
    await world.run(60)
    assert world.status("m0").version == 2 and min(world.batches()) == 8


@in_a_loop
async def test_models_that_may_unload_take_turns_with_whole_batches(seed):
    world = Card(seed)
    for number in range(14):
        world.put(f"m{number}", 1, replicas={"min": 0})
    await world.run(200, lambda: all(app.placement.batch == 32 for app in world.apps.values()))
    assert all(world.status(f"m{number}").admitted for number in range(14))


@in_a_loop
async def test_what_another_program_holds_is_planned_around_until_it_ends(seed):
    world = Card(seed)
    world.foreign = {"0": 0.6}
    world.put("small", 1, gpu=0.1)
    world.put("large", 1, gpu=0.5)
    await world.run(30, lambda: world.loads()["0"] <= 0.4)
    assert "other programs 0.6 of GPU 0" in world.status("large").reason
    world.foreign = {"0": 0}
    await world.run(30)
    assert world.status("large").state == world.status("small").state == "ready"


@in_a_loop
async def test_a_program_that_comes_later_is_planned_around_too(seed):
    world = Card(seed, cards="01")
    world.foreign = {"0": 0, "1": 0}
    world.put("a", 1, gpu=0.2, replicas={"min": 1})
    await world.run(30)
    world.foreign["1"] = 0.95
    world.put("b", 1, replicas={"min": 1})
    await world.run(30, lambda: not world.loads()["1"])
    assert world.status("b").state == "ready" and not world.status("b").fallback


@in_a_loop
async def test_a_whole_crowd_comes_back_from_the_cpu(seed):
    world = Card(seed)
    world.card_trouble = "Its libraries are missing."
    for number in range(14):
        world.put(f"m{number}", 1)
    await world.run(40)
    assert all(world.status(f"m{number}").fallback for number in range(14))
    world.card_trouble = None
    await world.run(200)
    assert world.batches() == [8] * 14


@in_a_loop
async def test_a_fallback_frees_its_share_and_goes_back_with_no_pause(seed):
    world = Card(seed)
    world.card_trouble = "It is full."
    world.put("m", 1)
    await world.run(20)
    assert "It is full. The card is tried again later." in world.status("m").fallback
    assert world.status("m").state == "ready" and not world.loads()

    tried, on_cpu = set(), world.route("m").app
    await world.run(500, lambda: tried.update(world.apps) or world.route("m").app == on_cpu)
    assert len(tried - {on_cpu}) == 4  # after 30, 60, 120 and 240 s

    world.card_trouble = None
    await world.run(500, lambda: world.route("m").app in world.running())
    assert world.status("m").fallback is None and on_cpu not in world.apps and world.loads()["0"]


@in_a_loop
async def test_trials_outlast_restarts_and_leave_no_app_behind(seed):
    world = Card(seed, calm=False)
    world.card_trouble = "It is full."
    for tag in "abc":
        world.put(tag, 1)
    await world.run(100)
    world.card_trouble = None
    del world.folder["c"]
    await world.run(200)
    world.calm = True
    await world.run(600)
    assert sorted(app.tag for app in world.apps.values() if app.placement.share) == ["a", "b"]
    assert len(world.apps) == 2


@in_a_loop
async def test_a_share_that_has_no_effect_is_warned_of(seed):
    world = Card(seed)
    world.put("on_card", 1, gpu=0.3)
    world.put("on_cpu", 1, gpu=0.3, engine="openvino")
    await world.run(20)
    assert not world.status("on_card").warnings and "`gpu` is set, but" in world.status("on_cpu").warnings[0]


@pytest.mark.parametrize(("cause", "facts"), [(CARD_NEVER_SUITS, {}), ("It is full.", {"stateful": True})])
def test_no_trial_is_made_for_wrong_answers_or_at_the_cost_of_state(cause, facts):
    async def run():
        world = Card(**facts)
        world.card_trouble = cause
        world.put("m", 1)
        await world.run(20)
        await world.run(200, lambda: len(world.apps) == 1)
        assert world.status("m").fallback.endswith(cause)

    asyncio.run(run())
