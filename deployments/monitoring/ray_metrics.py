"""Copies a router's metrics into Ray's own metrics, now and then rather than on every request."""

from ray.util.metrics import Counter, Gauge

from deployments.contract.table import Metrics
from deployments.monitoring.metrics import FAMILIES, samples


class RayMetrics:
    def __init__(self, router: str) -> None:
        self._router = router
        self._metrics: dict[str, Counter | Gauge] = {}
        self._counted: dict[tuple[str, ...], float] = {}

    def export(self, metrics: Metrics) -> None:
        counted = {}
        for family, ending, labels, value in samples(metrics):
            # Ray takes only ASCII.
            tags = {key: text.encode("ascii", "backslashreplace").decode() for key, text in labels.items()}
            name, tags = f"tagserve_{family}{ending}", tags | {"router": self._router}
            if name not in self._metrics:
                # Ray's histograms take one observation at a time, so ours go as running totals.
                kind = Counter if ending == "_total" else Gauge
                self._metrics[name] = kind(name, FAMILIES[family].help, tuple(tags))
            metric = self._metrics[name]
            if isinstance(metric, Gauge):
                metric.set(value, tags)
                continue
            key = (name, *labels.values())
            counted[key] = value
            before = self._counted.get(key, 0)
            if more := value - before if value >= before else value:  # else it has started again
                metric.inc(more, tags)
        self._counted = counted
