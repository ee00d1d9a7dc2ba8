"""The rollout against a fake Serve and a fake clock, through random changes, failures and restarts."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings, VersionSettings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.contract.table import RouterReport, Table
from deployments.placement.hardware import MB, Hardware
from deployments.placement.plan import Placement, demand, plan
from deployments.prepare.staging import CopyError
from deployments.supervisor.apps import AppStatus
from deployments.supervisor.rollout import Rollout
from tests.deployments.placement.test_plan import machine, manifest, random_shares

BAD = ("broken settings", "fails to prepare", "fails to start")


class Killed(BaseException):
    """The Supervisor's process ends in the middle of a step."""


@dataclass
class App:
    tag: str
    placement: Placement
    due: float
    """When it has started, failed or gone."""
    failure: AppStatus | None = None
    deleted: bool = False


class World:
    """Plays Serve, the preparer, the models folder and one router."""

    slots = 2

    def __init__(self, seed, hardware):
        self.chance, self.now, self.calm = random.Random(seed), 1000.0, False
        self.folder, self.apps, self.checkpoint, self._hardware = {}, {}, None, hardware
        self.router, self.calls, self.busy_tags = Table(), {}, set()
        self.pinned, self.preparing, self.stumbled = set(), set(), set()
        self.restart()

    def restart(self):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        self.rollout = Rollout("owner", self, self, lambda: None, lambda: self.now)

    def happens(self, probability):
        return not self.calm and self.chance.random() < probability

    def maybe_die(self):
        if self.happens(0.03):
            raise Killed

    def hardware(self):
        return self._hardware

    def deploy(self, revision, hardware):
        self.maybe_die()
        app = App(revision.source.tag, revision.placement, self.now + self.chance.uniform(0, 4))
        if fate(revision.source) == "fails to start":
            app.failure = AppStatus(True, "It is bad.")
        elif revision.source.revision not in self.stumbled and self.happens(0.2):
            self.stumbled.add(revision.source.revision)
            app.failure = AppStatus(True)
        self.apps[revision.app] = app
        assert max(self.loads().values(), default=0) < 1.00001, "a card was promised more than it has"
        self.maybe_die()

    def delete(self, app):
        assert app not in self.in_use(), "an app was deleted under the router"
        self.maybe_die()
        if app in self.apps:
            self.apps[app].deleted, self.apps[app].due = True, self.now + self.chance.uniform(0, 2)
        self.maybe_die()

    def loads(self):
        loads = Counter()
        for app in self.apps.values():
            for card in app.placement.cards:
                loads[card] += app.placement.share
        return loads

    def running(self):
        return {
            name
            for name, app in self.apps.items()
            if app.due <= self.now and not (app.failure or app.deleted)
        }

    def replicas(self):
        about = {
            "node": "n",
            "pid": 1,
            "engine": "tensorflow",
            "engine_reason": "",
            "device": "cpu",
            "cores": 2,
        }
        return {name: [about] * self.apps[name].placement.min_replicas for name in self.running()}

    def statuses(self):
        self.apps = {name: app for name, app in self.apps.items() if not app.deleted or app.due > self.now}
        return {name: (app.due <= self.now and app.failure) or AppStatus() for name, app in self.apps.items()}

    def save(self, checkpoint):
        self.maybe_die()
        self.checkpoint = checkpoint

    def load(self):
        return self.checkpoint

    async def prepare(self, source):
        due = self.now + self.chance.uniform(0, 3)
        self.preparing.add(entry := (source.revision, due))
        try:
            while self.now < due:
                await asyncio.sleep(0)
        finally:
            self.preparing.remove(entry)
        if fate(source) == "fails to prepare":
            raise LoadError("It is damaged.")
        if self.happens(0.1):
            raise CopyError("It changed while it was read.")
        choice = SimpleNamespace(engine="tensorflow", reason="")
        return SimpleNamespace(key=source.revision, manifest=manifest(1), choice=lambda device: choice)

    def keep_only(self, keys):
        self.pinned = keys

    def put(self, tag, number, kind="good", **settings):
        files, problem = (
            {"m": SourceFile(kind, str(self.chance.random()))},
            "Bad." if kind == BAD[0] else None,
        )
        self.folder.setdefault(tag, {})[number] = source = Source(
            tag, number, files, Settings(**settings), problem
        )
        return source

    def change_the_folder(self, settings):
        chance = self.chance
        versions = self.folder.get(tag := chance.choice(list(settings)), {})
        action = chance.choice(["add"] * 3 + ["replace", "remove"] * 2 + ["remove the tag"])
        if action == "remove the tag" or (action == "remove" and len(versions) < 2):
            self.folder.pop(tag, None)
        elif action == "remove":
            del versions[chance.choice(list(versions))]
        else:
            number = (
                chance.choice(list(versions)) if versions and action == "replace" else max([0, *versions]) + 1
            )
            self.put(tag, number, chance.choice(["good"] * 5 + list(BAD)), **settings[tag])

    def in_use(self):
        return routed_apps(self.router) | self.calls.keys()

    def report(self):
        idle = {
            route.revision: 0 if tag in self.busy_tags else 1000
            for tag, entry in self.router.models.items()
            for route in entry.routes.values()
        }
        self.rollout.record_report(RouterReport("router", self.router.number, self.in_use(), idle))

    async def tick(self):
        self.now += 0.5
        wanted = {tag: TagSources(dict(each), VersionSettings()) for tag, each in self.folder.items()}
        try:
            await asyncio.sleep(0)
            await self.rollout.reconcile(wanted, None)
            await asyncio.sleep(0)
            assert {name for name, _ in self.preparing} <= self.rollout.records.revisions.keys()
        except Killed:
            self.restart()
            self.report()
            return
        self.calls = {app: until for app, until in self.calls.items() if until > self.now}
        self.calls |= {app: self.now + 3 for app in sorted(routed_apps(self.router)) if self.happens(0.2)}
        if not self.happens(0.5):  # else it has yet to hear of the new table
            self.report()
            self.router = self.rollout.records.table
        if not self.happens(0.3) or not self.rollout.live_reports(self.now + 5):
            self.report()


def fate(source):
    return source.files["m"].path


def routed_apps(table):
    return frozenset(
        route.app for entry in table.models.values() for route in entry.routes.values() if route.app
    )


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
    planned = plan(
        [demand(each, manifest(1), "tensorflow", hardware, len(shares)) for each in sources],
        hardware,
        len(shares),
    )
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
