"""One version's figures on labelled photos, counted as its answers arrive."""

import asyncio
import math
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from rapidfuzz.distance import Levenshtein

from deployments.contract.errors import TagserveError
from deployments.contract.request import PredictionOrError
from deployments.evaluation.asking import ScoredVersion, classes_of
from deployments.evaluation.photos import Photos
from deployments.evaluation.truth import Classes, Truth, read_truth

SCORED_KINDS = ("classes", "text")
NO_ANSWER = "(no answer)"

_Z_95 = 1.96


@dataclass
class Scores:
    truth: Truth
    classes: Classes | None
    """The classifier's classes; None for a text model."""
    photos: int = 0
    right: int = 0
    in_top_five: int = 0
    edits: int = 0
    characters: int = 0
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of photos, by their right label and the label given."""

    @classmethod
    async def start(cls, scored: ScoredVersion, photos: Photos, strict: bool) -> Self:
        """Reads the photos' labels. A baseline is not `strict`, since it may lack a class that is new."""
        classes = await classes_of(scored, photos) if scored.kind == "classes" else None
        return cls(await asyncio.to_thread(read_truth, photos, classes, strict), classes)

    @property
    def accuracy(self) -> float:
        return self.right / self.photos

    def said(self, answer: PredictionOrError) -> list[str]:
        """Returns the labels or the text in an answer, best first."""
        if isinstance(answer, TagserveError):
            return [NO_ANSWER if self.classes else ""]
        if self.classes:
            return [self.classes.label(each["index"]) for each in answer.get("classes", ())] or [NO_ANSWER]
        return [_as_typed(answer.get("text", ""))]

    def add(self, photo: str, answer: PredictionOrError) -> bool:
        """Counts the answer to a labelled photo, and returns whether it is right."""
        truth, said = self.truth(photo) or "", self.said(answer)
        if self.classes:
            self.confusion[truth, said[0]] += 1
            self.in_top_five += truth in said
        else:
            truth = _as_typed(truth)
            self.edits += Levenshtein.distance(truth, said[0])
            self.characters += len(truth)
        self.photos += 1
        self.right += truth == said[0]
        return truth == said[0]

    def figures(self) -> dict[str, Any]:
        if not self.classes:
            return {"accuracy": self.accuracy, "character_error_rate": self.edits / max(1, self.characters)}
        labelled, given = Counter[str](), Counter[str]()
        for (truth, said), count in self.confusion.items():
            labelled[truth] += count
            given[said] += count
        classes = [
            {
                "label": label,
                "photos": labelled[label],
                "precision": self.confusion[label, label] / given[label] if given[label] else None,
                "recall": self.confusion[label, label] / labelled[label] if labelled[label] else None,
            }
            for label in sorted({*labelled, *given} - {NO_ANSWER})
        ]
        return {"accuracy": self.accuracy, "top5": self.in_top_five / self.photos, "classes": classes}


def difference_interval(fixed: int, broke: int, photos: int) -> tuple[float, float]:
    """Returns the 95% interval for the difference of two accuracies on the same photos.

    It is Agresti and Min's, which holds for small counts too.
    """
    count = photos + 2
    middle = (fixed - broke) / count
    reach = _Z_95 * math.sqrt(fixed + broke + 1 - (fixed - broke) ** 2 / count) / count
    return max(-1, middle - reach), min(1, middle + reach)


def _as_typed(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()
