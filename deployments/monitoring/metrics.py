"""A router's metrics, and their forms for Prometheus."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add

import numpy as np
from prometheus_client import CollectorRegistry, Metric, generate_latest

from deployments.contract.request import Best, Result
from deployments.contract.settings import RECHECKED
from deployments.contract.table import Metrics, Table
from deployments.monitoring.trace import Trace

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SCORES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_CLASSES, _LONGEST_LABEL, _OTHER_CLASSES = 50, 100, "(other)"
# These describe a model's answers, so they start again when other files take over its version number.
_OF_A_REVISION = ("top_score", "answers", "shadow_images")
_HISTOGRAMS = ("request_seconds", "batch_size", "queue_seconds", "decode_seconds", "engine_seconds")
_COUNTED_TOGETHER = 256

MetricLabels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Family:
    kind: str
    help: str
    bounds: tuple[float, ...] = ()


FAMILIES = {
    "requests": Family("counter", "Prediction requests, by outcome: ok, caller_gone or an error's code."),
    "images": Family("counter", "Images, or rows of tensors, that were answered."),
    "request_seconds": Family("histogram", "From a request's arrival to its reply.", _SECONDS),
    "queue_seconds": Family("histogram", "A request's time waiting and travelling.", _SECONDS),
    "decode_seconds": Family("histogram", "Time to decode a request's slowest image.", _SECONDS),
    "engine_seconds": Family("histogram", "Time of the batch that a request ran in.", _SECONDS),
    "batch_size": Family("histogram", "Rows of the batch that a request ran in.", _ROWS),
    "top_score": Family("histogram", "The score of each answer's best class.", _SCORES),
    "answers": Family("counter", "Answers, by the label of their best class."),
    "shadow_images": Family(
        "counter", "Images meant for a shadow, by outcome: agreed, differed, failed or dropped."
    ),
    "scored_images": Family("counter", "Answers compared with `capture.below`, by outcome: sure or unsure."),
    "captured_images": Family("counter", "Images that `capture` chose, by outcome: kept or dropped."),
    "rechecked_images": Family("counter", "Close calls that were run again in a more exact form."),
    "out_of_memory": Family("counter", "Calls to an engine that ran out of memory."),
    "queue_depth": Family("gauge", "Rows waiting or running."),
    "replicas": Family("gauge", "Replicas that are running."),
    "gpu_share": Family("gauge", "The shares of cards that the replicas hold; 0 on the CPU."),
    "cpu_fallback": Family("gauge", "1 while a version that was meant for a card is on the CPU."),
    **{
        f"{name}_agreement": Family("gauge", f"The estimated part of photos whose top class {name} keeps.")
        for name in RECHECKED
    },
    "load_failures": Family("counter", "Attempts to load a version that failed."),
}


def labels_of(tag: str | None, version: int | None) -> MetricLabels:
    return ("model", tag or ""), ("version", "" if version is None else str(version))


@dataclass(slots=True)
class _Answered:
    """Requests to one version that have yet to be counted."""

    figures: list[tuple[float, ...]] = field(default_factory=list)
    """For each, its rows and then its value in each of `_HISTOGRAMS`."""
    best: list[Best] = field(default_factory=list)


class MetricsRecorder:
    """Only notes a request's figures, and counts many at once, as arrays."""

    def __init__(self) -> None:
        self._metrics: Metrics = {}
        self._answered: dict[MetricLabels, _Answered] = defaultdict(_Answered)
        self._classes: dict[MetricLabels, set[str]] = {}
        self._revisions: dict[MetricLabels, str] = {}

    @property
    def metrics(self) -> Metrics:
        while self._answered:
            self._count_together(*self._answered.popitem())
        return self._metrics

    def follow(self, table: Table) -> None:
        """Forgets what a version has answered, once another revision of it has the route."""
        for tag, entry in table.models.items():
            for version, route in entry.routes.items():
                if self._is_replaced(labels := labels_of(tag, version), route.revision):
                    self._metrics = {
                        (name, own): values
                        for (name, own), values in self.metrics.items()
                        if name not in _OF_A_REVISION or own[:2] != labels
                    }
                    self._classes.pop(labels, None)
                self._revisions[labels] = route.revision

    def _is_replaced(self, labels: MetricLabels, revision: str) -> bool:
        return self._revisions.get(labels, revision) != revision

    def count(self, trace: Trace, seconds: float) -> None:
        labels = labels_of(trace.tag, trace.version)
        self._add("requests", (*labels, ("outcome", trace.outcome)), 1)
        if (result := trace.result) and result.rows:
            stages, figures = result.seconds, self._answered[labels].figures
            figures.append(
                (result.rows, seconds, result.batch_rows, stages["queue"], stages["decode"], stages["engine"])
            )
            if result.is_live:
                self.count_classes(labels, result)
            if result.rechecked:
                self._add("rechecked_images", labels, result.rechecked)
            if result.out_of_memory:
                self._add("out_of_memory", labels, result.out_of_memory)
            if len(figures) >= _COUNTED_TOGETHER:
                self._count_together(labels, self._answered.pop(labels))

    def count_classes(self, labels: MetricLabels, result: Result) -> None:
        if not self._is_replaced(labels, result.revision):
            self._answered[labels].best += result.best

    def _count_together(self, labels: MetricLabels, answered: _Answered) -> None:
        if answered.figures:
            rows, *columns = np.transpose(answered.figures)
            self._add("images", labels, int(rows.sum()))
            for name, values in zip(_HISTOGRAMS, columns, strict=True):
                self._observe(name, labels, values)
        if answered.best:
            names, scores = zip(*answered.best, strict=True)
            self._observe("top_score", labels, np.array(scores))
            # Only the first classes that a version answers with get a series each.
            for name, count in Counter(names).items():
                known, label = self._classes.setdefault(labels, set()), name[:_LONGEST_LABEL]
                if len(known) < _MOST_CLASSES:
                    known.add(label)
                self._add("answers", (*labels, ("label", label if label in known else _OTHER_CLASSES)), count)

    def count_shadow(self, labels: MetricLabels, revision: str, outcome: str, images: int) -> None:
        if not self._is_replaced(labels, revision):
            self.count_images("shadow_images", labels, outcome, images)

    def count_images(self, name: str, labels: MetricLabels, outcome: str, images: int = 1) -> None:
        self._add(name, (*labels, ("outcome", outcome)), images)

    def forget(self, keep: set[MetricLabels]) -> None:
        self._metrics = {key: values for key, values in self.metrics.items() if key[1][:2] in keep}
        self._classes = {labels: known for labels, known in self._classes.items() if labels in keep}
        self._revisions = {labels: each for labels, each in self._revisions.items() if labels in keep}

    def _add(self, name: str, labels: MetricLabels, amount: int) -> None:
        self._metrics.setdefault((name, labels), [0])[0] += amount

    def _observe(self, name: str, labels: MetricLabels, values: np.ndarray) -> None:
        bounds = FAMILIES[name].bounds
        counts = np.bincount(np.searchsorted(bounds, values), minlength=len(bounds) + 1)
        totals = self._metrics.setdefault((name, labels), [0] * (len(bounds) + 2))
        totals[:] = map(add, totals, [*counts.tolist(), float(values.sum())])


def table_metrics(table: Table) -> Metrics:
    """Returns the metrics that come from the table, and so are the same for every router."""
    metrics: Metrics = {}
    for tag, entry in table.models.items():
        for status in entry.versions:
            labels = labels_of(tag, status.version)
            gauges = {
                "replicas": len(status.replicas),
                "gpu_share": sum(each["gpu_share"] or 0 for each in status.replicas),
                "cpu_fallback": bool(status.fallback and status.replicas),
            }
            for name, value in gauges.items():  # a version has two statuses while its files are replaced
                metrics.setdefault((name, labels), [0])[0] += value
            metrics["load_failures", labels] = [0]
            for name, figures in status.quick_forms.items():
                if figures:
                    metrics[f"{name}_agreement", labels] = [figures["agreement"]]
        for version, count in entry.load_failures.items():
            metrics["load_failures", labels_of(tag, version)] = [count]
    return metrics


def samples(metrics: Metrics) -> Iterator[tuple[str, str, dict[str, str], float]]:
    """Yields each sample as its family, its name's ending, its labels and its value."""
    for (name, pairs), values in metrics.items():
        family, labels = FAMILIES[name], dict(pairs)
        if family.kind != "histogram":
            yield name, "_total" if family.kind == "counter" else "", labels, values[0]
            continue
        totals = list(accumulate(values[:-1]))
        for bound, total in zip((*map(str, map(float, family.bounds)), "+Inf"), totals, strict=True):
            yield name, "_bucket", labels | {"le": bound}, total
        yield name, "_count", labels, totals[-1]
        yield name, "_sum", labels, values[-1]


def exposition(routers: dict[str, Metrics], table: Table) -> bytes:
    """Writes Prometheus text. Each router has its own series, so that a restart is a reset and no dip."""
    families = {name: Metric(f"tagserve_{name}", each.help, each.kind) for name, each in FAMILIES.items()}
    sources = [({"router": name}, metrics) for name, metrics in routers.items()]
    for origin, metrics in (({}, table_metrics(table)), *sources):
        for name, ending, labels, value in samples(metrics):
            families[name].add_sample(f"tagserve_{name}{ending}", labels | origin, value)

    class Collected(CollectorRegistry):
        def collect(self) -> Iterator[Metric]:
            yield from families.values()

    return generate_latest(Collected())
