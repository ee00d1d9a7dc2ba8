"""Runs the models and pipelines of a folder in this process, by the path that a server's requests take."""

import asyncio
import math
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.manifest import Manifest
from deployments.contract.options import ServerOptions
from deployments.contract.question import with_questions
from deployments.contract.request import Item
from deployments.contract.settings import VersionSettings
from deployments.contract.source import Source, TagSources
from deployments.contract.table import ModelEntry, Route, Table, VersionStatus
from deployments.dispatch.dispatcher import Dispatcher
from deployments.machine.devices import Device
from deployments.model.feed import Feed
from deployments.model.runner import Runner
from deployments.monitoring.monitor import Monitor
from deployments.pipeline.calls import for_steps
from deployments.pipeline.runner import PipelineRunner
from deployments.pipeline.wiring import pinned_versions, steps_by_tag, wire
from deployments.prepare.scaling.pictures import PHOTOS
from deployments.snapshots.snapshot import Snapshot
from deployments.sources.policy import Known, Tag, decide
from serve_app import offline


class Folder(ExitStack):
    """A models folder as a server would route it. Models are prepared and loaded once they are needed."""

    def __init__(self, tags: Mapping[str, TagSources]) -> None:
        super().__init__()
        self._tags = tags
        self._models = dict.fromkeys(tags, ModelEntry())
        self._opened: set[str] = set()
        self._prepared: dict[str, tuple[Source, Snapshot]] = {}
        self._runners: dict[str, Runner | PipelineRunner] = {}
        self.dispatcher = Dispatcher(for_steps(ServerOptions(models=".")), self._send, lambda: None)

    @property
    def table(self) -> Table:
        return Table(1, self._models)

    def manifest(self, source: Source) -> Manifest:
        """Prepares a version and returns its manifest. A pipeline's is checked against its models."""
        snapshot = self.enter_context(offline.prepared(source))
        self._prepared[source.revision] = source, snapshot
        if not snapshot.manifest.steps:
            return with_questions(snapshot.manifest, source, for_callers=False)
        for step in snapshot.manifest.steps:
            for tag in step.tags:
                self.open(tag)
        return wire(source.tag, snapshot.manifest, self.table, steps_by_tag(self._tags))

    def open(self, tag: str, versions: Sequence[int] = ()) -> None:
        """Prepares and routes a tag's `versions`, by default those that its settings serve."""
        if tag not in self._tags or (tag in self._opened and not versions):
            return
        sources = self._tags[tag]
        if versions:
            sources = replace(sources, policy=VersionSettings(serve=list(versions)))
        self._opened.add(tag)
        known, routes, failed = list[Known](), {}, []
        pinned = pinned_versions(steps_by_tag(self._tags).values()).get(tag, ())
        while (decision := decide(Tag(sources, known, pinned=pinned))).load:
            source = decision.load[0]
            try:
                manifest = self.manifest(source)
                most = 1 if manifest.steps else source.settings.batch.max_size
                routes[source.version] = Route(source.revision, source.revision, manifest, most)
            except LoadError as error:
                failed.append(VersionStatus(source.version, "failed", error.message))
            known.append(
                Known(source.revision, source.version, source.version in routes, source.version not in routes)
            )
        entry = ModelEntry(routes, decision.traffic, decision.version_labels)
        self._models[tag] = replace(entry, versions=tuple(failed), unserved=decision.unserved)

    async def try_photos(self, source: Source) -> None:
        """Runs a pipeline's examples, and raises if it answers none of some real photos."""
        self.dispatcher.update(self.table)
        runner = self._runner(source.revision)
        assert isinstance(runner, PipelineRunner)
        await runner.check_examples()
        for path in PHOTOS:
            if not isinstance(outcome := await runner.answer(path.read_bytes()), TagserveError):
                return
        raise LoadError(f"The pipeline fails on each of {len(PHOTOS)} ordinary photos. {outcome}")

    def _runner(self, revision: str) -> Runner | PipelineRunner:
        if revision not in self._runners:
            source, snapshot = self._prepared[revision]
            self._runners[revision] = (
                PipelineRunner(source.tag, snapshot, self.dispatcher, Monitor(), Device.cpu().cores, math.inf)
                if source.settings.steps
                else offline.start_on_cpu(snapshot, source).runner
            )
        return self._runners[revision]

    async def _send(self, revision: str, items: list[Item], backlog: int) -> list[Any]:
        try:
            runner = self._runner(revision)
        except LoadError as error:
            return [error] * len(items)
        if isinstance(runner, PipelineRunner):
            return [await runner.run(item) for item in items]
        return await asyncio.to_thread(_answer, runner, items)


def _answer(runner: Runner, items: list[Item]) -> list[Any]:
    decoded = list(map(runner.decode, items))
    outcomes = iter(runner.run([each for each in decoded if isinstance(each, Feed)]))
    return [next(outcomes) if isinstance(each, Feed) else each for each in decoded]


def try_pipeline(source: Source) -> Manifest:
    """Tries a pipeline with the models that lie beside its file or its folder, and returns its manifest."""
    location = posixpath.dirname(source.settings_file)
    if posixpath.basename(source.settings_file).startswith("model."):
        is_version = posixpath.basename(location).isdecimal()
        location = posixpath.dirname(posixpath.dirname(location) if is_version else location)
    scheme, found, _ = source.store.partition("://")
    with Folder(offline.scan(scheme + found + location if found else location)) as folder:
        manifest = folder.manifest(source)
        if not manifest.default.question:
            asyncio.run(folder.try_photos(source))
    return manifest
