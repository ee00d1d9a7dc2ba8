"""Prepares and runs a model in this process, with the server's code but without Ray."""

import math
import tempfile
from pathlib import Path

import pytest

from deployments.contract.errors import LoadError
from deployments.contract.request import Item
from deployments.contract.tensors import check_tensors
from deployments.model import startup
from deployments.model.cache import Cache, publish
from deployments.model.devices import Device
from deployments.model.engines.trial import run_trial
from deployments.model.prepare.build import build_snapshot
from deployments.model.prepare.launch import snapshot_key
from deployments.model.snapshot import Choice, is_whole, write_choice
from deployments.supervisor.staging import stage
from serve_app import offline


def snapshot_of(source, trial=True):
    """Leaves it in the cache, where a server finds it. That spares a process and TensorFlow's import."""
    if source.problem:
        raise LoadError(source.problem)
    cache = Cache()
    with cache.scratch() as staged:
        key = snapshot_key(stage(source, staged), source.settings)
        snapshot = (cache if trial else Cache(Path(tempfile.mkdtemp(dir=cache.folder)))).snapshot(key)
        if not is_whole(snapshot.folder):
            publish(build_snapshot(staged, source.settings, staged / "snapshot").folder, snapshot.folder)
            (engine := staged / "engine").mkdir()
            write_choice(
                engine, run_trial(snapshot, engine) if trial else Choice(engine="tensorflow", reason="")
            )
            publish(engine, snapshot.engine_folder)
    return snapshot


def prepare_all(folder):
    for sources in offline.scan(str(folder)).values():
        for source in sources.versions.values():
            try:
                snapshot_of(source)
            except LoadError:
                continue  # the server will find out for itself


class Loaded:
    def __init__(self, path, trial=False, device=None):
        """Without `trial`, TensorFlow is the engine."""
        source = offline.find_source(str(path))
        self.snapshot = snapshot_of(source, trial)
        started = startup.start(
            self.snapshot, device or Device.cpu(), source.settings.batch.max_size, math.inf
        )
        self.pipeline, self.choice = started.pipeline, started.choice
        self.manifest = self.snapshot.manifest
        self.recipe, self.signature = self.manifest.default.recipe, self.manifest.default.signature
        self.warnings = " ".join(self.manifest.default.warnings)

    def item(self, payload, raw=False, top_k=5, signature=None):
        name = signature or self.manifest.default_signature
        if isinstance(payload, dict):
            payload = check_tensors(payload, self.manifest.endpoints[name].signature)
        return Item(name, payload, top_k, raw, 1, 0)

    def predict(self, image, **options):
        return self.pipeline.answer(self.item(image, **options)).predictions[0]

    def raw(self, payload, **options):
        """The only output, or all of them by name."""
        outputs = self.predict(payload, raw=True, **options)["outputs"]
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def together(self, items):
        return self.pipeline.run([self.pipeline.decode(item) for item in items])


def refusal(path):
    with pytest.raises(LoadError) as caught:
        Loaded(path)
    return caught.value.message
