"""Files beside a model that no setting names, but that say something of it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.contract.findings import Hints
from deployments.contract.signature import Signature
from deployments.prepare.labels.files import LABEL_KEYS
from deployments.prepare.metadata import parse_metadata, stated_by
from deployments.prepare.metadata.stated import Stated

FOLDER = "extra/beside"
"""The companions' folder, in a private copy and in a snapshot."""

LABEL_FILES = ("labels.txt", "labels.json")
"""The label files that, in a model's folder, count as named in its settings."""

_LABELS = re.compile(
    r"(?i)(.*[-_. ])?(labels?|label_?map|classes|class_?(names?|indices|index|list)|categories|names|synsets?"
    r"|vocab(ulary)?|alphabet|charset|characters)([-_].*)?\.(txt|json|pbtxt|csv)|.*\.names"
)
OWN_METADATA = "the model's metadata"
"""The companion that holds the metadata from inside the model's file. Messages show its name."""

# Of Teachable Machine, Ultralytics and Hugging Face. They may or may not hold labels or preprocessing.
_METADATA = ("metadata.json", "metadata.yaml", "preprocessor_config.json", "config.json")
_PICTURE = re.compile(r"(?i).*\.(jpe?g|png|bmp|webp)")
_NUMBER = re.compile(r"(?i)(class|item)?_?[0-9]+")
_MOST_OF_A_KIND = 8


def choose_companions(names: Iterable[str], labels: bool = True, pictures: bool = True) -> list[str]:
    names = sorted(names)
    kinds = [pattern for pattern, wanted in ((_LABELS, labels), (_PICTURE, pictures)) if wanted]
    chosen = [name for pattern in kinds for name in list(filter(pattern.fullmatch, names))[:_MOST_OF_A_KIND]]
    return chosen + [name for name in names if name in _METADATA]


@dataclass
class Companions:
    labels: list[Path] = field(default_factory=list)
    pictures: list[Path] = field(default_factory=list)
    stated: Stated = field(default_factory=Stated)
    hints: Hints = field(default_factory=Hints)

    @classmethod
    def read(cls, snapshot_folder: Path, signature: Signature) -> "Companions":
        found, paths = cls(), {each.name: each for each in sorted((snapshot_folder / FOLDER).glob("*"))}
        described = [paths.pop(name) for name in (OWN_METADATA, *_METADATA) if name in paths]
        for path in paths.values():
            (found.pictures if _PICTURE.fullmatch(path.name) else found.labels).append(path)
        named = []
        for path in described:
            # Then the file is some other tool's.
            with suppress(LoadError, ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError):
                about = parse_metadata(path.read_bytes(), path.name)
                named += [path] if about.keys() & LABEL_KEYS else []
                found.stated = stated_by(about, signature) | found.stated
        # A model's own names beat a stray file of others, unless they only number its classes.
        if all(map(_NUMBER.fullmatch, found.stated.names)):
            found.labels += named
        else:
            found.labels = named[:1] + found.labels
        return found
