"""The Supervisor's control loop against a fake Serve and a fake clock."""

import asyncio
import logging
import os
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from deployments.contract.errors import LoadError
from deployments.contract.options import ServerOptions
from deployments.contract.replica import CardError
from deployments.contract.settings import Settings, VersionSettings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.contract.table import RouterReport, Table
from deployments.placement.plan import Placement
from deployments.prepare.staging import CopyError
from deployments.sources.verdicts import Verdicts
from deployments.supervisor.apps import AppStatus
from deployments.supervisor.rollout import Rollout
from deployments.supervisor.scoring import Scorer
from tests.deployments.placement.test_plan import manifest

OPTIONS = ServerOptions(models=".")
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

    slots, cache, made_by = 2, Path(os.devnull), "this code"

    def __init__(self, seed, hardware):
        self.chance, self.now, self.calm = random.Random(seed), 1000.0, False
        self.folder, self.apps, self.checkpoint, self._hardware = {}, {}, None, hardware
        self.router, self.calls, self.busy_tags = Table(), {}, set()
        self.pinned, self.preparing, self.stumbled = set(), set(), set()
        self.foreign, self.card_trouble = {}, None
        self.restart()

    def restart(self):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        self.rollout = Rollout(
            "owner",
            self,
            self,
            Verdicts(self.cache),
            self.scorer(),
            lambda: None,
            logging.DEBUG,
            lambda: self.now,
        )

    def scorer(self):
        return Scorer(OPTIONS, lambda: None)

    def wanted(self):
        return {tag: TagSources(dict(each), VersionSettings()) for tag, each in self.folder.items()}

    def fate(self, source):
        return fate(source)

    def manifest(self, source):
        return manifest(1)

    def happens(self, probability):
        return not self.calm and self.chance.random() < probability

    def stumbles(self, work):
        """Whether it fails for no lasting reason, which it does once at most."""
        if work in self.stumbled or not self.happens(0.2):
            return False
        self.stumbled.add(work)
        return True

    def maybe_die(self):
        if self.happens(0.03):
            raise Killed

    def hardware(self):
        return self._hardware

    def shares_in_use(self):
        loads = self.loads(self.running())
        return {card: round(loads[card] + share, 2) for card, share in self.foreign.items()}

    def deploy(self, revision, hardware):
        self.maybe_die()
        app = App(revision.source.tag, revision.placement, self.now + self.chance.uniform(0, 4))
        if self.fate(revision.source) == "fails to start":
            app.failure = AppStatus(True, "It is bad.")
        elif revision.placement.share and self.card_trouble:
            app.failure = AppStatus(True, CardError.because("0", self.card_trouble).message)
        elif self.stumbles(revision.source.revision):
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

    def loads(self, names=None):
        loads = Counter()
        for app in map(self.apps.get, self.apps if names is None else names):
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
        if self.fate(source) == "fails to prepare":
            raise LoadError("It is damaged.")
        if self.stumbles(("prepare", source.revision)):
            raise CopyError("It changed while it was read.")
        choice = SimpleNamespace(engine="tensorflow", reason="")
        return SimpleNamespace(
            key=source.revision,
            manifest=self.manifest(source),
            choice=lambda device: choice,
            peak=lambda: None,
        )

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
        wanted = self.wanted()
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
