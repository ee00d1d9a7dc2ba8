"""Decides which models go first, so that a crowd of them does not start all at once. No state, no I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from deployments.contract.table import RouterReport
from deployments.supervisor.revisions import Revision

_FEWEST_AT_ONCE = 2
# A start that takes longer may hang, or wait for a node.
_START_SECONDS = 30


def asked_for(reports: Iterable[RouterReport]) -> set[str]:
    """Returns the tags whose callers have been told that the model is still loading."""
    return {tag for report in reports for tag in report.asked_for}


def is_urgent(revision: Revision, asked: Collection[str]) -> bool:
    """Says whether a caller wants it. An admitted revision loads again only because a request waits."""
    return revision.admitted or revision.source.tag in asked


def prepare_order(revisions: Iterable[Revision], asked: Collection[str]) -> list[Revision]:
    queue = (each for each in revisions if each.state == "preparing")
    return sorted(queue, key=lambda each: (each.attempts, not is_urgent(each, asked), each.may_unload))


def held_back(
    waiting: Sequence[Revision], loaded: Sequence[Revision], asked: Collection[str], cores: int, now: float
) -> list[Revision]:
    """Returns those that must wait to load. Only models that may unload wait; urgent ones queue apart."""
    starting = Counter(
        is_urgent(each, asked)
        for each in loaded
        if each.state == "starting" and now - each.since < _START_SECONDS
    )
    held = []
    for each in (each for each in waiting if each.may_unload):
        starting[queue := is_urgent(each, asked)] += 1
        if starting[queue] > max(_FEWEST_AT_ONCE, cores):
            held.append(each)
    return held
