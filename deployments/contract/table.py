"""The routing table: what the Supervisor tells the routers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from deployments.contract.findings import Finding
from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.settings import RECHECKED, CaptureSettings
from deployments.contract.states import State
from deployments.contract.verdict import Verdict

Metrics = dict[tuple[str, tuple[tuple[str, str], ...]], list[float]]
"""A router's metrics, by name and labels: one value, or a histogram's buckets and then its sum."""

MODEL_DEPLOYMENT = "Model"
PIPELINE_DEPLOYMENT = "Pipeline"
ROUTER_DEPLOYMENT = "Router"
SUPERVISOR_DEPLOYMENT = "Supervisor"

CALLS_PER_PIPELINE_REPLICA = 16

_IDLE_AFTER_SECONDS = 5


def deployment_in(app: str) -> str:
    """Returns the name of an app's deployment. A pipeline's app has that name as its suffix."""
    return PIPELINE_DEPLOYMENT if app.endswith(f".{PIPELINE_DEPLOYMENT}") else MODEL_DEPLOYMENT


@dataclass(frozen=True)
class Cpu:
    node: str
    cores: int


@dataclass(frozen=True)
class Route:
    """Where requests for one version go."""

    revision: str
    """The hash of the version's files and settings, which outlives idle unloading."""
    app: str | None
    """The Serve app; None while the model is unloaded, when its requests wait and ask for it."""
    manifest: Manifest
    max_batch: int
    replicas: frozenset[tuple[str, int]] = frozenset()
    """The node and process id of each replica."""
    problem: str | None = None
    """Why the version can't be loaded again, if it can't."""
    cpu: Cpu | None = None
    """The CPU of its replica, if it has only one and that runs on a CPU."""
    waits_to_fill: bool = False
    """Whether its replicas hold a batch back until it is full."""


@dataclass(frozen=True)
class VersionStatus:
    version: int
    state: State
    reason: str | None = None
    manifest: Manifest | None = None
    engine: str | None = None
    engine_reason: str | None = None
    replicas: tuple[dict[str, Any], ...] = ()
    app: str | None = None
    admitted: bool = False
    warnings: tuple[str, ...] = ()
    """Warnings about the version's folder."""
    verdict: Verdict | None = None
    objection: str | None = None
    """Why it may not take traffic, though it answers requests that name it."""
    outdated: bool = False
    """Whether the folder now has other files or settings for this version, or none."""
    revision: str | None = None
    settings_file: str | None = None
    """The settings file's path within the models folder. Callers must not learn the server's paths."""
    findings: tuple[Finding, ...] = ()
    fallback: str | None = None
    """Why it runs on the CPU, though it was meant for a card."""

    @property
    def quick_forms(self) -> dict[str, dict[str, Any] | None]:
        """The figures of the quick form that serves, if one does, under the `precision` that asked for it."""
        return {name: next((each.get(name) for each in self.replicas), None) for name in RECHECKED}


@dataclass(frozen=True)
class ModelEntry:
    routes: dict[int, Route] = field(default_factory=dict)
    traffic: dict[int, float] = field(default_factory=dict)
    """Weights of the versions that answer requests which name none."""
    version_labels: dict[str, int] = field(default_factory=dict)
    versions: tuple[VersionStatus, ...] = ()
    """Each version's status, newest first. One appears twice while a new revision replaces its old one."""
    ended: tuple[int, ...] = ()
    """The last few versions that served and are gone."""
    load_failures: dict[int, int] = field(default_factory=dict)
    shadow: int | None = None
    """The version that gets copies of requests."""
    unserved: dict[int, float] = field(default_factory=dict)
    """Weights of the versions that should take traffic and can't. Their part of the requests is refused."""
    unstored: tuple[Verdict, ...] = ()
    """The verdicts that are not in the models folder yet."""
    capture: CaptureSettings | None = None

    @cached_property  # every request reads it
    def split(self) -> dict[int, float]:
        return self.traffic | self.unserved

    @property
    def endpoints(self) -> list[Endpoint]:
        """The default endpoint of each version that has a route, the one with most traffic first."""
        versions = sorted(self.routes, key=lambda version: (-self.traffic.get(version, 0), -version))
        return [self.routes[version].manifest.default for version in versions]

    @property
    def state(self) -> State:
        if not self.unserved and any(not self.routes[version].problem for version in self.traffic):
            return "ready" if any(route.app for route in self.routes.values()) else "idle"
        states = [
            "failed" if each.state == "missing" or each.objection else each.state for each in self.versions
        ]
        order: tuple[State, ...] = ("loading", "preparing", "failed")
        return next((state for state in order if state in states), "draining")

    @property
    def reason(self) -> str | None:
        return next((status.reason for status in self.versions if status.reason), None)


@dataclass(frozen=True)
class Table:
    number: int = 0
    models: dict[str, ModelEntry] = field(default_factory=dict)
    started: bool = False
    """Whether every model found at start is serving or has failed."""
    problem: str | None = None
    """Why the models folder can't be read at present."""
    unloaded: tuple[str, ...] = ()
    """Tags in the folder that a caller has asked not to be served."""

    @property
    def ready(self) -> bool:
        return self.started and any(entry.traffic and not entry.unserved for entry in self.models.values())


@dataclass(frozen=True)
class RouterReport:
    """What a router tells the Supervisor each time it asks for a newer table."""

    router: str
    table_number: int
    apps_in_use: frozenset[str] = frozenset()
    """Apps that it may still send to, or has calls open to."""
    idle_seconds: dict[str, float] = field(default_factory=dict)
    """The time since each revision's last request; 0 while any waits or runs."""
    asked_for: frozenset[str] = frozenset()
    """The tags that are loading, and whose callers have been told so."""
    metrics: Metrics = field(default_factory=dict)

    @property
    def is_idle(self) -> bool:
        """Whether the router has had no recent request, so that polling may slow down."""
        return all(seconds > _IDLE_AFTER_SECONDS for seconds in self.idle_seconds.values())
