"""From a tag, and perhaps a version or label, to the route that answers."""

from collections import defaultdict

from deployments.contract.errors import TagserveError, listing, suggestion
from deployments.contract.states import ON_ITS_WAY
from deployments.contract.table import ModelEntry, Route, Table


def find_model(table: Table, tag: str) -> ModelEntry:
    if entry := table.models.get(tag):
        return entry
    if not table.number:
        raise TagserveError("not_ready", "The server is starting. Try again shortly.")
    message = f"There is no model {tag[:200]!r}. The tags are: {listing(table.models, 100)}."
    raise TagserveError("unknown_model", message + suggestion(tag[:200], table.models))


class Resolver:
    """Splits traffic by smooth weighted round robin, so a canary gets its part exactly."""

    def __init__(self) -> None:
        self.table = Table()
        self._credit: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))

    def update(self, table: Table) -> None:
        for tag in list(self._credit):
            if tag not in table.models or table.models[tag].split != self.table.models[tag].split:
                del self._credit[tag]
        self.table = table

    def resolve(
        self, tag: str, version: int | None = None, label: str | None = None, count: bool = True
    ) -> tuple[int, Route]:
        """Picks the version that answers. With `count` False, the traffic split does not move on."""
        entry = find_model(self.table, tag)
        if label is not None:
            if version is not None:
                raise TagserveError("bad_request", "Give a version or a version label, not both.")
            if label not in entry.version_labels:
                message = (
                    f"{tag} has no version label {label[:200]!r}. It has: {listing(entry.version_labels)}."
                )
                raise TagserveError("unknown_label", message)
            version = entry.version_labels[label]
        if version is None and (weights := entry.split):
            is_split = count and len(weights) > 1
            version = self._next(tag, weights) if is_split else max(entry.unserved or weights)
            if version in entry.unserved:
                raise _why_not(tag, entry, version)
        if version is not None and version in entry.routes:
            return version, entry.routes[version]
        raise _why_not(tag, entry, version)

    def pin(self, route: Route, chosen: dict[str, int]) -> dict[str, int]:
        """Adds to `chosen` a version of each model that a pipeline needs, and returns it."""
        for number, step in enumerate(route.manifest.steps, 1):
            for tag in (tag for tag in step.tags if tag not in chosen):
                try:
                    chosen[tag], inner = self.resolve(tag, step.version, step.version_label)
                except TagserveError as error:
                    code = "not_ready" if error.code == "not_ready" else "load_failed"
                    raise TagserveError(code, f"Step {number} ({step}): {error}") from None
                self.pin(inner, chosen)
        return chosen

    def _next(self, tag: str, weights: dict[int, float]) -> int:
        credit = self._credit[tag]
        for version, weight in weights.items():
            credit[version] += weight
        chosen = max(weights, key=credit.__getitem__)
        credit[chosen] -= sum(weights.values())
        return chosen


def _why_not(tag: str, entry: ModelEntry, version: int | None) -> TagserveError:
    statuses = [each for each in entry.versions if version in (None, each.version)]
    name = tag if version is None else f"{tag} version {version}"
    if any(each.state in ON_ITS_WAY for each in statuses):
        return TagserveError("not_ready", f"{name} is still loading. Try again shortly.")
    if failed := next((each for each in statuses if each.state == "failed"), None):
        return TagserveError("load_failed", f"{name} failed to load. {failed.reason}")
    if barred := next((each for each in statuses if each.state == "missing" or each.objection), None):
        return TagserveError("load_failed", f"{name} can't be served. {barred.reason}")
    serving = listing(sorted(entry.routes))
    return TagserveError("unknown_version", f"{name} is not being served. These are: {serving}.")
