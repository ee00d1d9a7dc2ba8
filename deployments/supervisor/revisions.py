"""The Supervisor's records: all that it must remember across a restart."""

import hashlib
import json
import math
import pickle
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from deployments.contract.manifest import Manifest, Peak
from deployments.contract.replica import CARD_NEVER_SUITS
from deployments.contract.source import Source, TagSources
from deployments.contract.table import PIPELINE_DEPLOYMENT, ModelEntry, Table
from deployments.contract.verdict import Verdict
from deployments.placement.plan import Placement
from deployments.sources.catalog import Control
from deployments.sources.policy import Fitness, Known, Tag
from deployments.supervisor.lifecycle import LOADED, SHOWN, Event, Life

ATTEMPTS = 3
"""After this many failures in a row, nothing waits for a revision to recover."""

_RETRY_SECONDS = 5
_LONGEST_RETRY_SECONDS = 60
_FIRST_TRIAL_SECONDS, _LONGEST_TRIAL_SECONDS = 30, 3600


@dataclass(frozen=True)
class Fallback:
    """Why a revision that was meant for a card is on the CPU, and when the card is tried again."""

    cause: str
    pause: float
    retry_at: float | None

    def __str__(self) -> str:
        again = " The card is tried again later." if self.retry_at else ""
        return f"This model has fallen back to the CPU. {self.cause}{again}"


@dataclass(eq=False)
class Revision(Life):
    """One version with particular files and settings, from first sight to retirement."""

    source: Source
    reason: str | None = None
    attempts: int = 0
    failed_starts: int = 0
    retry_at: float | None = None
    """Set on a failure that may pass without any file changing."""
    snapshot: str | None = None
    manifest: Manifest | None = None
    engine: tuple[str, str] = "", ""
    """Its name, and why it was chosen."""
    peak: Peak | None = None
    fallback: Fallback | None = None
    verdict: Verdict | None = None
    fitness: tuple[Fitness, str | None] = "fit", None
    """With the reason, if that keeps it from traffic."""
    misfits: bool = False
    label_objection: str | None = None
    app: str | None = None
    placement: Placement | None = None
    replicas: list[dict[str, Any]] = field(default_factory=list)
    leases: dict[int, str] = field(default_factory=dict)
    """By process, the cards that its replicas hold."""
    last_used: float = 0

    @property
    def name(self) -> str:
        return f"{self.source.tag} v{self.source.version}"

    def known(self, sources: TagSources) -> Known:
        has_ended = SHOWN[self.state] == "failed" and not self.retry_at
        is_compared = bool(sources.gate and sources.gate.max_drop is not None and self.manifest)
        return Known(
            self.source.revision,
            self.source.version,
            self.admitted,
            # During a retry too, or each would cancel the older version that is loading in its place.
            failed=SHOWN[self.state] == "failed" or self.attempts > 0,
            given_up=has_ended or self.attempts >= ATTEMPTS,
            rejected=self.state == "rejected",
            needs_baseline=is_compared and not self.verdict and not (has_ended and self.state == "failed"),
            fitness=self.fitness[0],
            misfits=self.misfits,
            answers_photos=bool(self.manifest and self.manifest.answers_photos),
            takes_labels=not self.label_objection,
        )

    def fall_back(self, cause: str, now: float) -> None:
        """Keeps it off the cards, each time for twice as long."""
        pause = (
            min(2 * self.fallback.pause, _LONGEST_TRIAL_SECONDS) if self.fallback else _FIRST_TRIAL_SECONDS
        )
        # Going back to the card would lose a model's state.
        is_final = cause.endswith(CARD_NEVER_SUITS) or self.has_state
        self.fallback = Fallback(cause, pause, None if is_final else now + pause)

    @property
    def lacks_replicas(self) -> bool:
        return self.placement is not None and len(self.replicas) < self.placement.min_replicas

    @property
    def awaits_trial(self) -> bool:
        return bool(self.fallback and self.fallback.retry_at)

    @property
    def log_fields(self) -> dict[str, object]:
        return {"model": self.source.tag, "version": self.source.version}

    @property
    def kind(self) -> str | None:
        return self.manifest.default.readout.kind if self.manifest else None

    @property
    def has_state(self) -> bool:
        """Says whether the model has state, which unloading would lose."""
        return self.manifest is not None and self.manifest.stateful

    @property
    def may_unload(self) -> bool:
        return self.source.settings.replicas.min == 0 and not self.has_state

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
    trials: dict[str, Revision] = field(default_factory=dict)
    """Copies of revisions that have fallen back, which are starting on a card and get no requests."""
    draining: dict[str, Draining] = field(default_factory=dict)
    foreign: dict[str, float] = field(default_factory=dict)
    """By card, the share that other programs hold."""
    cards_stirred_at: float = -math.inf
    """When a replica of ours was last seen starting or stopping on a card."""
    wanted: dict[str, TagSources] | None = None
    table: Table = field(default_factory=Table)
    control: Control = field(default_factory=Control)
    load_failures: dict[str, Counter[int]] = field(default_factory=dict)
    """By tag and version."""
    pins: dict[str, set[int]] = field(default_factory=dict)
    """By tag, the versions that pipelines' steps name."""
    unpassed: dict[str, set[int]] = field(default_factory=dict)
    """By tag, the versions that were not admitted when it last had a gate."""
    holdouts: dict[str, str | None] = field(default_factory=dict)
    """By tag, the last digest of its gate's photos."""
    now: float = 0
    """When this round began."""

    def apply(self, revision: Revision, event: Event, reason: str | None = None) -> None:
        before = revision.state
        revision.move(event, self.now)
        revision.reason, revision.retry_at = reason, None
        if event in ("cleared", "reopened"):
            revision.attempts, revision.last_used = 0, self.now
        if revision.state not in LOADED:
            self.release(revision, was_routed=before == "ready")
        if revision.state != before and SHOWN[revision.state] == "failed":
            self.load_failures.setdefault(revision.source.tag, Counter())[revision.source.version] += 1

    def fail(self, revision: Revision, reason: str, again: bool, backs_off: bool = True) -> None:
        """Fails a revision. With `again`, it is retried after a pause."""
        self.apply(revision, "failed", reason)
        revision.attempts += 1
        pause = min(_RETRY_SECONDS * (revision.attempts if backs_off else 1), _LONGEST_RETRY_SECONDS)
        revision.retry_at = self.now + pause if again else None

    def entry(self, tag: str) -> ModelEntry:
        return self.table.models.get(tag) or ModelEntry()

    def of(self, tag: str) -> list[Revision]:
        return [each for each in self.revisions.values() if each.source.tag == tag]

    def view(self, tag: str) -> Tag:
        """Returns what the policy needs to know of a tag that is in the folder."""
        sources, entry = (self.wanted or {})[tag], self.entry(tag)
        known = [each.known(sources) for each in self.of(tag)]
        split = {} if entry.unserved else entry.traffic
        return Tag(
            sources, known, split, entry.version_labels, self.pins.get(tag, ()), self.holdouts.get(tag)
        )

    @property
    def loaded(self) -> list[Revision]:
        return [each for each in (*self.revisions.values(), *self.trials.values()) if each.placement]

    @property
    def holdings(self) -> list[Placement]:
        leaving = (each.placement for each in self.draining.values() if each.placement)
        return [*leaving, *(each.holding for each in self.loaded)]

    @property
    def waiting(self) -> list[Revision]:
        """Lists the revisions that wait for a place, the first to get one first."""
        found = (each for each in self.revisions.values() if each.state == "queued")
        return sorted(found, key=lambda each: (each.since * each.may_unload, not each.admitted, each.name))

    @property
    def apps(self) -> list[str]:
        return [*self.draining, *(each.app for each in self.loaded if each.app)]

    def note_stirring(self) -> None:
        starting = [each.placement for each in self.loaded if each.state == "starting"]
        stopping = [each.placement for each in self.draining.values()]
        if any(each and each.cards for each in starting + stopping):
            self.cards_stirred_at = self.now

    def retire(self, names: Iterable[str]) -> None:
        for revision in map(self.revisions.pop, names):
            self.release(revision, was_routed=revision.state == "ready")

    def release(self, revision: Revision, was_routed: bool) -> None:
        """Leaves its app, if it has one, to drain."""
        if revision.app:
            source, table_number = revision.source, self.table.number + 1 if was_routed else 0
            self.draining[revision.app] = Draining(source.tag, source.version, revision.holding, table_number)
        revision.app, revision.placement, revision.replicas, revision.leases = None, None, [], {}

    def prune(self) -> None:
        """Forgets the tags and versions that have left the folder."""
        wanted = self.wanted or {}
        self.unpassed = {tag: each for tag, each in self.unpassed.items() if tag in wanted}
        self.load_failures = {
            tag: Counter({number: counts[number] for number in counts.keys() & wanted[tag].versions})
            for tag, counts in self.load_failures.items()
            if tag in wanted
        }

    def dump(self, made_by: str) -> bytes:
        """Serialises the records. App names come first, in a form that any release can read to clean up."""
        header = json.dumps({"code": made_by, "apps": self.apps})
        return header.encode() + b"\n" + pickle.dumps(self)

    @classmethod
    def load(cls, data: bytes, made_by: str) -> "Records":
        line, _, rest = data.partition(b"\n")
        header = json.loads(line)
        if header["code"] == made_by:
            records: Records = pickle.loads(rest)
            return records
        return cls(draining={app: Draining("", 0, None, 0) for app in header["apps"]})


def app_name(owner: str, source: Source, unique: str) -> str:
    """Names a load's app. Each load gets a new name, so that no earlier handle or status can linger."""
    digest = hashlib.sha256(f"{source.revision}{unique}".encode()).hexdigest()[:8]
    name = f"{owner}.{re.sub(r'[^A-Za-z0-9_-]', '_', source.tag)[:60]}.v{source.version}.{digest}"
    return f"{name}.{PIPELINE_DEPLOYMENT}" if source.settings.steps else name
