"""Busy models take turns on a crowded CPU, and nobody waits long for one."""

import asyncio
from dataclasses import replace

import pytest

from deployments.contract.request import Request
from deployments.contract.table import Cpu, ModelEntry, Table
from deployments.dispatch.cpu_slots import CpuSlots
from tests.deployments.dispatch.test_lane import Stage, in_a_loop

CPU = Cpu("node", 2)


def crowded():
    scheduler, woken = CpuSlots(), []
    lanes = [lambda number=number: woken.append(number) for number in range(6)]
    assert [scheduler.wait_for(lane, CPU, 0.1, 0, 60) for lane in lanes[:3]] == [0, 0, 0]
    return scheduler, lanes, woken


def test_turns_pass_in_order_of_arrival_and_over_those_that_gave_up():
    scheduler, lanes, woken = crowded()
    assert not scheduler.is_crowded(lanes[0])
    assert all(scheduler.wait_for(lane, CPU, 0.1, 0, 60) for lane in lanes[3:]) and scheduler.is_crowded(
        lanes[0]
    )
    for number in (3, 0, 1):
        scheduler.leave(lanes[number])
    assert woken == [4, 5] and scheduler.wait_for(lanes[4], CPU, 0.1, 0, 60) == 0
    assert scheduler.wait_for(lanes[0], CPU, 0.1, 0, 60) and not scheduler.wait_for(
        lanes[1], Cpu("other", 2), 1, 0, 60
    )


@pytest.mark.parametrize(
    ("row_seconds", "deadline", "wait"),
    [(0, 60, 0), (0.001, 60, 0.003), (0.1, 60, 0.3), (9, 60, 2), (9, 1, 0.25)],
)
def test_the_wait_is_bounded_by_the_model_s_own_cost_and_its_deadline(row_seconds, deadline, wait):
    scheduler, lanes, _ = crowded()
    assert scheduler.wait_for(lanes[3], CPU, row_seconds, 0, deadline) == pytest.approx(wait)
    assert scheduler.wait_for(lanes[3], CPU, row_seconds, wait * 1.001, deadline) == 0


async def four_models(row_seconds):
    """On one core, each having answered once. Then `a` and `b` are given work, and keep it."""
    stage = Stage()
    stage.row_seconds = row_seconds
    routes = {tag: replace(stage.route, revision=tag, app=tag, cpu=Cpu("node", 1)) for tag in "abcd"}
    stage.dispatcher.update(Table(2, {tag: ModelEntry({1: each}, {1: 1}) for tag, each in routes.items()}))

    async def ask(tag, image):
        task = asyncio.create_task(stage.dispatcher.dispatch(Request(tag, [image])))
        await stage.settle()
        return task

    for tag in routes:
        task = await ask(tag, b"")
        await stage.finish()
        await task
    return stage, ask, [await ask("a", b"a"), await ask("b", b"b")]


@in_a_loop
async def test_requests_gather_while_their_model_waits_and_one_that_is_withdrawn_frees_its_place():
    stage, ask, _held = await four_models(row_seconds=100)
    gone = await ask("d", b"gone")
    tasks = [await ask("c", b"1"), await ask("c", b"2"), await ask("a", b"more")]
    assert stage.groups == [[b"a"], [b"b"]]
    gone.cancel()
    await stage.settle()
    await stage.finish()
    await stage.settle()
    assert stage.groups == [[b"b"], [b"1", b"2"]]
    await stage.finish()
    assert stage.groups == [[b"1", b"2"], [b"more"]]
    await stage.finish()
    assert [(await task).predictions for task in tasks[:2]] == [[{"echo": b"1"}], [{"echo": b"2"}]]


@in_a_loop
async def test_models_that_hang_hold_nobody_up_for_good():
    stage, ask, _held = await four_models(row_seconds=0.005)
    task = await ask("c", b"c")
    while [b"c"] not in stage.groups:
        await asyncio.sleep(0.001)
    stage.calls.reverse()
    await stage.finish()
    assert (await task).predictions == [{"echo": b"c"}]
