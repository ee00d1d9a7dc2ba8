"""One version of a model as it lies in the models folder."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Self

from deployments.contract.findings import Hints
from deployments.contract.settings import (
    OF_THE_TAG,
    CaptureSettings,
    EvaluationSettings,
    PlainScale,
    Settings,
    VersionSettings,
)
from deployments.contract.verdict import Verdict

# `tagserve deploy` writes these into a version's folder, before and after its files.
DEPLOY_BEGUN, DEPLOY_DONE = ".deploy-begun", ".deploy-done"
# In a private copy and in a snapshot, the photos that quick forms are tuned and tested on.
CALIBRATION = "extra/calibration"
# In a private copy, the source's hints, if it has any.
HINTS = "hints.json"


@dataclass(frozen=True)
class SourceFile:
    path: str
    stamp: str
    """A value that changes whenever the file does."""


@dataclass(frozen=True)
class Source:
    tag: str
    version: int
    files: dict[str, SourceFile] = field(default_factory=dict)
    """The files, by their names in a private copy: the model under model/, the rest under extra/."""
    settings: Settings = field(default_factory=Settings)
    """The settings, with their file names pointing into the private copy."""
    problem: str | None = None
    """What is wrong with the version, if the scan could already tell."""
    settings_file: str = ""
    """The settings file that overrides all others for this version, whether or not it exists yet."""
    location: str = ""
    """The path by which a command names this version: its folder, or its file if it has no folder."""
    inherits_settings: bool = False
    store: str = ""
    """The folder or URI that its paths belong to."""
    warnings: tuple[str, ...] = ()
    """Warnings about what the scan ignored."""
    code: tuple[str, ...] = ()
    """The paths of the author's code. They are no part of `files`, since code can hold secrets."""
    hints: Hints = field(default_factory=Hints)

    @property
    def settings_name(self) -> str:
        """The settings file's path within the models folder."""
        return self.within_store(self.settings_file)

    def within_store(self, path: str) -> str:
        root, pure = PurePosixPath(self.store.rpartition("://")[2]), PurePosixPath(path)
        return str(pure.relative_to(root)) if root in pure.parents else pure.name

    @cached_property
    def revision(self) -> str:
        """A hash that identifies this version with these files and settings."""
        stamps = sorted((name, file.stamp) for name, file in self.files.items())
        settings = self.settings.model_dump_json(exclude={*OF_THE_TAG})
        facts = repr((self.tag, self.version, stamps, settings, self.settings.batch.is_set, self.problem))
        # `--scale` is left out, so that a command which lacks it still knows a server's revisions.
        findings = Hints(findings=self.hints.findings).without_places()
        return hashlib.sha256(facts.encode() + findings).hexdigest()[:16]


@dataclass(frozen=True)
class TagSources:
    """A tag's versions on disk, and which of them its settings ask for."""

    versions: dict[int, Source]
    policy: VersionSettings | None
    """The tag's `versions` settings; None while its settings file is broken."""
    gate: EvaluationSettings | None = None
    """Its paths are as `open_store` takes them."""
    misplaced_gate: str | None = None
    """How to move the gate into the tag's own settings, if it was found elsewhere."""
    verdicts: tuple[Verdict, ...] = ()
    """Those that are stored in the folder."""
    folder: str = ""
    """The path of the tag's folder, or the path that it would have."""
    has_settings: bool = False
    capture: CaptureSettings | None = None

    def scores(self, holdout: str | None) -> dict[int, float]:
        """Returns the best accuracy on these photos that is stored for each version that passed.

        One that served before there was a gate has its score only where it was a baseline.
        """
        found: list[tuple[float, int]] = []
        for each in (each for each in self.verdicts if holdout and each.holdout == holdout):
            if each.passed:
                found.append((each.accuracy or 0, each.version))
            if each.baseline_version is not None:
                found.append((each.baseline_accuracy or 0, each.baseline_version))
        return {version: accuracy for accuracy, version in sorted(found)}

    def with_scale(self, scale: PlainScale | None) -> Self:
        """Gives `--scale` to the models whose settings state none."""

        def changed(source: Source) -> Source:
            if source.settings.image.states_scale or source.settings.steps:
                return source
            return replace(source, hints=source.hints.model_copy(update={"scale": scale}))

        return (
            replace(self, versions={number: changed(each) for number, each in self.versions.items()})
            if scale
            else self
        )
