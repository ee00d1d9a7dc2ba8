"""What the gate has decided of each version, kept in the cache so that it outlasts a restart."""

import hashlib
import logging
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from deployments.contract.errors import cause_of
from deployments.contract.settings import EvaluationSettings
from deployments.contract.source import Source

logger = logging.getLogger(__name__)

_ROUNDING = 1e-9


class Verdict(BaseModel, frozen=True):
    settings: EvaluationSettings
    passed: bool
    accuracy: float | None = None
    """None for a version that was serving before there was a gate."""
    photos: int = 0
    baseline_version: int | None = None
    baseline_accuracy: float | None = None

    @classmethod
    def of(
        cls, settings: EvaluationSettings, accuracy: float, photos: int, baseline: tuple[int, float] | None
    ) -> Self:
        version, before = baseline or (None, None)
        figures = cls(
            settings=settings,
            passed=False,
            accuracy=accuracy,
            photos=photos,
            baseline_version=version,
            baseline_accuracy=before,
        )
        return figures.model_copy(update={"passed": not figures._shortfall()})

    @property
    def summary(self) -> str:
        if self.accuracy is None:
            return "It was serving before the gate was set."
        against = f", against {self.baseline_accuracy or 0:.2%} for version {self.baseline_version}"
        figures = (
            f"{self.accuracy:.2%} on {self.photos:,} photos{against * (self.baseline_version is not None)}"
        )
        if self.passed:
            return f"It passed the gate: its accuracy is {figures}."
        advice = "`tagserve evaluate` with --models shows its mistakes."
        return f"The gate stopped it: its accuracy is {figures}. That is {self._shortfall()}. {advice}"

    def _shortfall(self) -> str | None:
        accuracy, least, most = self.accuracy or 0, self.settings.min_accuracy, self.settings.max_drop
        if least is not None and accuracy < least - _ROUNDING:
            return f"below `min_accuracy`, {least:.2%}"
        if most is not None and (self.baseline_accuracy or 0) - accuracy > most + _ROUNDING:
            return f"a drop of more than `max_drop`, {most:.2%}"
        return None


class Verdicts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find(self, source: Source, settings: EvaluationSettings) -> Verdict | None:
        """Returns any stored pass, so that rollbacks are quick, or a refusal under these settings."""
        try:
            verdict = Verdict.model_validate_json(self._file(source).read_bytes())
        except (OSError, ValidationError):
            return None
        return verdict if verdict.passed or verdict.settings == settings else None

    def remember(self, source: Source, verdict: Verdict) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file(source).write_text(verdict.model_dump_json(), "utf-8")
        except OSError as error:
            about = {"model": source.tag, "version": source.version}
            logger.warning("The gate's verdict can't be kept in the cache: %s.", cause_of(error), extra=about)

    def _file(self, source: Source) -> Path:
        """Names a verdict's file. Later releases, which may have more settings, give the same name."""
        stamps = sorted((name, file.stamp) for name, file in source.files.items())
        facts = repr(
            (source.tag, source.version, stamps, source.settings.shaping_answers(exclude_defaults=True))
        )
        return self._folder / f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}.json"
