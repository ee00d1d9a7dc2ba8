"""Finds a model's verdict: in the models folder, or else among those that this machine has reached."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path

from deployments.contract.errors import cause_of
from deployments.contract.settings import EvaluationSettings
from deployments.contract.source import Source, TagSources
from deployments.contract.verdict import Verdict

logger = logging.getLogger(__name__)


class Verdicts:
    def __init__(self, cache: Path) -> None:
        self._folder = cache / "verdicts"
        self._cached: dict[str, dict[str, Verdict]] = {}

    def of(self, tag: TagSources) -> list[Verdict]:
        """Returns all that are known of a tag's models, whether or not they still stand."""
        return [*tag.verdicts, *self._own(tag).values()]

    def unstored(self, tag: TagSources) -> tuple[Verdict, ...]:
        settled = {each.digest for each in tag.verdicts if each.passed}
        own = self._own(tag).values() if tag.gate else ()
        return tuple(each for each in own if each.digest not in settled and each not in tag.verdicts)

    def find(self, tag: TagSources, source: Source, digest: str, holdout: str | None) -> Verdict | None:
        """Returns the verdict that is in force under the tag's gate. `holdout` is its photos' digest."""
        assert tag.gate
        known = [each for each in self.of(tag) if each.digest == digest]
        if not known and (old := self._from_format_2(source, digest, tag.gate)):
            known = [self.remember(tag, old)]
        standing = [each for each in known if each.stands(tag.gate, holdout)]
        verdict = max(standing, key=lambda each: (each.passed, bool(each.holdout)), default=None)
        if verdict and holdout and not (verdict.passed or verdict.holdout):  # format 2 did not name them
            return self.remember(tag, verdict.model_copy(update={"holdout": holdout}))
        return verdict

    def remember(self, tag: TagSources, verdict: Verdict) -> Verdict:
        self._own(tag)[verdict.digest] = verdict
        try:
            self._place(tag).mkdir(parents=True, exist_ok=True)
            (self._place(tag) / f"{verdict.digest}.json").write_text(verdict.model_dump_json(), "utf-8")
        except OSError as error:
            logger.warning("The gate's verdict can't be kept in the cache: %s.", cause_of(error))
        return verdict

    def _own(self, tag: TagSources) -> dict[str, Verdict]:
        if tag.folder not in self._cached:
            own = self._cached[tag.folder] = {}
            for file in sorted(self._place(tag).glob("*.json")):
                with suppress(OSError, ValueError):
                    own[file.stem] = Verdict.model_validate_json(file.read_bytes())
        return self._cached[tag.folder]

    def _place(self, tag: TagSources) -> Path:
        """Keeps each tag's apart, so that a pass in one models folder counts for nothing in another."""
        return self._folder / _hashed(tag.folder)

    def _from_format_2(self, source: Source, digest: str, gate: EvaluationSettings) -> Verdict | None:
        """Reads a verdict that 0.1.0 left in the cache, under a name made from the files' times."""
        stamps = sorted((name, file.stamp) for name, file in source.files.items())
        facts = (source.tag, source.version, stamps, source.settings.shaping_answers(exclude_defaults=True))
        try:
            old = json.loads((self._folder / f"{_hashed(facts)}.json").read_bytes())
        except (OSError, ValueError):
            return None
        if not (old["passed"] or old["settings"] == gate.model_dump()):
            return None
        bounds = {key: old["settings"][key] for key in ("min_accuracy", "max_drop")}
        return Verdict.model_validate(old | bounds | {"digest": digest, "version": source.version})


def _hashed(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
