"""The labels that the settings give, which are read only once the model's classes are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.prepare.labels.classes import Classes, Labels, renumbered, why_unfit
from deployments.prepare.labels.files import read_alphabet, read_labels


@dataclass(frozen=True)
class LabelSource:
    given: Path | list[str] | Labels | None = None
    own_names: Sequence[str] = ()
    """The names in the model's own metadata."""

    def read(self, classes: Classes) -> Labels:
        if isinstance(self.given, dict) and classes.count is None:
            return self.given  # nothing shows that the settings' own numbers are wrong
        if isinstance(self.given, Path):
            return renumbered(read_labels(self.given.read_bytes(), self.given.name, classes), classes)
        return renumbered(
            dict(enumerate(self.given)) if isinstance(self.given, list) else self.given or {}, classes
        )

    def fitted(self, classes: Classes) -> Labels:
        """Returns the labels, or raises if they are not those of these classes."""
        labels = self.read(classes)
        where = self.given.name if isinstance(self.given, Path) else "output.labels"
        if why := why_unfit(labels, classes):
            raise LoadError(f"{where} {why}")
        names, own = [labels[number] for number in sorted(labels)], list(self.own_names)
        given, stated = ([name.casefold() for name in each] for each in (names, own))
        if given != stated and sorted(given) == sorted(stated):
            at = next(at for at, name in enumerate(given) if name != stated[at])
            conflict = (
                f"{where} names class {at} {names[at]!r}, but the model's metadata names it {own[at]!r}."
            )
            raise LoadError(f"{conflict} Correct the order, or remove {where}.")
        return labels

    def of_one_score(self) -> Labels:
        """Returns the labels of the two classes that one score decides between. The first may go unnamed."""
        labels = self.read(Classes(2))
        if len(labels) != 1:
            return self.fitted(Classes(2))
        return {0: f"not {labels[min(labels)]}", 1: labels[min(labels)]}

    def alphabet(self, classes: int | None) -> list[str]:
        """Returns the characters of a text model that has this many classes, its blank included."""
        found = (
            read_alphabet(self.given.read_bytes(), self.given.name) if isinstance(self.given, Path) else {}
        )
        if not (classes and len(found) in (classes - 1, classes - 2)):
            found = self.read(Classes())
        return [found[number] for number in sorted(found)]
