"""A team that retrains `pets`, in a real models folder, with a simulated server that reads it.

A model's file says how it behaves, so the checks know the truth without asking the server.
"""

import asyncio
import hashlib
import json
import shutil
from pathlib import Path

import yaml

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Readout, Recipe
from deployments.contract.signature import Signature
from deployments.contract.table import Table
from deployments.evaluation.holdout import Score
from deployments.machine.store import open_store
from deployments.placement.hardware import Hardware
from deployments.sources.scan import Scanner
from deployments.sources.settling import Settler
from deployments.supervisor.scoring import Scorer
from serve_app.shipping.folder import TagFolder
from tests.deployments.placement.test_plan import manifest
from tests.support.world import OPTIONS, World

GOOD = {"fate": "good", "kind": "classes", "label": "cat", "photos": True}
PIPELINE = "steps: [{model: pets}, {when: {label: cat}}]"


class PlayedScorer(Scorer):
    def __init__(self, history):
        super().__init__(OPTIONS, lambda: None)
        self.history = history

    async def _measure(self, revision, gate):
        history, due = self.history, self.history.now + self.history.chance.uniform(0, 2)
        while history.now < due or revision.app not in history.running():
            await asyncio.sleep(0)
        model = history.models[revision.source.revision]
        if not model["photos"] or history.stumbles(("score", revision.source.revision)):
            raise TagserveError("unavailable", "Its replica died.")
        return Score(history.accuracy(model), 100)


class History(World):
    def __init__(self, place, seed=0, hardware=None):
        self.place, self.root = place, place / "models"
        self.pets, self.cache = self.root / "pets", place / "cache"
        self.models, self.manifests, self.settings, self.trained = {}, {}, {}, 0
        self.settler, self.scanned, self.settled = Settler(), None, {}
        self.relabel(0)
        super().__init__(seed, hardware or Hardware(2))
        self.calm = True

    # What the server sees

    def restart(self):
        self.scanner, self.scanned = Scanner(open_store(str(self.root))), None
        super().restart()

    def scorer(self):
        return PlayedScorer(self)

    def wanted(self):
        if self.scanned is None:
            self.scanned = self.scanner.scan()
            for source in (each for tag in self.scanned.values() for each in tag.versions.values()):
                if source.revision not in self.models and not source.problem:
                    self._read(source)
        self.settled = self.settler.settle(self.scanned, self.now)
        return self.settled

    def _read(self, source):
        steps, file = tuple(source.settings.steps), Path(next(iter(source.files.values())).path)
        model = GOOD if steps else json.loads(file.read_text())
        endpoint = Endpoint(
            signature=Signature(inputs={}, outputs={}, why_unbatched=None),
            recipe=Recipe(input="x") if model["photos"] else None,
            readout=Readout(kind=model["kind"], labels={0: model["label"], 1: "dog"}),
        )
        contents = source.settings.shaping_answers(exclude_defaults=True).encode() + file.read_bytes()
        changes = {
            "endpoints": {"s": endpoint},
            "digest": hashlib.sha256(contents).hexdigest(),
            "steps": steps,
        }
        self.models[source.revision], self.manifests[source.revision] = (
            model,
            manifest(1).model_copy(update=changes),
        )

    def fate(self, source):
        return self.models[source.revision]["fate"]

    def manifest(self, source):
        return self.manifests[source.revision]

    def accuracy(self, model):
        return round(model["accuracy"] - self.mislabelled, 2)

    # What the team does

    def write(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        self.scanned = None

    def remove(self, name):
        path = self.root / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self.scanned = None

    def train(self, version, accuracy=0.9, **traits):
        self.trained += 1
        model = GOOD | {"accuracy": accuracy, "run": self.trained} | traits
        self.write(f"pets/{version}/model.keras", json.dumps(model))

    def configure(self, **changes):
        self.settings = {key: each for key, each in (self.settings | changes).items() if each}
        self.write("pets/model.yaml", yaml.safe_dump(self.settings))

    def set_gate(self, **bounds):
        self.configure(evaluation=bounds and {"photos": "holdout"} | bounds)

    def relabel(self, mislabelled):
        self.mislabelled = mislabelled
        self.write("pets/holdout/cat/0.png", str(mislabelled))

    def store_verdicts(self):
        """As `deploy` and `promote` do."""
        if self.entry and self.entry.unstored:
            TagFolder(str(self.root), "pets").store_verdicts(
                each.model_dump() for each in self.entry.unstored
            )
            self.scanned = None

    def touch_everything(self):
        for file in filter(Path.is_file, self.root.rglob("*")):
            file.touch()
        self.scanned = None

    def new_server(self, cache=False):
        """With no checkpoint. Without `cache` it is a new container, whose files have new times too."""
        if not cache:
            shutil.rmtree(self.cache, ignore_errors=True)
            self.touch_everything()
        self.apps, self.checkpoint, self.router, self.calls, self.settler = {}, None, Table(), {}, Settler()
        self.restart()

    # What it sees

    @property
    def table(self):
        return self.rollout.records.table

    @property
    def entry(self):
        return self.table.models.get("pets")

    @property
    def versions(self):
        return sorted(int(each.name) for each in self.pets.glob("[0-9]*"))

    def status(self, version):
        return next(each for each in self.entry.versions if each.version == version)

    async def rest(self, seconds=12, after_tick=lambda: None):
        """Runs until nothing has changed for that long, and returns the split."""
        changed, last = self.now, None
        for _ in range(2000):
            await self.tick()
            after_tick()
            revisions = self.rollout.records.revisions.values()
            # What has failed three times is tried for ever, and nothing waits for it.
            is_active = any(
                each.state in ("preparing", "queued", "starting", "evaluating") or each.retry_at
                for each in revisions
                if each.attempts < 3
            )
            now = (
                self.entry and (self.entry.traffic, self.entry.routes.keys()),
                {each.source.revision for each in revisions},
            )
            if is_active or now != last:
                changed, last = self.now, now
            if self.now - changed > seconds:
                return self.entry.traffic if self.entry else {}
        raise AssertionError(f"It never comes to rest: {self.entry}")
