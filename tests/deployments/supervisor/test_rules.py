"""The seven rules of docs/versions.md, through seeded histories of a team's work and its mishaps."""

import asyncio
import json
import shutil

import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.request import ItemResult, Request
from deployments.contract.table import ModelEntry
from deployments.dispatch.dispatcher import Dispatcher
from deployments.monitoring.metrics import MetricsRecorder
from deployments.monitoring.trace import CURRENT, Trace
from deployments.placement.hardware import MB, Hardware
from tests.support.histories import PIPELINE, History
from tests.support.world import OPTIONS, routed_apps

GATES = [{"max_drop": 0.05}] * 2 + [{"min_accuracy": 0.75}, {"min_accuracy": 0.6, "max_drop": 0.05}, {}]
TRAITS = [{}] * 8 + [
    {"fate": "fails to prepare"},
    {"fate": "fails to start"},
    {"kind": "text"},
    {"label": "kitten"},
    {"label": "kitten"},
    {"photos": False},
]


class Checked(History):
    """Draws what happens, and checks each table that the server publishes."""

    def __init__(self, place, seed):
        self.verdicts, self.stored, self.copies, self.log = {}, {}, [], []
        super().__init__(place, seed, Hardware(2, memory_bytes=2400 * MB) if seed % 4 == 0 else None)
        self.new_server()

    def new_server(self, cache=False):
        super().new_server(cache)
        self.before, self.kept_out, self.changed_at = self.table, set(), self.now
        stored = (json.loads(each.read_text())["digest"] for each in self.pets.glob(".verdicts/*.json"))
        self.verdicts = self.verdicts if cache else {each: self.stored[each] for each in stored}
        self.recorder = MetricsRecorder()
        self.dispatcher = Dispatcher(OPTIONS, self.answer, lambda: None, self.recorder)

    def store_verdicts(self):
        super().store_verdicts()
        unstored = self.entry.unstored if self.entry else ()
        self.stored = self.stored | {each.digest: self.verdicts[each.digest] for each in unstored}

    def act(self):
        chance, versions = self.chance, self.versions
        some, other = (chance.choice([*versions, *versions, max(versions, default=0) + 1]) for _ in range(2))
        accuracy, share = (
            chance.choice([0.33, 0.7, 0.8, 0.8, 0.84, 0.9, 0.9, 1]),
            chance.choice([1, 10, 50, 90]),
        )
        lax = "evaluation: {photos: holdout, min_accuracy: 0}"
        actions = [
            (6, "train", lambda: self.train(max(versions, default=0) + 1, accuracy, **chance.choice(TRAITS))),
            (1, "overwrite", lambda: self.train(some, accuracy, **chance.choice(TRAITS))),
            (1, "delete", lambda: len(versions) > 1 and self.remove(f"pets/{some}")),
            (1, "own gate", lambda: some in versions and self.settings.get("evaluation") and self.write(f"pets/{some}/model.yaml", lax)),
            (2, "gate", lambda: self.set_gate(**chance.choice(GATES))),
            (1, "relabel", lambda: self.relabel(0.2 - self.mislabelled)),
            (1, "preprocessing", lambda: self.configure(image={"scale": chance.choice(["0..1", "-1..1"])})),
            (1, "promote", lambda: self.choose(traffic={some: 100})),
            (2, "canary", lambda: self.choose(traffic={some: 100 - share, other: share}, shadow=None)),
            (1, "latest", lambda: self.configure(versions={"serve": chance.choice(["latest", "latest 2", "all"])})),
            (1, "label", lambda: self.choose(labels={"stable": some})),
            (1, "shadow", lambda: self.choose(shadow=some)),
            (1, "pipeline", lambda: chance.choice([lambda: self.write("sorter.yaml", PIPELINE), lambda: self.remove("sorter.yaml")])()),
            (1, "empty settings", lambda: self.write("pets/model.yaml", "")),
            (1, "no settings", lambda: self.remove("pets/model.yaml")),
            (1, "chmod", self.touch_everything),
            (3, "store", self.store_verdicts),
            (1, "restart", lambda: self.new_server(cache=True)),
            (2, "container", self.new_server),
            (1, "supervisor", self.restart),
        ]  # fmt: skip
        ((_, name, action),) = chance.choices(actions, [each[0] for each in actions])
        action()
        self.changed_at = self.now
        self.log.append((self.now, name, some, self.versions, dict(self.settings)))

    def described(self):
        return self.entry and [(each.version, each.state, each.reason) for each in self.entry.versions]

    def choose(self, **changes):
        policy = {key: each for key, each in (self.settings.get("versions", {}) | changes).items() if each}
        if policy.get("shadow") in policy.get("traffic", {}):
            del policy["shadow"]
        self.configure(versions=policy)

    async def tick(self):
        await super().tick()
        if self.rollout.records.wanted is not self.settled:  # the Supervisor died in this round
            self.before = self.table
            return
        table, sources = self.table, self.settled.get("pets")
        assert routed_apps(self.router) <= self.running(), "a route leads to no running app"
        if sources and self.entry:
            before = self.before.models.get("pets", ModelEntry())
            self.check_weights(sources.policy, before)
            self.check_gate(sources)
            self.check_fitness(before)
        if table.number != self.before.number:
            await self.check_figures()
        self.before = table

    def check_weights(self, policy, before):
        """Rule 2."""
        entry, weights = self.entry, policy and {n: each for n, each in policy.traffic.items() if each}
        assert entry.traffic.keys() <= entry.routes.keys()
        if not weights or (entry.traffic == before.traffic and not (entry.unserved or before.unserved)):
            return
        total, oldest = sum(weights.values()), min(weights)
        assert sum(entry.split.values()) == total
        for version, weight in entry.traffic.items():
            assert version in weights, "a version that is not named has traffic"
            assert weight == weights[version] or (version == oldest and weights[oldest] > total / 2)

    def check_gate(self, sources):
        """Rules 3, 4 and 5."""
        entry, file = self.entry, self.pets / "model.yaml"
        bounds = sources.gate and (sources.gate.min_accuracy, sources.gate.max_drop)
        if (stated := self.settings.get("evaluation")) and self.now - self.changed_at > 1 and file.exists():
            assert not file.read_text() or bounds == (stated.get("min_accuracy"), stated.get("max_drop"))
        for verdict in entry.unstored:
            if verdict != self.verdicts.get(verdict.digest, [None])[0]:
                self.check_verdict(verdict, sources)
        if not bounds:
            return
        for route in entry.routes.values():
            assert self.verdicts[route.manifest.digest][0].passed, "a version answers with no pass"
        answering = {route.revision for route in entry.routes.values()}
        admitted = {each.revision for each in entry.versions if each.admitted} | answering
        self.kept_out = {n for n, each in sources.versions.items() if each.revision not in admitted}
        for status in (each for each in entry.versions if each.verdict and not each.verdict.passed):
            verdict, mislabelled = self.verdicts[status.verdict.digest]
            assert not verdict.passed, "a pass did not stand"
            assert (verdict.min_accuracy, verdict.max_drop) == bounds, "a refusal outlived its gate"
            assert mislabelled == self.mislabelled or self.now - self.changed_at < 12, "or its photos"

    def check_verdict(self, verdict, sources):
        gate, (old, mislabelled) = sources.gate, self.verdicts.get(verdict.digest, (None, None))
        model = next(
            self.models[name] for name, each in self.manifests.items() if each.digest == verdict.digest
        )
        if old:
            assert not old.passed, "a pass did not stand"
            same_gate = (old.min_accuracy, old.max_drop) == (gate.min_accuracy, gate.max_drop)
            assert not same_gate or mislabelled != self.mislabelled, "a refusal did not stand"
        self.verdicts[verdict.digest] = verdict, self.mislabelled
        if verdict.accuracy is None:
            assert verdict.version not in self.kept_out and not old, "it got in while the gate was away"
            return
        least, most, accuracy = gate.min_accuracy or 0, gate.max_drop, self.accuracy(model)
        assert (verdict.accuracy, verdict.min_accuracy, verdict.max_drop) == (
            accuracy,
            gate.min_accuracy,
            most,
        )
        drop = 0
        if most is not None and verdict.baseline_version is None:
            weighted = [n for n, each in sources.policy.traffic.items() if each]
            heaviest = max(sorted(weighted), key=sources.policy.traffic.get, default=verdict.version)
            assert verdict.version <= min(*sources.versions, heaviest), "it passed with no baseline"
        elif most is not None:
            known = [
                (each, self.manifests[name].digest) for name, each in self.models.items() if "run" in each
            ]
            fair = [
                self.verdicts[digest][0]
                for each, digest in known
                if self.accuracy(each) == verdict.baseline_accuracy and digest in self.verdicts
            ]
            assert fair, "its baseline was never judged"
            if not any(each.passed for each in fair):
                assert not any(
                    each <= verdict.version for each in self.entry.routes if each != verdict.version
                )
            drop = verdict.baseline_accuracy - accuracy
        assert verdict.passed == (accuracy >= least and drop <= (most or 0) + 1e-9)

    def check_fitness(self, before):
        """Rule 6."""
        entry, sorter = self.entry, self.before.models.get("sorter")
        had = {before.routes[each].revision: each for each in before.traffic}
        for version in (each for each in entry.traffic if entry.routes[each].revision not in had):
            model = self.models[entry.routes[version].revision]
            older = [self.models[name] for name, n in had.items() if n <= version and name in self.lately]
            assert model["photos"] or not any(each["photos"] for each in older), (
                "photos are no longer answered"
            )
            if (
                sorter
                and sorter.state == "ready"
                and "sorter" in self.table.models
                and had.keys() <= self.lately
            ):
                fitted = all(self.models[name]["label"] == "cat" for name in had)
                assert not (had and fitted) or (model["label"] == "cat" and model["photos"]), (
                    "a pipeline broke"
                )

    @property
    def lately(self):
        """The revisions that had traffic, less those that the gate has just put out."""
        gate = self.settled["pets"].gate
        return {
            name
            for name, each in self.manifests.items()
            if not gate or (each.digest in self.verdicts and self.verdicts[each.digest][0].passed)
        }

    async def answer(self, app, items, backlog):
        (name,) = (r.revision for r in self.dispatcher.table.models["pets"].routes.values() if r.app == app)
        return [ItemResult([{}], 0, 0, 1, [(f"{name} {item.payload.decode()}", 1)]) for item in items]

    async def check_figures(self):
        """Rule 7."""
        self.dispatcher.update(self.table)
        routes = self.entry.routes if self.entry else {}

        def figures(name):
            return {
                labels: values[0] for (own, labels), values in self.recorder.metrics.items() if own == name
            }

        for labels in map(dict, figures("answers")):
            if route := routes.get(int(labels["version"])):
                assert labels["label"] == f"{route.revision} live"
        for labels, count in figures("shadow_images").items():
            if route := routes.get(int(dict(labels)["version"])):
                assert count == self.copies.count((self.recorder, route.revision))
        if not all(each.app and each.manifest.answers_photos for each in routes.values()):
            return
        for version in (None, *routes):
            CURRENT.set(trace := Trace("", ""))
            try:
                request = Request("pets", [b"named" if version else b"live"], version=version)
                await self.dispatcher.dispatch(request)
            except TagserveError as error:
                assert not version and (not self.entry or self.entry.unserved or not self.entry.traffic), (
                    error
                )
                continue
            self.recorder.count(trace, 0)
            trace.release()
            if not version and self.entry.shadow:
                self.copies.append((self.recorder, routes[self.entry.shadow].revision))
            for _ in range(12):
                await asyncio.sleep(0)


async def live(history):
    history.train(1, history.chance.choice([0.8, 0.9]))
    history.set_gate(**history.chance.choice(GATES))
    history.calm = False
    for _ in range(history.chance.randint(4, 12)):
        history.act()
        for _ in range(history.chance.choice([1, 4, 12, 24, 40])):
            await history.tick()
    history.calm = True
    history.configure()
    history.changed_at = history.now
    return await check_that_the_folder_decides(history)


async def check_that_the_folder_decides(history):
    """Rule 1. Returns whether the running server could be compared with a new one."""

    async def outcome(cache=None):
        if cache is not None:
            history.new_server(cache)
            history.calm = False
            for _ in range(10):
                await history.tick()
            history.calm = True
        await history.rest()
        entry = history.entry
        has_room.append(not any("--memory-mb" in (each.reason or "") for each in entry.versions))
        return {n: (each, entry.routes[n].manifest.digest) for n, each in entry.traffic.items()}

    has_room = []
    running, entry, policy = await outcome(), history.entry, history.settled["pets"].policy
    history.log.append(("running", running, history.described()))
    # A running server keeps what it had, if the folder has lost that or asks for the impossible.
    keeps = (
        any(each.outdated or each.objection for each in entry.versions)
        or policy.shadow in entry.traffic
        or (policy.traffic and entry.traffic.keys() != policy.traffic.keys())
    )
    # A starting server can't tell that a pipeline came after the model that it does not fit.
    is_broken = history.table.models.get("sorter", entry).state == "failed" or not all(
        entry.routes[each].manifest.answers_photos for each in entry.traffic
    )
    history.store_verdicts()
    stored = await outcome(cache=False)
    if compared := all(has_room) and not (keeps or is_broken):
        assert stored == running, "a new container differs from the running server"
    history.remove("pets/.verdicts")
    first, second, cached = [await outcome(cache) for cache in (False, False, True)]
    assert first == second == cached or not all(has_room), "two servers differ"
    return compared


@pytest.mark.parametrize(
    "seeds",
    [range(40), *(pytest.param(range(at, at + 500), marks=pytest.mark.slow) for at in range(40, 2040, 500))],
    ids=str,
)
def test_the_rules_hold_at_every_step(tmp_path, seeds):
    async def run(seed):
        history = Checked(tmp_path / str(seed), seed)
        try:
            return await live(history)
        except AssertionError:
            print("seed", seed, *history.log, history.now, history.described(), sep="\n")
            raise
        finally:
            shutil.rmtree(history.place)

    assert sum(asyncio.run(run(seed)) for seed in seeds) > len(seeds) / 2
