"""The rollout against a fake Serve and a fake clock, through random changes, failures and restarts."""

import asyncio
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings, VersionSettings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.contract.table import RouterReport, Table
from deployments.supervisor.apps import AppStatus
from deployments.supervisor.placement import Hardware
from deployments.supervisor.rollout import Rollout
from deployments.supervisor.staging import CopyError
from tests.deployments.supervisor.test_placement import manifest

BAD = ("broken settings", "fails to prepare", "fails to start")


class Killed(BaseException):
    """The Supervisor's process ends in the middle of a step."""


@dataclass
class App:
    fails: bool
    due: float
    """When it has started, failed or gone."""
    deleted: bool = False


class World:
    """Plays Serve, the preparer, the models folder and one router."""

    def __init__(self, seed):
        self.chance, self.now = random.Random(seed), 1000.0
        self.folder, self.apps, self.checkpoint = {}, {}, None
        self.router, self.calm = Table(), False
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
        return Hardware(cores=2)

    def deploy(self, revision, hardware):
        self.maybe_die()
        fails = fate(revision.source) == "fails to start"
        self.apps[revision.app] = App(fails, self.now + self.chance.uniform(0, 4))
        self.maybe_die()

    def delete(self, app):
        assert app not in routed_apps(self.router), "an app was deleted under the router"
        self.maybe_die()
        if app in self.apps:
            self.apps[app] = App(False, self.now + self.chance.uniform(0, 2), deleted=True)
        self.maybe_die()

    def running(self):
        return {
            name for name, app in self.apps.items() if app.due <= self.now and not (app.fails or app.deleted)
        }

    def replicas(self):
        about = {"node": "n", "pid": 1, "engine": "e", "engine_reason": "", "device": "cpu", "cores": 2}
        return {name: [about] for name in self.running()}

    def statuses(self):
        self.apps = {name: app for name, app in self.apps.items() if not app.deleted or app.due > self.now}
        return {
            name: AppStatus(True, "It is bad.") if app.fails and app.due <= self.now else AppStatus()
            for name, app in self.apps.items()
        }

    def save(self, checkpoint):
        self.maybe_die()
        self.checkpoint = checkpoint

    def load(self):
        return self.checkpoint

    async def prepare(self, source):
        due = self.now + self.chance.uniform(0, 3)
        while self.now < due:
            await asyncio.sleep(0)
        if fate(source) == "fails to prepare":
            raise LoadError("It is damaged.")
        if self.happens(0.1):
            raise CopyError("It changed while it was read.")
        choice = SimpleNamespace(engine="tensorflow", reason="")
        return SimpleNamespace(key=source.revision, manifest=manifest(1), choice=lambda device: choice)

    def keep_only(self, keys):
        pass

    def change_the_folder(self):
        chance = self.chance
        versions = self.folder.setdefault(tag := chance.choice("ab"), {})
        action = chance.choice(
            ["add", "add", "add", "replace", "replace", "remove", "remove", "remove the tag"]
        )
        if action == "remove the tag":
            versions.clear()
        elif action == "remove" and versions:
            del versions[chance.choice(list(versions))]
        else:
            number = (
                chance.choice(list(versions)) if versions and action == "replace" else max([0, *versions]) + 1
            )
            kind = chance.choice(["good"] * 5 + list(BAD))
            problem = "The settings are broken." if kind == "broken settings" else None
            versions[number] = Source(
                tag, number, {"m": SourceFile(kind, str(chance.random()))}, Settings(), problem
            )
        if not versions:
            del self.folder[tag]

    async def tick(self):
        self.now += 0.5
        wanted = {tag: TagSources(dict(each), VersionSettings()) for tag, each in self.folder.items()}
        try:
            await asyncio.sleep(0)
            await self.rollout.step(wanted, None)
        except Killed:
            self.restart()
        if not self.happens(0.5):  # else the router has yet to hear of it
            self.router = self.rollout.records.table
        self.rollout.hear(RouterReport("router", self.router.number, routed_apps(self.router)))


def fate(source):
    return source.files["m"].path


def routed_apps(table):
    return frozenset(route.app for entry in table.models.values() for route in entry.routes.values())


async def live_through(seed):
    world, served = World(seed), set()
    for tick in range(200):
        world.calm = tick >= 140
        if world.happens(0.15):
            world.change_the_folder()
        if world.happens(0.03):
            world.restart()
        await world.tick()

        answering = {tag for tag, entry in world.router.models.items() if entry.traffic}
        served = served & world.folder.keys()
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


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in range(0, 60, 20)], ids=str)
def test_a_tag_that_served_keeps_serving_and_no_app_is_left_behind(seeds):
    for seed in seeds:
        print("seed", seed)
        asyncio.run(live_through(seed))
