"""Checks a pipeline's steps against the models that serve. No state, no I/O."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from deployments.contract.errors import LoadError, NotYet, TagserveError, listing, suggestion
from deployments.contract.manifest import Endpoint, Manifest, Readout
from deployments.contract.settings import Step
from deployments.contract.source import TagSources
from deployments.contract.table import Table
from deployments.dispatch.resolve import Resolver

Answering = Callable[[Step, str], Sequence[Manifest]]
"""Returns the manifest of each version that may answer for one of a step's tags."""

_ANYTHING = Readout(kind="hook")


def steps_by_tag(tags: Mapping[str, TagSources]) -> dict[str, list[Step]]:
    return {
        tag: each.versions[max(each.versions)].settings.steps for tag, each in tags.items() if each.versions
    }


def pinned_versions(pipelines: Iterable[Sequence[Step]]) -> dict[str, set[int]]:
    """Returns, by tag, the versions that these pipelines' steps name."""
    pinned: dict[str, set[int]] = {}
    for step in (step for steps in pipelines for step in steps):
        if step.version is not None:
            for tag in step.tags:
                pinned.setdefault(tag, set()).add(step.version)
    return pinned


def wire(tag: str, manifest: Manifest, table: Table, on_disk: Mapping[str, Sequence[Step]]) -> Manifest:
    """Checks a pipeline's steps, and returns its manifest with its readout and its models' warnings."""
    asked: dict[str, object] = {}

    def check_uses(step: Step, path: list[str]) -> None:
        for used in step.tags:
            if used in path:
                raise LoadError(f"It makes a cycle: {' -> '.join([*path, used])}. Remove one of those steps.")
            if asked.setdefault(used, wanted := (step.version, step.version_label)) != wanted:
                raise LoadError(f"A request sees one version of {used}. Name the same one in each step.")
            routes = table.models[used].routes.values() if used in table.models else ()
            serving = [inner for route in routes for inner in route.manifest.steps]
            for inner in serving if routes else on_disk.get(used, ()):
                check_uses(inner, [*path, used])

    def answering(step: Step, used: str) -> list[Manifest]:
        (resolver := Resolver()).update(table)
        version, _ = resolver.resolve(used, step.version, step.version_label, count=False)
        entry, is_named = table.models[used], step.version is not None or step.version_label
        return [entry.routes[each].manifest for each in ([version] if is_named else entry.traffic)]

    wiring = _Wiring(answering)
    for number, step in enumerate(manifest.steps, 1):
        with _naming(number, step):
            check_uses(step, [tag])
    for number, step in enumerate(manifest.steps, 1):
        with _naming(number, step):
            wiring.follow(step, manifest.steps[number:])
    return wiring.finished(manifest)


def try_wiring(manifest: Manifest, answering: Answering) -> tuple[Manifest, dict[int, str]]:
    """Wires a pipeline to versions that may not serve yet. Also returns each misfit, by its step's number."""
    wiring, misfits = _Wiring(answering), dict[int, str]()
    for number, step in enumerate(manifest.steps, 1):
        try:
            wiring.question = None
            wiring.follow(step, manifest.steps[number:])
            misfits |= {number: wiring.question} if wiring.question else {}
        except LoadError as error:
            misfits[number], wiring.latest = error.message, [_ANYTHING]
    return wiring.finished(manifest), misfits


@contextmanager
def _naming(number: int, step: Step) -> Iterator[None]:
    try:
        yield
    except TagserveError as error:
        if error.code == "not_ready":
            raise NotYet(f"It is waiting for step {number} ({step}) to load.") from None
        raise LoadError(f"Step {number} ({step}): {error}") from None


@dataclass
class _Wiring:
    answering: Answering
    latest: list[Readout] = field(default_factory=list)
    """The readout of the answer that the next step looks at, for each version that may give it."""
    shown: Readout = field(default_factory=Readout)
    cropped: bool = False
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    """Its models' warnings that are not said with each answer."""
    question: str | None = None

    def finished(self, manifest: Manifest) -> Manifest:
        changes = {
            "readout": self.shown,
            "warnings": tuple(dict.fromkeys(self.warnings)),
            "question": self.question,
        }
        endpoints = {manifest.default_signature: manifest.default.model_copy(update=changes)}
        # Its other warnings are from the last wiring.
        own = (text for text in manifest.warnings if text.startswith("`"))
        warnings = tuple(dict.fromkeys([*own, *self.assumptions]))
        return manifest.model_copy(update={"endpoints": endpoints, "warnings": warnings})

    def follow(self, step: Step, later: Sequence[Step]) -> None:
        if step.tags:
            self._ask(step)
        elif step.python:
            self.latest = [_ANYTHING]
            self.shown = self.shown if self.cropped else self.latest[0]
        elif step.tile:
            if not (later and later[0].model):
                raise LoadError("It must be followed by a `model` step.")
            _check_kinds(
                [each.readout for each in self._endpoints(later[0])], "the model after it", "boxes", "mask"
            )
        elif not self.latest:
            raise LoadError("It needs one answer to look at. Put a `model` step just before it.")
        elif step.crop:
            _check_kinds(self.latest, "the step before it", "boxes", "hook")
            self._check_labels(step.crop.labels)
            self.cropped = True
        elif step.when:
            _check_kinds(self.latest, "the step before it", "classes", "boxes", "text", "hook")
            self._check_labels(step.when.label)

    def _ask(self, step: Step) -> None:
        readouts = [each.readout for each in self._endpoints(step)] or [_ANYTHING]
        if step.combine:
            _check_kinds(readouts, "one of its models", "classes")
            if any(each.labels != readouts[0].labels for each in readouts):
                raise LoadError("`combine` needs models with the same labels, in the same order.")
        self.latest = readouts if step.model or step.combine else []
        if not self.cropped:
            alike = self.latest and len({each.kind for each in readouts}) == 1
            kept = readouts[0].model_dump(include={"kind", "labels", "inferred"})
            self.shown = Readout(**kept) if alike else Readout()
        elif any(each.kind == "text" for each in readouts):
            self.shown = Readout(kind="text")

    def _endpoints(self, step: Step) -> list[Endpoint]:
        found = []
        for tag in step.tags:
            for manifest in self.answering(step, tag):
                self.assumptions += [f"{tag}: {text}" for text in manifest.warnings]
                if not manifest.takes_photos:
                    raise LoadError(f"{tag} does not take an image alone. See `image` and `graph.constants`.")
                self.question = self.question or manifest.default.question
                self.warnings += [f"{tag}: {text}" for text in manifest.default.warnings]
                found.append(manifest.default)
        return found

    def _check_labels(self, labels: list[str]) -> None:
        known = {label for each in self.latest for label in each.labels.values()}
        is_numbered = all(each.kind == "classes" for each in self.latest)  # as it is with no labels
        for label in labels:
            if label in known or not (known or (is_numbered and not label.isdecimal())):
                continue
            advice = suggestion(label, known) or f" It has: {listing(sorted(known))}."
            raise LoadError(f"The model before it has no label {label!r}.{advice}")


def _check_kinds(readouts: Sequence[Readout], who: str, *kinds: str) -> None:
    for kind in (each.kind for each in readouts if each.kind not in kinds):
        needed = " or ".join(each for each in kinds if each != "hook")
        advice = (
            "`output: {layout: db}` if it finds text" if kind == "mask" else "`output.kind` if that is wrong"
        )
        raise LoadError(f"It needs {needed}, but {who} answers with {kind}. Set that model's {advice}.")
