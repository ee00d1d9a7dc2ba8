"""Keeps a version from callers until it has passed its tag's `evaluation`."""

import logging

from deployments.contract.errors import LoadError, NotYet, TagserveError
from deployments.contract.source import TagSources
from deployments.contract.verdict import Verdict
from deployments.evaluation.holdout import Holdout, Score
from deployments.evaluation.scores import SCORED_KINDS
from deployments.sources.policy import Tag, baseline, in_use
from deployments.sources.verdicts import Verdicts
from deployments.supervisor.lifecycle import SHOWN
from deployments.supervisor.revisions import Records, Revision
from deployments.supervisor.scoring import Scorer

logger = logging.getLogger(__name__)

_UNCOMPARED = "To judge it alone, replace `max_drop` with a line such as `min_accuracy: 0.9`."


class ScoreError(LoadError):
    """Scoring failed, and trying again may work."""


class Gate:
    def __init__(self, records: Records, verdicts: Verdicts, scorer: Scorer) -> None:
        self._records, self._verdicts, self._scorer = records, verdicts, scorer

    def enforce(self, tag: str, sources: TagSources) -> None:
        """Gives each of a tag's revisions the verdict that is in force, and acts on it."""
        records, gate = self._records, sources.gate
        for revision in (each for each in records.of(tag) if each.manifest):
            if not (gate and revision.verdict and revision.verdict.passed):
                revision.verdict = self._find(revision, sources) if gate else None
            if revision.verdict and not revision.verdict.passed:
                records.apply(revision, "refused", revision.verdict.summary)
            elif revision.state == "rejected" or (gate and revision.admitted and not revision.verdict):
                records.apply(revision, "reopened")
        if gate:
            records.unpassed[tag] = {*sources.versions} - records.view(tag).where(lambda each: each.admitted)

    def _find(self, revision: Revision, sources: TagSources) -> Verdict | None:
        assert revision.manifest and sources.gate
        source, digest = revision.source, revision.manifest.digest
        holdout = self._scorer.holdout(sources.gate, self._records.now)
        if self._records.holdouts.get(source.tag) != holdout.digest:  # all retry at once, to keep their order
            self._records.holdouts[source.tag] = holdout.digest
            for each in (each for each in self._records.of(source.tag) if each.retry_at and each.manifest):
                each.retry_at, each.attempts = self._records.now, min(each.attempts, 1)
        verdict = self._verdicts.find(sources, source, digest, holdout.digest)
        if verdict and not (
            verdict.passed or holdout.digest or holdout.problem or revision.state == "rejected"
        ):
            verdict = None  # only the photos can tell whether the refusal still stands
        if verdict or not revision.admitted:
            return verdict
        # It began to serve while there was no gate. That is a pass, unless an earlier gate had stopped it.
        refused = {each.version for each in self._verdicts.of(sources) if not each.passed}
        kept_out = refused | self._records.unpassed.get(source.tag, set())
        if source.version not in in_use(self._records.view(source.tag)) - kept_out:
            return None
        return self._verdicts.remember(sources, Verdict(digest=digest, version=source.version, passed=True))

    def judge(self, revision: Revision, tag: Tag) -> None:
        """Works towards a verdict. Raises `NotYet` until it may load, or `LoadError` if none is possible."""
        gate = tag.sources.gate
        assert gate and revision.manifest
        if question := revision.manifest.default.question:
            raise LoadError(f"It can't be evaluated. {question}")
        if (kind := revision.kind) not in SCORED_KINDS:
            advice = "Set its `output.kind`, or remove `evaluation`."
            raise LoadError(f"It answers with {kind}, and only classes and text have an accuracy. {advice}")
        holdout = self._scorer.holdout(gate, self._records.now)
        if holdout.problem:
            raise LoadError(f"It can't be evaluated. {holdout.problem}")
        if not holdout.digest:
            raise NotYet("It is waiting for the gate's photos to be read.")
        other = None if gate.max_drop is None else baseline(tag, revision.source.version)
        # The baseline goes first, since it may have to stop to make room.
        before = None if other is None else self._accuracy_of(other, revision, tag, holdout)
        if revision.state != "evaluating":
            return
        revision.reason = "It is being evaluated."
        if score := self._score(revision, holdout, ""):
            verdict = Verdict(
                digest=revision.manifest.digest, version=revision.source.version, passed=False,
                accuracy=score.accuracy, photos=score.photos, misfit=score.misfit, holdout=holdout.digest,
                min_accuracy=gate.min_accuracy, max_drop=gate.max_drop,
                baseline_version=other, baseline_accuracy=before,
            ).judged()  # fmt: skip
            revision.verdict = self._verdicts.remember(tag.sources, verdict)
            if verdict.passed:
                logger.info("%s: %s", revision.name, verdict.summary, extra=revision.log_fields)
            else:
                self._records.apply(revision, "refused", verdict.summary)

    def _accuracy_of(self, version: int, new: Revision, tag: Tag, holdout: Holdout) -> float:
        """Returns the baseline's accuracy on these photos: as its verdict has it, or else scored now."""
        about = f"version {version}, which `max_drop` compares it with"
        in_folder = version in tag.sources.versions and version != new.source.version
        known = tag.admitted.get(version) or (tag.current.get(version) if in_folder else None)
        old = self._records.revisions[known.revision] if known else None
        if old and old.verdict and old.kind != new.kind:
            raise LoadError(f"It answers with {new.kind}, but {about}, with {old.kind}. {_UNCOMPARED}")
        if not (known.admitted or known.given_up) if known else in_folder:
            raise NotYet(f"It is waiting for {about}.")
        own = old.verdict.accuracy if old and old.verdict and old.verdict.holdout == holdout.digest else None
        stored = None if known and known.admitted else tag.sources.scores(holdout.digest).get(version)
        if scores := [each for each in (own, stored) if each is not None]:
            return max(scores)
        if not (old and old.admitted and SHOWN[old.state] != "failed"):
            cause = "has failed. Mend that version." if old else "is not in the folder. Put it back."
            raise LoadError(f"It can't be evaluated: {about}, {cause} {_UNCOMPARED}")
        if not (score := self._score(old, holdout, f"Version {version}, its baseline, has no score. ")):
            raise NotYet(f"It is waiting for the score of {about}.")
        return score.accuracy

    def _score(self, revision: Revision, holdout: Holdout, prefix: str) -> Score | None:
        try:
            return self._scorer.score(revision, holdout)
        except Exception as error:
            if not isinstance(error, TagserveError):
                logger.exception("Evaluating %s failed.", revision.name, extra=revision.log_fields)
            cause = error if isinstance(error, TagserveError) else "See the Supervisor's log."
            raise ScoreError(f"It can't be evaluated. {prefix}{cause}") from None
