"""What is stored about a kept image. Every later release must read these files."""

import os
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import attrgetter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, TypeAdapter, ValidationError

from deployments.contract.errors import TagserveError
from deployments.contract.request import Prediction

UNLABELLED, LABELLED = "unlabelled", "labelled"
"""A tag's two folders. Making room deletes only from the first, so no race can cost a label."""

Reason = Literal["unsure", "disagreement", "sample"]
Labeller = Literal["review", "caller"]

_LONGEST_LABEL = 1000


def _in_utc(time: str) -> str:
    return datetime.fromisoformat(time).astimezone(UTC).isoformat(timespec="microseconds")


Time = Annotated[str, AfterValidator(_in_utc)]
"""In a form that sorts as text."""


@dataclass(frozen=True, slots=True)
class Answer:
    """One version's answer. Its file also holds the `prediction`, which is too large to keep in memory."""

    version: int
    revision: str
    digest: str
    label: str | None
    """The best class or the text."""
    score: float | None


@dataclass(frozen=True, slots=True)
class Sighting:
    """One time that an image came and was kept."""

    time: Time
    request_id: str
    reasons: tuple[Reason, ...]
    served: Answer
    shadow: Answer | None = None


@dataclass(frozen=True, slots=True)
class Label:
    time: Time
    by: Labeller
    label: str | None
    """None discards the image."""
    request_id: str = ""


Record = Sighting | Label
_RECORD: TypeAdapter[Record] = TypeAdapter(Record)


@dataclass(frozen=True, slots=True)
class Capture:
    """An image with all its records."""

    id: str
    files: Mapping[str, Record | None]
    """By path within the tag's folder. An image has no record, and nor has a damaged file."""
    image: str | None
    sightings: tuple[Sighting, ...]
    """Newest first."""
    label: Label | None
    """The label in force: review's newest, or else a caller's newest."""
    time: str
    """When it was first kept. Empty if it has no record."""

    @classmethod
    def of(cls, id: str, files: Mapping[str, Record | None]) -> Self:
        records = sorted(filter(None, files.values()), key=attrgetter("time"), reverse=True)
        labels = (each for each in records if isinstance(each, Label))
        return cls(
            id,
            files,
            # The labelled copy, if there are two.
            min((path for path in files if not path.endswith(".json")), default=None),
            tuple(each for each in records if isinstance(each, Sighting)),
            max(labels, key=lambda each: each.by == "review", default=None),
            records[-1].time if records else "",
        )

    @property
    def is_whole(self) -> bool:
        return bool(self.image and self.time)

    @property
    def is_discarded(self) -> bool:
        return self.label is not None and self.label.label is None

    @property
    def is_shelved(self) -> bool:
        """Whether its image is in `labelled/`."""
        return bool(self.image and self.image.startswith(LABELLED))

    @property
    def last_seen(self) -> str:
        # With no record yet, it is being written just now.
        return self.sightings[0].time if self.sightings else self.time or "~"

    @property
    def reasons(self) -> frozenset[str]:
        sent = ("feedback" for each in self.files.values() if isinstance(each, Label) and each.by == "caller")
        return frozenset((*sent, *(reason for each in self.sightings for reason in each.reasons)))

    def path_of(self, record: Record) -> str:
        return next(path for path, each in self.files.items() if each is record)


def read_record(data: bytes) -> Record | None:
    with suppress(ValidationError):
        return _RECORD.validate_json(data)
    return None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def new_stamp() -> str:
    """Returns the middle of a record's name, which no other writer will choose."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{os.urandom(6).hex()}"


def gist(prediction: Prediction) -> tuple[str | None, float | None]:
    """Returns a prediction's best class or its text, and its best score. A hook's may have neither."""
    match prediction:
        case {"boxes": [{"score": float(score)}, *_]}:
            return None, score
        case {"classes": [{"label": str(label), "score": float(score)}, *_]}:
            return label, score
        case {"classes": []}:
            return None, 0.0
        case {"text": str(text), "confidence": float(score)}:
            return text, score
        case {"text": str(text)}:
            return text, None
    return None, None


def as_label(text: str) -> str:
    """Returns a label as it is stored and compared."""
    return unicodedata.normalize("NFC", text).strip()


def checked_label(text: str) -> str:
    if len(text) > _LONGEST_LABEL or any(unicodedata.category(each) in ("Cc", "Cs") for each in text.strip()):
        raise TagserveError("bad_request", f"A label is one line of at most {_LONGEST_LABEL} characters.")
    return as_label(text)
