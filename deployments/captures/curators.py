"""A `Curator` for each tag that has `capture`."""

from typing import Any

from deployments.captures.curator import Curator
from deployments.captures.folder import About
from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Recipe
from deployments.contract.source import TagSources
from deployments.contract.table import ModelEntry, RouterReport, Table


class Curators:
    def __init__(self) -> None:
        self._curators: dict[str, Curator] = {}

    def follow(self, wanted: dict[str, TagSources], table: Table, reports: list[RouterReport]) -> None:
        before, self._curators = self._curators, {}
        for tag, sources in wanted.items():
            if (settings := sources.capture) and (entry := table.models.get(tag)):
                old = before.get(tag)
                curator = old if old and old.settings.to == settings.to else Curator(tag, settings)
                kept = sum(
                    values[0]
                    for report in reports
                    for (name, labels), values in report.metrics.items()
                    if name == "captured_images" and labels[0] == ("model", tag)
                )
                curator.tend(settings, _about(sources, entry), kept)
                self._curators[tag] = curator

    async def call(self, tag: str, method: str, *arguments: Any) -> Any:
        """Calls a method of the tag's `Curator`. Returns its error, since Ray wraps one that is raised."""
        if tag not in self._curators:
            return TagserveError("not_ready", f"The `capture` of {tag} is changing. Try again shortly.")
        try:
            return await getattr(self._curators[tag], method)(*arguments)
        except TagserveError as error:
            return error


def _about(sources: TagSources, entry: ModelEntry) -> About | None:
    if not entry.endpoints:
        return None
    recipe, gate = entry.endpoints[0].recipe or Recipe(input=""), sources.gate
    return About(entry.endpoints[0].readout.kind, recipe.background, gate.photos if gate else None)
