"""Prepares and runs a model in this process, with the server's code but without Ray."""

import math
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from deployments.contract.errors import LoadError
from deployments.contract.request import Item
from deployments.contract.tensors import check_tensors
from deployments.engines.selection import select_engine
from deployments.machine.devices import Device
from deployments.model import startup
from deployments.prepare.build import build_snapshot
from deployments.prepare.launch import snapshot_key
from deployments.prepare.staging import stage
from deployments.snapshots.cache import Cache, publish
from deployments.snapshots.snapshot import Choice, is_whole, write_choice
from serve_app import offline


def snapshot_of(source, select=True, device=None):
    """Leaves it in the cache, where a server finds it. That spares a process and TensorFlow's import."""
    if source.problem:
        raise LoadError(source.problem)
    cache, device = Cache(), device or Device.cpu()
    with cache.scratch() as staged:
        key = snapshot_key(stage(source, staged), source.settings)
        snapshot = (cache if select else Cache(Path(tempfile.mkdtemp(dir=cache.folder)))).snapshot(key)
        if not is_whole(snapshot.folder):
            publish(build_snapshot(staged, source.settings, staged / "snapshot").folder, snapshot.folder)
        if not is_whole(snapshot.engine_folder(device)):
            (built := staged / "engine").mkdir()
            reference = Choice(engine=snapshot.manifest.reference_engine, reason="")
            write_choice(built, select_engine(snapshot, device, built) if select else reference)
            publish(built, snapshot.engine_folder(device))
    return snapshot


def prepare_all(folder, environment=()):
    with patch.dict(os.environ, environment):
        for sources in offline.scan(str(folder)).values():
            for source in (each for each in sources.versions.values() if not each.settings.steps):
                with suppress(LoadError):  # the server will find out for itself
                    snapshot_of(source)


def digest_of(source):
    return snapshot_of(source, select=False).manifest.digest


class Loaded:
    def __init__(self, path, select=False, device=None):
        """Without `select`, the reference engine runs it on one core, which spares a second session."""
        device = device or (Device.cpu() if select else Device(1))
        source = offline.find_source(str(path))
        self.snapshot = snapshot_of(source, select, device)
        started = startup.start(self.snapshot, device, source.settings.batch.max_size, math.inf)
        self.runner, self.choice = started.runner, started.choice
        self.executor = self.runner._executor
        self.manifest = self.snapshot.manifest
        self.recipe, self.signature = self.manifest.default.recipe, self.manifest.default.signature
        self.warnings = " ".join(self.manifest.default.warnings)
        self.said = " ".join([*self.manifest.warnings, *source.warnings])
        """At start, but not with each answer."""

    def item(self, payload, raw=False, top_k=5, signature=None, extra_inputs=None):
        name = signature or self.manifest.default_signature
        if isinstance(payload, dict):
            payload = check_tensors(payload, self.manifest.endpoints[name].signature)
        return Item(name, payload, top_k, raw, 1, 0, extra_inputs=extra_inputs)

    def predict(self, image, **options):
        return self.runner.answer(self.item(image, **options)).predictions[0]

    def raw(self, payload, **options):
        """The only output, or all of them by name."""
        outputs = self.predict(payload, raw=True, **options)["outputs"]
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def together(self, items):
        return self.runner.run([self.runner.decode(item) for item in items])


def refusal(path):
    with pytest.raises(LoadError) as caught:
        Loaded(path)
    return caught.value.message
