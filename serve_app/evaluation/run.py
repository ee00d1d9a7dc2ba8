"""One evaluation: of a version against labels, against another version, or both."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.request import PredictionOrError
from deployments.evaluation.agreement import agree
from deployments.evaluation.asking import ScoredVersion, answers
from deployments.evaluation.photos import NoImage, Photos
from deployments.evaluation.scores import SCORED_KINDS, Scores, difference_interval
from deployments.evaluation.truth import UnknownFolders

MOST_EXAMPLES = 48
# A report shows a photo once, under the first of these groups that it is in.
_GALLERIES = ("broke", "fixed", "wrong", "differ")

_CLIENTS = 12


@dataclass(frozen=True, order=True)
class Example:
    sureness: float
    photo: str
    truth: str | None
    said: tuple[str, ...]
    """What each version answered."""


@dataclass
class Evaluation:
    versions: list[ScoredVersion]
    photos: Photos
    scores: list[Scores] = field(default_factory=list)
    """Each version's scores, if the photos are labelled."""
    counts: Counter[str] = field(default_factory=Counter)
    """Photos by group: answered, unlabelled, unusable, and each of `_GALLERIES`, also as `shown wrong`."""
    notes: list[str] = field(default_factory=list)
    _examples: dict[str, list[Example]] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for each in self.versions for text in each.warnings))

    def examples(self, group: str) -> list[Example]:
        """Returns a group's examples: the photos of which the evaluated version was surest."""
        return sorted(self._examples.get(group, ()), reverse=True)

    async def read_labels(self) -> int:
        """Reads the photos' labels, and returns the number of photos to answer."""
        new, *others = self.versions
        if new.kind in SCORED_KINDS and all(each.kind == new.kind for each in others):
            try:
                self.scores = [await Scores.start(each, self.photos, each is new) for each in self.versions]
            except UnknownFolders as error:
                if not (others and error.every_one):
                    raise
                self.notes.append(f"The photos are taken to have no labels. {error}")
        elif not others:
            raise LoadError(
                f"The model answers with {new.kind}, and only classes and text have an accuracy. "
                "For other kinds, evaluate can only compare versions: pass --against."
            )
        else:
            self.notes.append("Only two versions that both give classes, or both text, have accuracies.")
        counts = await asyncio.to_thread(lambda: Counter(map(self._is_labelled, self.photos)))
        if not counts:
            raise LoadError(f"There is no image in {self.photos.name}. Check its path.")
        if counts[True]:
            self.counts["unlabelled"] = counts[False]
        elif others:
            self.scores = []
        else:
            how = "Put them in a folder per class, or pass" if new.kind == "classes" else "Pass"
            raise LoadError(f"No photo in {self.photos.name} is labelled. {how} --labels with a CSV file.")
        return counts[True] or counts[False]

    async def run(self, progress: Callable[[], object]) -> None:
        names = filter(self._is_labelled, self.photos) if self.scores else self.photos
        asks = [each.ask for each in self.versions]
        async with aclosing(answers(self.photos, names, asks, _CLIENTS)) as answered:
            async for photo, by_version in answered:
                groups = list(self._groups(photo, by_version))
                for group in groups + [f"shown {each}" for each in _GALLERIES if each in groups][:1]:
                    self._note(group, photo, by_version)
                progress()
        if not self.counts["answered"]:
            raise LoadError(f"None of the photos could be used. {self.examples('unusable')[0].said[0]}")

    def figures(self) -> dict[str, Any]:
        """Returns the results as `--json` prints them."""
        counts, (new, *others) = self.counts, self.versions
        own = [each.figures() for each in self.scores] or [{}, {}]
        figures = {"version": new.version, "kind": new.kind, "photos": counts["answered"]}
        figures |= {"unlabelled": counts["unlabelled"], "unusable": counts["unusable"], **own[0]}
        for other in others:
            against = {
                "version": other.version,
                "agreement": 1 - counts["differ"] / counts["answered"],
                **own[1],
            }
            if self.scores:
                fixed, broke = counts["fixed"], counts["broke"]
                against |= {
                    "difference": (fixed - broke) / counts["answered"],
                    "fixed": fixed,
                    "broke": broke,
                }
                against["interval"] = difference_interval(fixed, broke, counts["answered"])
            figures["against"] = against
        groups = (group for group in ("wrong", "fixed", "broke", "differ", "unusable") if counts[group])
        return figures | {
            "examples": {group: [each.photo for each in self.examples(group)] for group in groups}
        }

    def _is_labelled(self, photo: str) -> bool:
        return bool(self.scores) and self.scores[0].truth(photo) is not None

    def _groups(self, photo: str, by_version: list[PredictionOrError]) -> Iterator[str]:
        if any(isinstance(each, NoImage) for each in by_version):
            yield "unusable"
            return
        yield "answered"
        right = [each.add(photo, answer) for each, answer in zip(self.scores, by_version, strict=False)]
        if right and not right[0]:
            yield "wrong"
        if len(set(right)) > 1:
            yield "fixed" if right[0] else "broke"
        if len(by_version) > 1:
            one, two = by_version
            if isinstance(one, TagserveError) or isinstance(two, TagserveError) or not agree(one, two):
                yield "differ"

    def _note(self, group: str, photo: str, by_version: list[PredictionOrError]) -> None:
        self.counts[group] += 1
        if group != "answered":
            words, sureness = zip(*map(self._in_words, range(len(by_version)), by_version), strict=True)
            truth = self.scores[0].truth(photo) if self.scores else None
            heapq.heappush(
                kept := self._examples.setdefault(group, []), Example(sureness[0], photo, truth, words)
            )
            if len(kept) > MOST_EXAMPLES:
                heapq.heappop(kept)

    def _in_words(self, at: int, answer: PredictionOrError) -> tuple[str, float]:
        """Returns an answer in words, and how sure the version is of it."""
        if isinstance(answer, TagserveError):
            return answer.message, 0
        match self.versions[at].kind:
            case "classes" if best := next(iter(answer.get("classes", ())), None):
                label = self.scores[at].said(answer)[0] if self.scores else best["label"]
                return f"{label} ({best['score']:.0%})", best["score"]
            case "text":
                return answer.get("text", ""), answer.get("confidence", 0)
            case "boxes":
                labels = Counter(str(box.get("label", "box")) for box in answer.get("boxes", ()))
                return ", ".join(f"{count} {label}" for label, count in labels.most_common()) or "no box", 0
        return "", 0
