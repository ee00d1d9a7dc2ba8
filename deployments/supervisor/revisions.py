"""The Supervisor's records: all that it must remember across a restart."""

import hashlib
import json
import pickle
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from deployments.contract.manifest import Manifest
from deployments.contract.settings import EvaluationSettings
from deployments.contract.source import Source, TagSources
from deployments.contract.states import State
from deployments.contract.table import PIPELINE_DEPLOYMENT, Table
from deployments.placement.plan import Placement
from deployments.sources.catalog import Control
from deployments.sources.policy import Known
from deployments.supervisor.verdicts import Verdict


@dataclass(eq=False)
class Revision:
    """One version with particular files and settings, from first sight to retirement."""

    source: Source
    state: State = "preparing"
    reason: str | None = None
    admitted: bool = False
    snapshot: str | None = None
    manifest: Manifest | None = None
    engine: str | None = None
    engine_reason: str | None = None
    app: str | None = None
    placement: Placement | None = None
    replicas: list[dict[str, Any]] = field(default_factory=list)
    leases: dict[int, str] = field(default_factory=dict)
    """By process, the cards that its replicas hold."""
    since: float = 0
    """When it entered its state."""
    last_used: float = 0
    retry_at: float | None = None
    """Set on a failure that may pass without any file changing."""
    attempts: int = 0
    made_way: bool = False
    """It was unloaded so that its successor could load."""
    lacks_models: bool = False
    """It is a pipeline whose models are not all there, or do not fit its steps."""
    gate: Literal["open", "shut", "evaluating"] = "open"
    """With `shut` the revision may not load. With `evaluating` it loads, but answers only the gate."""
    evaluation: EvaluationSettings | None = None
    """As its settings say now, since a change to these loads nothing anew."""
    verdict: Verdict | None = None
    needs_baseline: bool = False

    @property
    def name(self) -> str:
        return f"{self.source.tag} v{self.source.version}"

    @property
    def known(self) -> Known:
        # Or each retry would cancel the older version that is being prepared in its place.
        failed = self.state == "failed" or (
            self.attempts > 0 and (self.state == "preparing" or self.gate != "open")
        )
        return Known(self.source.revision, self.source.version, self.admitted, failed, self.needs_baseline)

    @property
    def is_being_evaluated(self) -> bool:
        return self.gate == "evaluating" and bool(self.replicas)

    @property
    def log_fields(self) -> dict[str, object]:
        return {"model": self.source.tag, "version": self.source.version}

    @property
    def has_state(self) -> bool:
        """Says whether the model has state, which unloading would lose."""
        return self.manifest is not None and self.manifest.stateful

    @property
    def may_unload(self) -> bool:
        return self.source.settings.replicas.min == 0 and not self.has_state

    def enter(self, state: State, now: float, reason: str | None = None) -> None:
        self.state, self.since, self.reason = state, now, reason

    @property
    def holding(self) -> Placement:
        """Returns its placement, with the cards and replicas that it really has."""
        assert self.placement
        planned = Counter(self.placement.cards)
        if self.placement.ray_picks_cards:
            held = [card for each in self.replicas for card in each["reserved"]] or list(self.leases.values())
            cards = (*held, *self.placement.cards[len(held) :])
        else:
            cards = tuple((planned | Counter(self.leases.values())).elements())
        count = max(self.placement.min_replicas, len(self.replicas))
        return replace(self.placement, min_replicas=count, cards=cards)


class Fail(Protocol):
    def __call__(self, revision: Revision, reason: str, again: bool) -> None:
        """Fails a revision. With `again`, it is retried after a pause."""


@dataclass
class Draining:
    """An app that takes no new requests. It keeps its placement until its processes have ended."""

    tag: str
    version: int
    placement: Placement | None
    table_number: int
    """The first table without it; 0 if it never was in one."""
    deleted: bool = False


@dataclass
class Records:
    revisions: dict[str, Revision] = field(default_factory=dict)
    draining: dict[str, Draining] = field(default_factory=dict)
    wanted: dict[str, TagSources] | None = None
    table: Table = field(default_factory=Table)
    control: Control = field(default_factory=Control)
    load_failures: dict[str, Counter[int]] = field(default_factory=dict)
    """By tag and version."""

    @property
    def loaded(self) -> list[Revision]:
        return [each for each in self.revisions.values() if each.placement]

    @property
    def leaving(self) -> list[Placement]:
        return [each.placement for each in self.draining.values() if each.placement]

    @property
    def waiting(self) -> list[Revision]:
        """Lists the revisions that wait for a place, the first to get one first."""
        found = (
            each
            for each in self.revisions.values()
            if each.state == "loading" and not (each.app or each.lacks_models or each.gate == "shut")
        )
        return sorted(found, key=lambda each: (each.since * each.may_unload, not each.admitted, each.name))

    @property
    def apps(self) -> list[str]:
        return [*self.draining, *(each.app for each in self.revisions.values() if each.app)]

    def release(self, revision: Revision) -> None:
        """Leaves its app, if it has one, to drain."""
        if revision.app:
            self.draining[revision.app] = Draining(
                tag=revision.source.tag,
                version=revision.source.version,
                placement=revision.holding,
                table_number=self.table.number + 1 if revision.state == "ready" else 0,
            )
        revision.app, revision.placement, revision.replicas, revision.leases = None, None, [], {}

    def prune_failures(self) -> None:
        """Forgets those of versions that have left the folder."""
        wanted = self.wanted or {}
        self.load_failures = {
            tag: Counter(
                {number: count for number, count in counts.items() if number in wanted[tag].versions}
            )
            for tag, counts in self.load_failures.items()
            if tag in wanted
        }

    def dump(self, code_version: str) -> bytes:
        """Serialises the records. App names come first, in a form that any release can read to clean up."""
        header = json.dumps({"code": code_version, "apps": self.apps})
        return header.encode() + b"\n" + pickle.dumps(self)

    @classmethod
    def load(cls, data: bytes, code_version: str) -> "Records":
        line, _, rest = data.partition(b"\n")
        header = json.loads(line)
        if header["code"] == code_version:
            records: Records = pickle.loads(rest)
            return records
        return cls(draining={app: Draining("", 0, None, 0) for app in header["apps"]})


def app_name(owner: str, source: Source, unique: str) -> str:
    """Names a load's app. Each load gets a new name, so that no earlier handle or status can linger."""
    digest = hashlib.sha256(f"{source.revision}{unique}".encode()).hexdigest()[:8]
    name = f"{owner}.{re.sub(r'[^A-Za-z0-9_-]', '_', source.tag)[:60]}.v{source.version}.{digest}"
    return f"{name}.{PIPELINE_DEPLOYMENT}" if source.settings.steps else name
