"""Grouping, admission and retries, with a replica that the test plays."""

import asyncio
from dataclasses import replace

import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Manifest, Recipe
from deployments.contract.options import ServerOptions
from deployments.contract.request import ItemResult, Request
from deployments.contract.signature import Signature
from deployments.contract.table import ModelEntry, Route, Table, VersionStatus
from deployments.dispatch.dispatcher import Dispatcher
from deployments.dispatch.lane import AppUnavailable, ReplicaDied

ENDPOINT = Endpoint(signature=Signature(inputs={}, outputs={}), recipe=Recipe(input="x"))
MANIFEST = Manifest(format="", saved_by=None, endpoints={"s": ENDPOINT}, default_signature="s")


class Stage:
    def __init__(self, stateful=False, **options):
        self.calls = []
        self.woken = self.row_seconds = 0
        self.route = Route("first", "app", MANIFEST.model_copy(update={"stateful": stateful}), 32)
        self.dispatcher = Dispatcher(ServerOptions(models=".", **options), self._send, self._wake)
        self.publish(pids=[1])

    def publish(self, pids=None, version=1, **changes):
        changes |= {} if pids is None else {"replicas": frozenset(("node", pid) for pid in pids)}
        self.route = replace(self.route, **changes)
        self.dispatcher.update(Table(1, {"m": ModelEntry({version: self.route}, {version: 1})}))

    async def ask(self, *images, **options):
        task = asyncio.create_task(self.dispatcher.dispatch(Request("m", list(images), **options)))
        await self.settle()
        return task

    async def settle(self):
        for _ in range(8):
            await asyncio.sleep(0)

    async def finish(self, error=None):
        """Answers the oldest call with its own payloads, or fails it."""
        payloads, future, _ = self.calls.pop(0)
        future.set_exception(error) if error else future.set_result(
            [ItemResult([{"echo": each}], 0, self.row_seconds, 1) for each in payloads]
        )
        await self.settle()

    @property
    def groups(self):
        return [payloads for payloads, future, _ in self.calls if not future.done()]

    async def _send(self, app, items, backlog):
        self.calls.append(([item.payload for item in items], asyncio.get_running_loop().create_future(), app))
        return await self.calls[-1][1]

    def _wake(self):
        self.woken += 1


def in_a_loop(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), 10))


@in_a_loop
async def test_a_lone_request_leaves_at_once_and_those_that_wait_leave_together():
    stage = Stage()
    tasks = [await stage.ask(bytes([number])) for number in range(13)]
    assert stage.groups == [[b"\0"], [b"\1"], [b"\2"]]
    await stage.finish()
    assert stage.groups[-1] == [b"\3", b"\4", b"\5", b"\6"]
    while stage.calls:
        await stage.finish()
    assert [task.result().predictions for task in tasks] == [
        [{"echo": bytes([number])}] for number in range(13)
    ]


@in_a_loop
async def test_nothing_is_held_back_from_a_batch_that_waits_to_fill():
    for stateful, calls in ((False, 8), (True, 1)):
        stage = Stage(stateful)
        stage.publish(waits_to_fill=True, max_batch=8)
        tasks = [await stage.ask(b"x") for _ in range(10)]
        assert stage.groups == [[b"x"]] * calls
        while stage.calls:
            await stage.finish()
        assert all(task.result().predictions == [{"echo": b"x"}] for task in tasks)


@in_a_loop
async def test_one_large_request_is_spread_over_the_replicas():
    stage = Stage()
    stage.publish(pids=[1, 2, 3, 4])
    await stage.ask(*[b"x"] * 48)
    assert [len(group) for group in stage.groups] == [4] * 12


@in_a_loop
async def test_a_full_queue_refuses_at_once_and_recovers():
    stage = Stage(max_queue_rows=4)
    await stage.ask(*[b"x"] * 6)
    with pytest.raises(TagserveError, match="max-queue-rows") as caught:
        (await stage.ask(b"y")).result()
    assert caught.value.code == "overloaded"
    await stage.finish()
    await stage.finish()
    assert not (await stage.ask(b"y")).done()


@in_a_loop
async def test_the_queue_is_bounded_in_bytes_too():
    stage = Stage(max_queue_mb=1 / 1024)
    await stage.ask(bytes(1024))
    assert "--max-queue-mb" in (await stage.ask(b"y")).exception().message
    with pytest.raises(TagserveError, match="--max-queue-mb"):
        stage.dispatcher.receive("m")
    await stage.finish()
    assert not (await stage.ask(b"y")).done()


@in_a_loop
async def test_a_request_counts_once_by_the_larger_of_its_body_and_its_items():
    for body, image, is_full in ((600, 600, False), (1100, 10, True), (10, 1100, True)):
        stage = Stage(max_queue_mb=1 / 1024)
        (receipt := stage.dispatcher.receive("m")).add(body)
        first = asyncio.create_task(stage.dispatcher.dispatch(Request("m", [bytes(image)]), receipt))
        await stage.settle()
        assert (await stage.ask(b"y")).done() == is_full and not first.done()


@in_a_loop
async def test_a_shadow_s_copies_never_fill_the_callers_queue():
    stage = Stage(max_queue_mb=1 / 1024)
    routes = {1: stage.route, 2: replace(stage.route, revision="second", app="shadow")}
    stage.dispatcher.update(Table(2, {"m": ModelEntry(routes, {1: 1}, shadow=2)}))
    await stage.ask(bytes(2000))
    await stage.finish()
    await stage.ask(b"y")
    assert [app for _, _, app in stage.calls] == ["shadow", "app"]


@in_a_loop
async def test_a_tag_is_reported_as_asked_for_only_until_it_has_loaded():
    stage = Stage()
    stage.dispatcher.update(Table(1, {"m": ModelEntry(versions=(VersionStatus(1, "loading"),))}))
    assert (await stage.ask(b"x")).exception().code == "not_ready"
    assert stage.dispatcher.report("r", {}).asked_for == {"m"}
    stage.publish()
    assert not stage.dispatcher.report("r", {}).asked_for


@in_a_loop
async def test_work_whose_caller_has_gone_is_dropped_and_its_neighbours_are_not():
    stage = Stage()
    tasks = [await stage.ask(bytes([number])) for number in range(5)]
    tasks[3].cancel()
    tasks[0].cancel()
    await stage.settle()
    assert stage.groups == [[b"\1"], [b"\2"], [b"\4"]]


@in_a_loop
async def test_a_deadline_ends_the_wait():
    stage = Stage()
    with pytest.raises(TagserveError, match=r"within 0\.01 s"):
        await (await stage.ask(b"x", timeout=0.01))
    assert stage.dispatcher.report("r", {}).idle_seconds["first"] > 0


@in_a_loop
async def test_an_input_that_kills_replicas_never_takes_the_last_one_and_is_then_refused():
    stage = Stage()
    stage.publish(pids=[1, 2])
    killer = await stage.ask(b"killer")
    for survivor, replacement in ((2, 3), (3, 4)):
        await stage.finish(ReplicaDied())
        stage.publish(pids=[survivor])
        await stage.settle()
        assert stage.groups == []
        stage.publish(pids=[survivor, replacement])
        await stage.settle()
    await stage.finish(ReplicaDied())
    for task in (killer, await stage.ask(b"killer")):
        assert "crashed the model" in task.result().predictions[0].message
    assert stage.calls == []


@in_a_loop
async def test_items_of_a_dead_replica_are_retried_one_at_a_time():
    stage = Stage()
    task = await stage.ask(b"a", b"b", b"c", b"d", b"e", b"f")
    await stage.finish(ReplicaDied())
    await stage.finish()
    await stage.finish()
    stage.publish(pids=[2])
    await stage.settle()
    for expected in (b"a", b"b"):
        assert stage.groups == [[expected]]
        await stage.finish()
    assert b"".join(each["echo"] for each in task.result().predictions) == b"abcdef"


@in_a_loop
async def test_a_model_with_state_is_never_retried():
    stage = Stage(stateful=True)
    task = await stage.ask(b"a")
    await stage.finish(ReplicaDied())
    assert task.result().predictions[0].code == "unavailable"


@in_a_loop
async def test_an_old_app_counts_as_in_use_until_its_requests_are_answered():
    stage = Stage()
    await stage.ask(b"a")
    stage.publish(version=2, revision="second", app="new")
    assert stage.dispatcher.report("r", {}).apps_in_use == {"app", "new"}
    await stage.finish()
    assert stage.dispatcher.report("r", {}).apps_in_use == {"new"}


@in_a_loop
async def test_a_request_whose_version_goes_away_is_routed_again():
    stage = Stage()
    task = await stage.ask(b"a")
    stage.publish(version=2, revision="second", app="new")
    await stage.finish(AppUnavailable())
    await stage.finish()
    assert task.result().version == 2


@in_a_loop
async def test_a_request_for_an_unloaded_model_asks_for_it_and_waits():
    stage = Stage()
    stage.publish(app=None)
    task = await stage.ask(b"a")
    assert (stage.woken, stage.groups, stage.dispatcher.report("r", {}).idle_seconds) == (1, [], {"first": 0})
    stage.publish(app="again")
    await stage.settle()
    await stage.finish()
    assert task.result().predictions == [{"echo": b"a"}]


@in_a_loop
async def test_each_request_ends_at_its_own_deadline_in_whatever_order_they_came():
    stage = Stage()
    long, middle, short = [await stage.ask(b"a", timeout=seconds) for seconds in (9, 0.2, 0.05)]
    for task in (short, middle):
        with pytest.raises(TagserveError, match="did not answer within"):
            await task
    await stage.finish()
    assert (await long).predictions == [{"echo": b"a"}]
