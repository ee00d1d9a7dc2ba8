"""One version of a model as it lies in the models folder."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

from deployments.contract.settings import Settings, VersionSettings

# `tagserve deploy` writes these into a version's folder, before and after its files.
DEPLOY_BEGUN, DEPLOY_DONE = ".deploy-begun", ".deploy-done"
# In a private copy and in a snapshot, the photos that int8 is tuned on.
CALIBRATION = "extra/calibration"


@dataclass(frozen=True)
class SourceFile:
    path: str
    stamp: str
    """Changes whenever the file does."""


@dataclass(frozen=True)
class Source:
    tag: str
    version: int
    files: dict[str, SourceFile] = field(default_factory=dict)
    """By the name they get in a private copy: the model under model/, the rest under extra/."""
    settings: Settings = field(default_factory=Settings)
    """With its file names pointing into that copy."""
    problem: str | None = None
    """What the scan already saw to be wrong."""
    settings_file: str = ""
    """The one that has the last word, whether or not it exists yet."""
    inherits_settings: bool = False
    store: str = ""
    """The folder or URI that its paths belong to."""
    warnings: tuple[str, ...] = ()
    """What the scan passed over."""

    @cached_property
    def revision(self) -> str:
        """Names these very files and settings."""
        stamps = sorted((name, file.stamp) for name, file in self.files.items())
        settings = self.settings.model_dump_json(exclude={"versions", "evaluation"})
        facts = repr((self.tag, self.version, stamps, settings, self.problem))
        return hashlib.sha256(facts.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class TagSources:
    """A tag's versions on disk, and which of them its settings ask for."""

    versions: dict[int, Source]
    policy: VersionSettings | None
    """None while the tag's settings file is broken."""
