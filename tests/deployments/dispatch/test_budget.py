"""Waiting for memory."""

import asyncio
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.options import ServerOptions
from deployments.contract.request import ItemResult, MemoryRequest
from deployments.dispatch import lane
from deployments.dispatch.budget import Budget
from deployments.dispatch.reply_memory import ReplyMemory
from tests.deployments.dispatch.test_lane import Stage, in_a_loop

MB = 2**20


def test_models_are_served_in_rotation_and_a_small_claim_waits_for_nobody():
    budget, granted = Budget(ServerOptions(models=".", request_memory_mb=100)), []
    sizes = {"a1": 70, "a2": 70, "a3": 70, "b1": 70, "c1": 2, "a4": 2}
    claims = {
        name: budget.claim(name[0], size * MB, lambda name=name: granted.append(name))
        for name, size in sizes.items()
    }
    assert granted == ["a1", "c1", "a4"]
    for name in ("a1", "a2", "b1"):
        claims[name].release()
    assert granted == ["a1", "c1", "a4", "a2", "b1", "a3"]


def test_a_hook_s_answer_counts_whatever_its_keys_are():
    memory = ReplyMemory(Budget(ServerOptions(models=".")), SimpleNamespace(as_json=False, tag="a"))
    memory.add(SimpleNamespace(predictions=[{"index": 0, "label": "a", "score": np.zeros(MB, np.uint8)}]))
    assert memory.size > MB


async def needing(stage, size, least):
    stage.calls.pop(0)[1].set_result([MemoryRequest(size * MB, least * MB, "An image of 1x2")])
    await stage.settle()


@in_a_loop
async def test_a_large_item_waits_until_the_replica_has_finished_with_another_whose_caller_has_gone():
    stage = Stage(request_memory_mb=100)
    first, second = await stage.ask(b"first"), await stage.ask(b"second")
    await needing(stage, 70, 70)
    await needing(stage, 70, 70)
    first.cancel()
    await stage.settle()
    assert stage.groups == [[b"first"]]
    await stage.finish()
    await stage.finish()
    assert second.result().predictions == [{"echo": b"second"}]


@in_a_loop
async def test_only_an_item_whose_single_row_is_too_large_is_refused():
    stage = Stage(request_memory_mb=100)
    refused, _ = await stage.ask(b"one"), await stage.ask(b"many")
    await needing(stage, 101, 101)
    await needing(stage, 500, 50)
    assert "An image of 1x2 would take about 101 MB" in refused.result().predictions[0].message
    assert stage.groups == [[b"many"]]


@in_a_loop
async def test_a_reply_that_outgrows_the_limit_is_refused_and_leaves_its_memory_free():
    stage = Stage(request_memory_mb=100)

    async def answered_with(megabytes):
        task = await stage.ask(b"x")
        outputs = {"y": np.zeros(megabytes * MB, np.uint8)}
        stage.calls.pop(0)[1].set_result([ItemResult([{"outputs": outputs}], 0, 0, 1)])
        return await asyncio.wait_for(task, 5)

    with pytest.raises(TagserveError, match="The reply would take"):
        await answered_with(30)
    assert (await answered_with(20)).rows == 1


@in_a_loop
async def test_a_call_that_nobody_answers_or_waits_for_gives_its_memory_up():
    stage = Stage(request_memory_mb=100)
    first, _ = await stage.ask(b"first"), await stage.ask(b"second")
    await needing(stage, 70, 70)
    await needing(stage, 70, 70)
    with patch.object(lane, "_ABANDONED_SECONDS", 0):
        first.cancel()
        await stage.settle()
        await stage.settle()
    assert stage.groups[-1] == [b"second"]


@in_a_loop
async def test_a_wait_for_a_reply_s_memory_fills_the_queue_and_its_timeout_says_so():
    stage = Stage(request_memory_mb=100, max_queue_rows=2)
    with patch.object(ReplyMemory, "_row_size", return_value=70 * MB):
        _, waiting, refused = await stage.ask(b"a"), await stage.ask(b"b", timeout=0.5), await stage.ask(b"c")
    assert (
        list(stage.dispatcher.queue_depths().values()) == [[2]] and refused.exception().code == "overloaded"
    )
    with pytest.raises(TagserveError, match="waiting for memory"):
        await waiting


@in_a_loop
async def test_rows_that_wait_for_a_reply_s_memory_keep_no_old_app_in_use():
    stage = Stage(request_memory_mb=100)
    with patch.object(ReplyMemory, "_row_size", return_value=70 * MB):
        _, waiting = await stage.ask(b"a"), await stage.ask(b"b")
    await stage.finish()  # and nobody has sent its reply, so it keeps its memory
    stage.publish(version=2, revision="second", app="new")
    assert stage.dispatcher.report("r", {}).apps_in_use == {"new"} and not waiting.done()


@in_a_loop
async def test_a_failed_version_answers_even_an_item_that_gets_its_memory_at_that_moment():
    stage = Stage(request_memory_mb=100)
    tasks = await stage.ask(b"first"), await stage.ask(b"second")
    await needing(stage, 80, 80)
    await needing(stage, 80, 80)
    await stage.finish(lane.ReplicaDied())
    stage.publish(app=None, problem="It broke.")
    assert [(await task).predictions[0].code for task in tasks] == ["load_failed"] * 2
